"""The package for Debian and Ubuntu."""

import hashlib
from pathlib import Path

from contents import Contents
from portability import HOST_LIBRARIES, needed
from project import DEPLOY, VERSION
from release import Release
from system import output


def add_control(contents: Contents) -> None:
    release, root, files = contents.release, contents.root, contents.files()
    dependencies = {HOST_LIBRARIES[soname] for binary in release.binaries + release.bundled
                    for soname in needed(binary) if soname in HOST_LIBRARIES}
    contents.fields.update(
        ARCHITECTURE=release.system.architecture,
        SIZE=str(sum((root / path).stat().st_size for path in files) // 1024),
        LIBRARIES=", ".join(sorted(dependencies)),
        SOURCES=", ".join(f"{name} (= {version})" for name, version in release.sources()))
    contents.text(DEPLOY / "debian/control", "DEBIAN/control")
    for script in ("postinst", "prerm", "postrm"):
        contents.copy(DEPLOY / f"debian/rdmareg.{script}", f"DEBIAN/{script}", 0o755)
    for name, lines in {
        "conffiles": [f"/{path}" for path in files if path.parts[0] == "etc"],
        "md5sums": [f"{hashlib.md5((root / path).read_bytes()).hexdigest()}  {path}"
                    for path in files if path.parts[0] != "etc"],
        "shlibs": [f"librdmareg 1 rdmareg (>= {VERSION})"],
        "triggers": ["activate-noawait ldconfig"],
    }.items():
        contents.place(f"DEBIAN/{name}").write_text("\n".join(lines) + "\n")


def build(release: Release, scratch: Path, dist: Path) -> Path:
    contents = Contents(release, scratch / "root", "usr", f"lib/{release.system.triplet}")
    contents.add_service("lib/systemd/system")
    contents.text(DEPLOY / "debian/needrestart", "etc/needrestart/conf.d/rdmareg.conf")
    contents.text(DEPLOY / "debian/changelog", "usr/share/doc/rdmareg/changelog.gz")
    contents.text(DEPLOY / "debian/copyright", "usr/share/doc/rdmareg/copyright")
    add_control(contents)
    path = dist / f"rdmareg_{VERSION}_{release.system.architecture}.deb"
    output("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", contents.root, path)
    return path
