"""Makes the wheel: for pip, as a PEP 517 backend, and for ./dev package.

The binding keeps to Python's stable ABI, so one wheel serves CPython 3.9 and every later one. This
backend needs nothing from a package index.
"""

from __future__ import annotations

import base64
import hashlib
import io
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from portability import obstacles
from project import ROOT, VERSION

NAME = f"rdmareg-{VERSION}"
LIBRARY = "librdmareg.so.1"
NCCL_PLUGIN = "//client/nccl:libnccl-net-rdmareg.so"
# What is compiled: its Bazel target, by its name in the package.
BINARIES = {LIBRARY: f"//client:{LIBRARY}",
            "_native.abi3.so": "//client/python:rdmareg/_native.abi3.so",
            "_nccl/libnccl-net-rdmareg.so": NCCL_PLUGIN,
            "_nccl/librccl-net-rdmareg.so": NCCL_PLUGIN}  # A wheel cannot hold a link.
COMPILED_IN = ("libnghttp2-dev", "libprotobuf-c-dev", "libsodium-dev", "nlohmann-json3-dev")


def metadata() -> bytes:
    readme = ROOT / "README.md"
    return f"""\
Metadata-Version: 2.1
Name: rdmareg
Version: {VERSION}
Summary: RDMA memory registration for GPU and host memory, through the host's rdmareg daemon
License: Apache-2.0
Classifier: Operating System :: POSIX :: Linux
Classifier: Typing :: Typed
Requires-Python: >=3.9
Description-Content-Type: text/markdown

""".encode() + (readme.read_bytes() if readme.exists() else b"")


def write_wheel(binaries: list[Path], machine: str, folder: Path) -> Path:
    # What pip builds on a newer distribution is good for that host alone.
    portable = not any(obstacles(binary, {LIBRARY}) for binary in binaries)
    tag = f"cp39-abi3-{'manylinux_2_34' if portable else 'linux'}_{machine}"
    sources = ROOT / "client/python"
    files = {str(path.relative_to(sources)): path.read_bytes()
             for path in sorted(sources.glob("rdmareg/**/*"))
             if path.suffix in (".py", ".pyi", ".typed")}
    for name, binary in zip(BINARIES, binaries):
        files[f"rdmareg/{name}"] = binary.read_bytes()

    info = f"{NAME}.dist-info"
    files[f"{info}/LICENSE"] = (ROOT / "LICENSE").read_bytes()
    for name in COMPILED_IN:
        if (terms := Path("/usr/share/doc", name, "copyright")).exists():
            files[f"{info}/LICENSE.{name}"] = terms.read_bytes()
    files[f"{info}/METADATA"] = metadata()
    files[f"{info}/entry_points.txt"] = b"[console_scripts]\nrdmareg = rdmareg._command:main\n"
    files[f"{info}/WHEEL"] = (
        f"Wheel-Version: 1.0\nGenerator: rdmareg\nRoot-Is-Purelib: false\nTag: {tag}\n".encode())
    record = ""
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        record += f"{name},sha256={digest},{len(data)}\n"
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    path = folder / f"{NAME}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return path


def build_wheel(wheel_directory: str, config_settings: object = None,
                metadata_directory: object = None) -> str:
    remedy = ("Building rdmareg needs the `build` packages of tools/packages.txt, which "
              "`./dev build` in a clone installs. A wheel from `./dev package` needs none.")
    if not shutil.which("bazel"):
        sys.exit(f"There is no bazel on PATH. {remedy}")
    # pip's clone is temporary, so neither a server nor its outputs should outlive this call.
    with tempfile.TemporaryDirectory() as scratch:
        if subprocess.call([ROOT / "tools/bazel", "--batch", f"--output_base={scratch}/base",
                            "build", "--experimental_convenience_symlinks=ignore",
                            *BINARIES.values()], cwd=ROOT):
            sys.exit(f"The library did not build. {remedy}")
        built, = Path(scratch).glob("base/execroot/*/bazel-out/*/bin/client")
        binaries = [Path(scratch, Path(name).name) for name in BINARIES]
        for target, stripped in zip(BINARIES.values(), binaries):
            binary = built.parent / target[2:].replace(":", "/")
            subprocess.check_call(["strip", "--strip-unneeded", binary, "-o", stripped])
        return write_wheel(binaries, platform.machine(), Path(wheel_directory)).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    path = Path(sdist_directory, f"{NAME}.tar.gz")
    with tarfile.open(path, "w:gz") as archive:
        for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
            archive.add(ROOT / name, f"{NAME}/{name}")
        entry = tarfile.TarInfo(f"{NAME}/PKG-INFO")
        entry.size = len(metadata())
        archive.addfile(entry, io.BytesIO(metadata()))
    return path.name
