"""The image's libibverbs and its providers.

Debian 12 has rdma-core 44, which cannot register a dma-buf on a Broadcom or Intel NIC, and has no
provider for AMD's. So the image takes conda-forge's if it can.
"""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from system import System

CONDA_PLATFORMS = {"amd64": "linux-64", "arm64": "linux-aarch64"}
CONDA_PACKAGES = ("rdma-core", "libnl")
# Vulnerability scanners look for conda's records below a folder named envs.
CONDA_RECORDS = "opt/conda/envs/rdma-core/conda-meta"


@dataclass
class RdmaCore:
    providers: dict[str, Path]  # With the files that name them, by their paths in the image.
    folders: list[Path]  # Where its libraries are, unless they are the system's.
    records: dict[str, bytes]  # Of packages that are not Debian's.


def from_debian(system: System) -> RdmaCore:
    listed = system.dpkg_query("--listfiles", system.qualified("ibverbs-providers")).splitlines()
    paths = [path[1:] for path in listed if re.search(r"/libibverbs/.*\.so$|\.driver$", path)]
    return RdmaCore({path: system.root / path for path in paths}, [], {})


def from_conda_forge(system: System, prefix: Path) -> RdmaCore:
    # libibverbs has the folders of its providers and its configuration compiled in.
    platform = CONDA_PLATFORMS[system.architecture]
    if subprocess.call(["micromamba", "create", "--quiet", "--yes", "--prefix", prefix,
                        "--relocate-prefix=/usr", f"--platform={platform}", "--override-channels",
                        "--channel=conda-forge", "--no-deps", *CONDA_PACKAGES], stdout=sys.stderr):
        sys.exit(f"micromamba could not fetch rdma-core for {platform} from conda-forge. To build "
                 "the image with Debian's older one, take micromamba off PATH.")
    providers = [*prefix.glob("lib/libibverbs/*.so"), *prefix.glob("etc/libibverbs.d/*.driver")]
    records = {}
    for path in prefix.glob("conda-meta/*.json"):
        record = json.loads(path.read_text())
        # The rest would tell of the machine that built the image.
        kept = {key: record[key] for key in ("name", "version", "build", "subdir", "license")}
        records[f"{CONDA_RECORDS}/{path.name}"] = json.dumps(kept).encode()
        licences = Path(record["extracted_package_dir"], "info/licenses")
        for licence in filter(Path.is_file, licences.rglob("*")):
            records[f"usr/share/doc/{record['name']}/{licence.name}"] = licence.read_bytes()
    return RdmaCore({f"usr/{path.relative_to(prefix)}": path for path in providers},
                    [prefix / "lib"], records)


def choose(system: System, scratch: Path) -> RdmaCore:
    if shutil.which("micromamba"):
        return from_conda_forge(system, scratch / "rdma-core")
    print(f"warning: the image gets Debian's rdma-core {system.source('libibverbs1')[1]}, which "
          "lacks support and fixes for Broadcom, Intel and AMD NICs. Install micromamba to give it "
          "conda-forge's current one.", file=sys.stderr)
    return from_debian(system)
