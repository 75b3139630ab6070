"""The files that the .deb, the .rpm and the tarball have in common."""

import gzip
import os
import re
import shutil
from pathlib import Path

from project import DEPLOY, ROOT
from release import Release

PROGRAMS = ("rdmaregd", "rdmaregctl")


class Contents:
    """A package's files in the making, below `root`. `lib` is relative to `prefix`."""

    def __init__(self, release: Release, root: Path, prefix: str, lib: str) -> None:
        self.release, self.root = release, root
        self.fields = {**release.fields, "LIB_TO_PREFIX": os.path.relpath(".", lib)}
        self._add_code(Path(prefix), Path(prefix, lib))
        self._add_documents(Path(prefix, "share"))

    def place(self, path: str | Path) -> Path:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        return self.root / path

    def copy(self, source: Path, path: str | Path, mode: int = 0o644) -> None:
        shutil.copyfile(source, self.place(path)).chmod(mode)

    def fill(self, source: Path) -> str:
        return re.sub(r"@([A-Z_]+)@", lambda name: self.fields[name[1]], source.read_text())

    def text(self, source: Path, path: str | Path) -> None:
        data = self.fill(source).encode()
        self.place(path).write_bytes(
            gzip.compress(data, mtime=0) if Path(path).suffix == ".gz" else data)

    def texts(self, pattern: str, folder: str | Path) -> None:
        for source in DEPLOY.glob(pattern):
            self.text(source, Path(folder, source.name))

    def files(self) -> list[Path]:
        return sorted(path.relative_to(self.root) for path in self.root.rglob("*")
                      if path.is_file() and not path.is_symlink())

    def add_service(self, units: str) -> None:
        self.texts("systemd/*.s*", units)
        self.texts("systemd/*.conf", "usr/lib/sysusers.d")
        self.texts("rdmareg.toml", "etc/rdmareg")
        self.place("etc/rdmareg/conf.d").mkdir()
        self.text(DEPLOY / "systemd/default", "etc/default/rdmareg")

    def _add_code(self, prefix: Path, lib: Path) -> None:
        products = self.release.products
        for name in PROGRAMS:
            self.copy(products / "bin" / name, prefix / "bin" / name, 0o755)
        for library in self.release.bundled:
            self.copy(library, prefix / "lib/rdmareg" / library.name)
        for library in (products / "lib").iterdir():
            if library.is_symlink():
                self.place(lib / library.name).symlink_to(library.readlink())
            else:
                self.copy(library, lib / library.name)
        shutil.copytree(products / "include", self.place(prefix / "include"))
        shutil.copytree(products / "share", self.place(prefix / "share"))
        self.texts("library/*.pc", lib / "pkgconfig")
        self.texts("library/*.cmake", lib / "cmake/rdmareg")

    def _add_documents(self, share: Path) -> None:
        doc = share / "doc/rdmareg"
        shutil.copytree(ROOT / "docs", self.place(doc / "docs"))
        self.copy(ROOT / "LICENSE", doc / "licenses/rdmareg")
        for package in self.release.third_party:
            self.copy(self.release.system.licence(package), doc / "licenses" / package)
        self.texts("monitoring/*", share / "rdmareg/monitoring")
        for page in (DEPLOY / "man").iterdir():
            self.text(page, share / f"man/man{page.suffix[1:]}/{page.name}.gz")
        for name in PROGRAMS:
            self.text(DEPLOY / "completion/rdmareg.bash",
                      share / "bash-completion/completions" / name)
