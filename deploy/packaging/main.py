"""./dev package: packs the `products` tree, and prints the path of each package."""

import argparse
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import build_deb
import build_image
import build_rpm
import build_tarball
import build_wheel
from release import Release
from system import MACHINES, System


def wheel(release: Release, scratch: Path, dist: Path) -> Path:
    binaries = [release.products / "python/rdmareg" / name for name in build_wheel.BINARIES]
    return build_wheel.write_wheel(binaries, release.system.machine, dist)


# Each is given an empty folder to work in, and the folder to write to.
BUILDERS: dict[str, Callable[[Release, Path, Path], Path]] = {
    "deb": build_deb.build,
    "rpm": build_rpm.build,
    "tarball": build_tarball.build,
    "wheel": wheel,
    "image": build_image.build,
    "chart": Release.pack_chart,
    "symbols": Release.pack_symbols,
}


def write_checksums(dist: Path) -> Path:
    path = dist / "SHA256SUMS"
    path.write_text("".join(f"{hashlib.sha256(each.read_bytes()).hexdigest()}  {each.name}\n"
                            for each in sorted(dist.glob("rdmareg*")) if each.is_file()))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev package")
    parser.add_argument("--products", type=Path, required=True)
    parser.add_argument("--dist", type=Path, required=True)
    parser.add_argument("--architecture", choices=MACHINES, required=True)
    parser.add_argument("--sysroot", type=Path, required=True)
    parser.add_argument("kinds", nargs="*")
    options = parser.parse_args()

    os.umask(0o022)
    options.dist.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        system = System(options.architecture, options.sysroot)
        release = Release(options.products, system, Path(scratch, "symbols"))
        for kind in options.kinds or BUILDERS:
            print(BUILDERS[kind](release, Path(tempfile.mkdtemp(dir=scratch)), options.dist))
    print(write_checksums(options.dist))


if __name__ == "__main__":
    main()
