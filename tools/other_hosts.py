"""Copies of out/ that run as they would on another kind of host, for ./dev test --on=NAME.

`oldest` has conda-forge's glibc 2.34, which is AlmaLinux 9's, and GCC 11's libstdc++.
"""

import contextlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

NAMES = ("oldest",)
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
