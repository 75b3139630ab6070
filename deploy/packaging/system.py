"""The Debian system that the programs were built against: this one, or a sysroot."""

import platform
import subprocess
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from portability import needed

MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


@dataclass(frozen=True)
class System:
    architecture: str  # Debian's name for it.
    root: Path

    @property
    def machine(self) -> str:
        return MACHINES[self.architecture]

    @property
    def triplet(self) -> str:
        return f"{self.machine}-linux-gnu"

    def command(self, program: Path) -> list[str | Path]:
        """Runs one of that system's programs on this machine."""
        native = self.machine == platform.machine()
        return [program] if native else [f"qemu-{self.machine}", "-L", self.root, program]

    def objcopy(self, *arguments: str | Path) -> None:
        output(f"{self.triplet}-objcopy", *arguments)

    def library(self, soname: str, first: Sequence[Path] = ()) -> Path:
        for folder in (*first, *(self.root / lib / self.triplet for lib in ("usr/lib", "lib"))):
            if (folder / soname).exists():
                return folder / soname
        raise FileNotFoundError(f"{soname} is not installed in {self.root}")

    def libraries(self, binaries: Iterable[Path], without: Collection[str] = (),
                  first: Sequence[Path] = ()) -> list[Path]:
        """All that `binaries` load, directly or not. The search does not go through `without`."""
        found: dict[str, Path] = {}
        waiting = list(binaries)
        while waiting:
            for soname in needed(waiting.pop()):
                if soname not in found and soname not in without:
                    found[soname] = self.library(soname, first)
                    waiting.append(found[soname])
        return sorted(found.values())

    def dpkg_query(self, *arguments: str) -> str:
        return output("dpkg-query", f"--admindir={self.root}/var/lib/dpkg", *arguments)

    def owners(self, paths: Iterable[Path]) -> set[str]:
        # By the end of the path, since /lib and /usr/lib may be one folder.
        patterns = [f"*/{path.parent.name}/{path.name}" for path in paths]
        lines = self.dpkg_query("--search", *patterns)
        return {line.partition(":")[0] for line in lines.splitlines()
                if not line.startswith("diversion")}

    def qualified(self, package: str) -> str:
        """A name that stays unambiguous where the package is installed for two architectures."""
        names = self.dpkg_query("--show", "--showformat=${binary:Package}\n", package).split()
        return names[0] if len(names) == 1 else f"{package}:{self.architecture}"

    def source(self, package: str) -> tuple[str, str]:
        """The name and the version of its source package."""
        fields = "--showformat=${source:Package} ${source:Version}"
        name, version = self.dpkg_query("--show", fields, self.qualified(package)).split()
        return name, version

    def licence(self, package: str) -> Path:
        return self.root / "usr/share/doc" / package / "copyright"
