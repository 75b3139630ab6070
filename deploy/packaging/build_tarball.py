"""The archive that runs from any folder, without root."""

import shutil
from pathlib import Path

from contents import Contents
from project import DEPLOY, VERSION
from release import Release


def build(release: Release, scratch: Path, dist: Path) -> Path:
    name = f"rdmareg-{VERSION}-linux-{release.system.machine}"
    contents = Contents(release, scratch / name, "", "lib")
    shutil.copytree(release.products / "python", contents.root / "python", symlinks=True)
    contents.copy(DEPLOY / "tarball/env.sh", "env.sh")
    contents.copy(DEPLOY / "tarball/rdmareg.sh", "bin/rdmareg", 0o755)
    contents.texts("rdmareg.toml", "share/rdmareg")
    spare = release.spare_libibverbs()
    for library in spare:
        contents.copy(library, f"lib/spare/{library.name}")
    for package in release.system.owners(spare):
        contents.copy(release.system.licence(package), f"share/doc/rdmareg/licenses/{package}")
    return release.tar(contents.root, dist / f"{name}.tar.gz")
