"""The gate that every package passes: what our files may need of the host that they run on.

Each limit is the lower of what RHEL 9.0 and Ubuntu 22.04 have. pip runs this too, under Python 3.9.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

_GLIBC = "libc6 (>= 2.34)"
# The libraries that a host supplies, and the Debian or Ubuntu package that has each. NVIDIA's OFED
# has a libibverbs1 too, with versions such as 2410mlnx54.
HOST_LIBRARIES = {
    "ld-linux-aarch64.so.1": _GLIBC,
    "ld-linux-x86-64.so.2": _GLIBC,
    "libc.so.6": _GLIBC,
    "libm.so.6": _GLIBC,
    "libgcc_s.so.1": "libgcc-s1 (>= 11)",
    "libstdc++.so.6": "libstdc++6 (>= 11)",
    "libibverbs.so.1": "libibverbs1 (>= 36)",
    "libsystemd.so.0": "libsystemd0 (>= 249)",
    "libudev.so.1": "libudev1 (>= 249)",
}
NEWEST_VERSIONS = {
    "GLIBC": (2, 34),
    "GCC": (7, 0, 0),
    "GLIBCXX": (3, 4, 29),
    "CXXABI": (1, 3, 13),
    "IBVERBS": (1, 14),
    "LIBSYSTEMD": (249,),
    "LIBUDEV": (249,),
}
LARGEST_ARM_PAGE = 64 << 10


def _readelf(option: str, binary: Path) -> str:
    return subprocess.check_output(["readelf", "--wide", option, binary], text=True,
                                   env={**os.environ, "LC_ALL": "C"})


def needed(binary: Path) -> list[str]:
    return re.findall(r"\(NEEDED\).*\[(.*)\]", _readelf("--dynamic", binary))


def build_id(binary: Path) -> str:
    found: str
    found, = re.findall(r"Build ID: (\w+)", _readelf("--notes", binary))
    return found


def _host_versions(binary: Path) -> Iterator[str]:
    for entry in _readelf("--version-info", binary).split(" File: ")[1:]:
        if entry.split()[0] in HOST_LIBRARIES:
            yield from re.findall(r"Name: (\S+)", entry)


def _too_new(version: str) -> bool:
    # One without a number, such as GLIBC_PRIVATE or GLIBC_ABI_DT_RELR, cannot be relied on.
    known = re.fullmatch(r"([A-Z]+)_([\d.]+)", version)
    return not known or tuple(map(int, known[2].split("."))) > NEWEST_VERSIONS.get(known[1], ())


def obstacles(binary: Path, shipped: Collection[str] = ()) -> list[str]:
    """Why `binary` might not load. `shipped` are the libraries that come with it."""
    found = [f"needs {library}" for library in needed(binary)
             if library not in HOST_LIBRARIES and library not in shipped]
    for version in filter(_too_new, _host_versions(binary)):
        symbols = re.findall(rf"(\S+)@{re.escape(version)}\s", _readelf("--dyn-syms", binary))
        found.append(f"needs {version}" + (f" for {', '.join(symbols)}" if symbols else ""))
    if "AArch64" in _readelf("--file-header", binary):
        alignments = re.findall(r"(?m)^ +LOAD .* (\w+)$", _readelf("--segments", binary))
        if min(int(each, 16) for each in alignments) < LARGEST_ARM_PAGE:
            found.append("is not laid out for 64 KiB pages")
    return [f"{binary.name} {each}" for each in found]
