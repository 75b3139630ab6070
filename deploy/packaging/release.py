"""One build, made ready for packing. Every kind of package takes the same files from here."""

import functools
import os
import shutil
import sys
import time
from email.utils import formatdate
from pathlib import Path

from build_wheel import COMPILED_IN as COMPILED_INTO_LIBRARY
from manual import Help, roff
from portability import HOST_LIBRARIES, build_id, obstacles
from project import DEPLOY, VERSION
from system import System, output

# The Debian packages whose code is linked into our programs.
COMPILED_IN = (*COMPILED_INTO_LIBRARY, "libabsl-dev", "libc-ares-dev", "libcli11-dev",
               "libgrpc++-dev", "libgrpc-dev", "libhwloc-dev", "libprotobuf-dev", "libre2-dev",
               "libspdlog-dev", "zlib1g-dev")
# Debian has no static archive of these, so they go in lib/rdmareg, where the programs look first.
BUNDLED = ("libcivetweb-cpp.so.1", "libcivetweb.so.1", "libfmt.so.9",
           "libprometheus-cpp-core.so.1.0", "libprometheus-cpp-pull.so.1.0",
           "libtomlplusplus.so.3", "libz.so.1")


def is_binary(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def pass_gate(binaries: list[Path]) -> None:
    """Ends the process unless `binaries`, shipped together, load on every host that we support."""
    shipped = {binary.name for binary in binaries}
    if found := [each for binary in binaries for each in obstacles(binary, shipped)]:
        sys.exit("\n  ".join(["The packages would not run on RHEL 9 or Ubuntu 22.04:", *found])
                 + "\nAvoid what is too new, or link it statically in third_party/BUILD.bazel.")


class Release:
    """Checks the `products` tree, and moves its debug symbols to `symbols`."""

    def __init__(self, products: Path, system: System, symbols: Path) -> None:
        self.products, self.system, self.symbols = products, system, symbols
        self.time = int(os.environ.get("SOURCE_DATE_EPOCH", time.time()))
        self.bundled = [system.library(soname) for soname in BUNDLED]
        self.third_party = sorted({*COMPILED_IN, *system.owners(self.bundled)})
        self.binaries = sorted(filter(is_binary, products.rglob("*")))
        pass_gate(self.binaries + self.bundled)
        for binary in self.binaries:
            self._split_symbols(binary)

    def _split_symbols(self, binary: Path) -> None:
        name = build_id(binary)
        path = self.symbols / ".build-id" / name[:2] / f"{name[2:]}.debug"
        path.parent.mkdir(parents=True, exist_ok=True)
        self.system.objcopy("--only-keep-debug", binary, path)
        path.chmod(0o644)
        self.system.objcopy("--strip-unneeded", binary)

    def sources(self) -> list[tuple[str, str]]:
        return sorted(set(map(self.system.source, self.third_party)))

    def spare_libibverbs(self) -> list[Path]:
        """libibverbs with no providers, and what it loads that a host may lack as well."""
        library = self.system.library("libibverbs.so.1")
        found = [library, *self.system.libraries([library], without=HOST_LIBRARIES)]
        pass_gate(found)
        return found

    @functools.cached_property
    def fields(self) -> dict[str, str]:
        """What fills each @NAME@ in the files of deploy/."""
        daemon, ctl = (Help(self.system.command(self.products / "bin" / name))
                       for name in ("rdmaregd", "rdmaregctl"))
        return {
            "VERSION": VERSION,
            "MAINTAINER": "{} <{}>".format(os.environ.get("DEBFULLNAME", "The rdmareg authors"),
                                           os.environ.get("DEBEMAIL", "root@localhost")),
            "DATE": formatdate(self.time),
            "DAEMON_OPTIONS": daemon.options(),
            "CTL_OPTIONS": ctl.options(),
            "CTL_COMMANDS": ctl.commands(),
            "CONFIGURATION": roff((DEPLOY / "rdmareg.toml").read_text().strip()),
        }

    def tar(self, folder: Path, path: Path) -> Path:
        """Packs `folder`, which becomes the archive's one top-level entry."""
        output("tar", "--create", "--gzip", "--sort=name", f"--mtime=@{self.time}", "--owner=0",
               "--group=0", "--numeric-owner", "--file", path.absolute(), "--directory",
               folder.parent, folder.name)
        return path

    def pack_symbols(self, scratch: Path, dist: Path) -> Path:
        name = f"rdmareg-{VERSION}-debug-{self.system.machine}"
        return self.tar(shutil.copytree(self.symbols, scratch / name), dist / f"{name}.tar.gz")

    def pack_chart(self, scratch: Path, dist: Path) -> Path:
        """As `helm package` does."""
        chart = shutil.copytree(DEPLOY / "kubernetes/chart", scratch / "rdmareg")
        return self.tar(chart, dist / f"rdmareg-{VERSION}.tgz")
