"""Copies of out/ that run as they would on another kind of host, for ./dev test --on=NAME.

`oldest` has conda-forge's glibc 2.34, which is AlmaLinux 9's, and GCC 11's libstdc++.
`arm64` is the cross-compiled build and Debian's Python for it, under qemu-user with 64 KiB pages.
"""

import contextlib
import os
import platform
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

NAMES = ("oldest", "arm64")
ARM64_PAGE = 64 << 10
PT_LOAD = 1
GLIBC_PACKAGES = {"x86_64": "sysroot_linux-64", "aarch64": "sysroot_linux-aarch64"}


@contextlib.contextmanager
def _public_copy(out: Path) -> Iterator[Path]:
    """Tests run programs as other users, who may be unable to read the checkout or the cache."""
    with tempfile.TemporaryDirectory(prefix="rdmareg-out-", dir="/tmp") as name:
        copy = Path(name)
        copy.chmod(0o755)
        for part in ("bin", "include", "lib", "python", "share", "test"):
            shutil.copytree(out / part, copy / part, symlinks=True)
        with mock.patch.dict(os.environ, {"RDMAREG_OUT": name}):
            yield copy


def _programs(out: Path) -> list[Path]:
    return [path for path in (*out.glob("bin/*"), *out.glob("test/**/*")) if path.is_file()
            and b"INTERP" in subprocess.run(["readelf", "-l", path], capture_output=True).stdout]


def fetch_oldest(folder: Path) -> Path:
    """Makes `folder`, with the libraries in it, and returns their loader."""
    prefix = folder / "conda"
    subprocess.run(["micromamba", "create", "--quiet", "--yes", "--no-deps", "--prefix", prefix,
                    "--override-channels", "--channel=conda-forge", "libgcc-ng=11",
                    "libstdcxx-ng=11", f"{GLIBC_PACKAGES[platform.machine()]}=2.34"], check=True)
    for library in (*prefix.glob("*/sysroot/lib64/*.so.*"), *prefix.glob("lib/*.so.?")):
        shutil.copy(library, folder)
    shutil.rmtree(prefix)
    return next(folder.glob("ld-linux*"))


def move_to(loader: Path, program: Path) -> None:
    """Makes `program`, and whatever it loads, prefer the libraries that lie beside `loader`."""
    own = subprocess.check_output(["patchelf", "--print-rpath", program], text=True).split()
    subprocess.run(["patchelf", "--set-interpreter", loader, "--force-rpath", "--set-rpath",
                    ":".join([str(loader.parent), *own]), program], check=True)


@contextlib.contextmanager
def oldest(out: Path) -> Iterator[None]:
    with _public_copy(out) as copy:
        found = _programs(copy)
        loader = fetch_oldest(copy / "oldest")
        for program in found:
            move_to(loader, program)
        yield


def _fill_last_page(loader: Path) -> None:
    """The loader keeps data in the rest of its last page, of which QEMU would map only 4 KiB."""
    image = bytearray(loader.read_bytes())
    table, _, _, _, entry_bytes, entries = struct.unpack_from("<QQIHHH", image, 32)
    last = max(at for at in range(table, table + entries * entry_bytes, entry_bytes)
               if struct.unpack_from("<I", image, at) == (PT_LOAD,))
    start, _, _, length = struct.unpack_from("<4Q", image, last + 16)
    struct.pack_into("<Q", image, last + 40, length + -(start + length) % ARM64_PAGE)
    loader.write_bytes(image)


def _pad_libraries(folder: Path) -> None:
    """QEMU likewise ends a mapping within 4 KiB of its file's end."""
    for library in folder.rglob("*.so*"):
        if not library.is_symlink() and library.is_file() and library.read_bytes()[1:4] == b"ELF":
            size = library.stat().st_size
            os.truncate(library, size + -size % ARM64_PAGE)


def _fetch_arm64(root: Path) -> None:
    subprocess.run(["bash", "-c", 'source tools/lib.sh && tools/sysroot.sh arm64 bookworm "$0" '
                    "$(packages_of arm64-test)", root], check=True)
    _fill_last_page(root / "lib/ld-linux-aarch64.so.1")
    # The packages' scripts would do these two things.
    libraries = root / "usr/lib/aarch64-linux-gnu"
    for name in ("blas", "lapack"):
        (libraries / f"lib{name}.so.3").symlink_to(f"{name}/lib{name}.so.3")
    subprocess.run([sys.executable, "-m", "compileall", "-qq", *root.glob("usr/lib/python3*")])


def _build_shims(folder: Path) -> str:
    """Returns a value for LD_PRELOAD, in which each machine's loader finds its own shim."""
    sysroot = subprocess.check_output("tools/arm64.sh", text=True).strip()
    for machine, compiler in ("x86_64", "clang"), ("aarch64", f"{sysroot}/toolchain/clang"):
        shim = folder / f"lib/{machine}-linux-gnu/shim.so"
        shim.parent.mkdir(parents=True)
        subprocess.run([compiler, "-shared", "-fPIC", "-fuse-ld=lld", "-o", shim,
                        "tools/robust_list_shim.c"], check=True)
    return f"{folder}/$LIB/shim.so"


def _emulate(program: Path, root: Path, *variables: str) -> None:
    """Puts a script in the place of `program`, so that the kernel needs no binfmt_misc entry."""
    hidden = program.rename(program.with_name(f".{program.name}"))
    qemu = shlex.join(["env", *variables, "qemu-aarch64", "-L", str(root), "-p", str(ARM64_PAGE)])
    program.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" {hidden} "$@"\n')
    program.chmod(0o755)


@contextlib.contextmanager
def arm64(out: Path) -> Iterator[str]:
    """Yields the Python to run the tests with."""
    with _public_copy(out) as copy:
        root = copy / "root"
        _fetch_arm64(root)
        preload = f"LD_PRELOAD={_build_shims(copy / 'shims')}"
        _pad_libraries(copy)
        python = (root / "usr/bin/python3").resolve()
        for program in (python, *_programs(copy)):
            _emulate(program, root, *([preload] if program.name == "rdmaregd" else []))
        with mock.patch.dict(os.environ, RDMAREG_EMULATED="1"):
            yield str(python)
