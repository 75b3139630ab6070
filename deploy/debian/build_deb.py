"""build_deb.py PRODUCTS DIST: packs the `products` tree and deploy/ into a Debian package."""

import gzip
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from email.utils import formatdate
from pathlib import Path

from manual import Help, roff

DEPLOY = Path(__file__).resolve().parents[1]
ROOT = DEPLOY.parent
COMPILED_IN = ("libcli11-dev", "libnghttp2-dev", "libprotobuf-c-dev", "nlohmann-json3-dev")


def output(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.check_output(command, text=True, cwd=cwd).strip()


class Package:
    """A package's files in the making. `fields` fills each @NAME@ in those that are text."""

    def __init__(self, root: Path, fields: dict[str, str]) -> None:
        self.root = root
        self.fields = fields

    def place(self, path: str) -> Path:
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        return self.root / path

    def text(self, source: Path, path: str) -> None:
        text = re.sub(r"@([A-Z_]+)@", lambda name: self.fields[name[1]], source.read_text())
        data = gzip.compress(text.encode(), mtime=0) if path.endswith(".gz") else text.encode()
        self.place(path).write_bytes(data)

    def program(self, source: Path, path: str) -> Path:
        output("strip", "--strip-unneeded", source, "-o", self.place(path))
        return self.root / path

    def files(self) -> list[Path]:
        return sorted(path.relative_to(self.root) for path in self.root.rglob("*")
                      if path.is_file() and not path.is_symlink())


def libraries_needed(programs: list[Path], scratch: Path) -> str:
    (scratch / "debian").mkdir()
    (scratch / "debian/control").touch()  # dpkg-shlibdeps insists on a source package...
    (scratch / "root/DEBIAN").mkdir()  # ...and knows the programs' own package by this.
    return output("dpkg-shlibdeps", "--warnings=0", "-O", *programs, cwd=scratch).partition("=")[2]


def add_contents(package: Package, products: Path) -> list[Path]:
    """Returns the programs and libraries among them."""
    lib = "usr/lib/" + output("dpkg-architecture", "-qDEB_HOST_MULTIARCH")
    programs = [package.program(products / "bin" / name, f"usr/bin/{name}")
                for name in ("rdmaregd", "rdmaregctl")]
    for name in ("librdmareg.so.1", "libnccl-net-rdmareg.so"):
        programs.append(package.program(products / "lib" / name, f"{lib}/{name}"))
        programs[-1].chmod(0o644)
    package.place(f"{lib}/librccl-net-rdmareg.so").symlink_to("libnccl-net-rdmareg.so")
    package.place(f"{lib}/librdmareg.so").symlink_to("librdmareg.so.1")
    shutil.copytree(products / "include", package.place("usr/include"))
    shutil.copytree(products / "share", package.place("usr/share"))
    shutil.copytree(ROOT / "docs", package.place("usr/share/doc/rdmareg/docs"))

    for pattern, folder in {
        "systemd/*.s*": "lib/systemd/system",
        "systemd/*.conf": "usr/lib/sysusers.d",
        "library/*.pc": f"{lib}/pkgconfig",
        "library/*.cmake": f"{lib}/cmake/rdmareg",
        "monitoring/*": "usr/share/rdmareg/monitoring",
        "rdmareg.toml": "etc/rdmareg",
    }.items():
        for source in DEPLOY.glob(pattern):
            package.text(source, f"{folder}/{source.name}")
    for page in (DEPLOY / "man").iterdir():
        package.text(page, f"usr/share/man/man{page.suffix[1:]}/{page.name}.gz")
    for name in ("rdmaregd", "rdmaregctl"):
        package.text(DEPLOY / "completion/rdmareg.bash",
                     f"usr/share/bash-completion/completions/{name}")
    package.text(DEPLOY / "debian/default", "etc/default/rdmareg")
    package.text(DEPLOY / "debian/needrestart", "etc/needrestart/conf.d/rdmareg.conf")
    package.text(DEPLOY / "debian/changelog", "usr/share/doc/rdmareg/changelog.gz")
    package.text(DEPLOY / "debian/copyright", "usr/share/doc/rdmareg/copyright")
    for name in COMPILED_IN:
        shutil.copyfile(f"/usr/share/doc/{name}/copyright",
                        package.place(f"usr/share/doc/rdmareg/licenses/{name}"))
    return programs


def add_control(package: Package) -> None:
    files = package.files()
    size = sum((package.root / path).stat().st_size for path in files)
    package.fields["SIZE"] = str(size // 1024)
    package.text(DEPLOY / "debian/control", "DEBIAN/control")
    for script in ("postinst", "prerm", "postrm"):
        package.text(DEPLOY / f"debian/rdmareg.{script}", f"DEBIAN/{script}")
        package.place(f"DEBIAN/{script}").chmod(0o755)
    for name, lines in {
        "conffiles": [f"/{path}" for path in files if path.parts[0] == "etc"],
        "md5sums": [f"{hashlib.md5((package.root / path).read_bytes()).hexdigest()}  {path}"
                    for path in files if path.parts[0] != "etc"],
        "shlibs": [f"librdmareg 1 rdmareg (>= {package.fields['VERSION']})"],
        "triggers": ["activate-noawait ldconfig"],
    }.items():
        package.place(f"DEBIAN/{name}").write_text("\n".join(lines) + "\n")


def main(products: Path, dist: Path) -> None:
    os.umask(0o022)
    ctl = Help(products / "bin/rdmaregctl")
    fields = {
        "VERSION": (ROOT / "VERSION").read_text().strip(),
        "MAINTAINER": "{} <{}>".format(os.environ.get("DEBFULLNAME", "The rdmareg authors"),
                                       os.environ.get("DEBEMAIL", "root@localhost")),
        "DATE": formatdate(float(os.environ.get("SOURCE_DATE_EPOCH", time.time()))),
        "ARCHITECTURE": output("dpkg", "--print-architecture"),
        "DAEMON_OPTIONS": Help(products / "bin/rdmaregd").options(),
        "CTL_OPTIONS": ctl.options(),
        "CTL_COMMANDS": ctl.commands(),
        "CONFIGURATION": roff((DEPLOY / "rdmareg.toml").read_text().strip()),
    }
    with tempfile.TemporaryDirectory() as scratch:
        package = Package(Path(scratch, "root"), fields)
        fields["LIBRARIES"] = libraries_needed(add_contents(package, products), Path(scratch))
        add_control(package)
        path = dist / "rdmareg_{VERSION}_{ARCHITECTURE}.deb".format(**fields)
        output("dpkg-deb", "--root-owner-group", "--build", package.root, path)
    print(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
