"""The package for RHEL and its relatives."""

import re
import shutil
from pathlib import Path

from contents import Contents
from project import DEPLOY
from release import Release, is_binary
from system import output


def upstream(version: str) -> str:
    """Debian's version of a source package, without what Debian added."""
    return re.sub(r"^\d+:|([+.]d(s|fsg)|-).*", "", version)


def build(release: Release, scratch: Path, dist: Path) -> Path:
    contents = Contents(release, scratch / "root", "usr", "lib64")
    contents.add_service("usr/lib/systemd/system")
    # rpmbuild reads a library's requirements only if the library is executable.
    for path in filter(is_binary, contents.root.rglob("*")):
        path.chmod(0o755)
    contents.fields["BUNDLED"] = "\n".join(f"Provides: bundled({name}) = {upstream(version)}"
                                           for name, version in release.sources())
    spec = scratch / "rdmareg.spec"
    spec.write_text(contents.fill(DEPLOY / "rpm/rdmareg.spec"))
    output("rpmbuild", "-bb", "--quiet", f"--target={release.system.machine}-linux",
           f"--buildroot={contents.root}", f"--define=_topdir {scratch}",
           f"--dbpath={scratch}/database", spec)
    built, = scratch.glob("RPMS/*/*.rpm")
    return shutil.copyfile(built, dist / built.name)
