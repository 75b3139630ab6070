"""build_image.py PRODUCTS DIST: packs our programs and the libraries they load into an image.

The archive is an OCI layout that `docker load` reads too. There is no base image and no shell.
"""

import gzip
import hashlib
import io
import json
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VERSION = (ROOT / "VERSION").read_text().strip()
REFERENCE = f"localhost/rdmareg:{VERSION}"
OCI = "application/vnd.oci.image"
# A workload's init container copies this folder to a volume, with the image's cp.
NCCL = "usr/lib/rdmareg/nccl"
NCCL_PLUGIN = "libnccl-net-rdmareg.so"
CP = Path("/bin/cp")

Files = dict[str, bytes]


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def tar(files: Files, links: dict[str, str]) -> bytes:
    """With no times or owners, so that the same inputs give the same digest."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        folders = {str(parent) for path in files for parent in Path(path).parents} - {"."}
        for name in sorted({*folders, *links, *files}):
            entry = tarfile.TarInfo(name)
            data = files.get(name, b"")
            entry.size = len(data)
            entry.mode = 0o644 if name in files and not data.startswith(b"\x7fELF") else 0o755
            if name in links:
                entry.type, entry.linkname = tarfile.SYMTYPE, links[name]
            elif name in folders:
                entry.type = tarfile.DIRTYPE
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def system_files(programs: list[Path]) -> set[Path]:
    # libibverbs loads its providers by the names in its configuration, which ldd cannot see.
    providers = [Path(path) for path in output("dpkg", "-L", "ibverbs-providers").splitlines()
                 if re.search(r"/libibverbs/.*\.so$|\.driver$", path)]
    loaded = output("ldd", *programs, *(path for path in providers if path.suffix == ".so"))
    return {*providers, *map(Path, re.findall(r"(/\S+) \(0x", loaded))}


def provenance(paths: set[Path]) -> Files:
    """The Debian packages' licences, and their records where vulnerability scanners look."""
    patterns = sorted(f"*/{path.parent.name}/{path.name}" for path in paths)
    files = {"etc/os-release": Path("/etc/os-release").read_bytes()}
    for line in output("dpkg", "-S", *patterns).splitlines():
        package = line.partition(":")[0]
        licence = Path("/usr/share/doc", package, "copyright")
        if not line.startswith("diversion") and f"var/lib/dpkg/status.d/{package}" not in files:
            files[f"var/lib/dpkg/status.d/{package}"] = output("dpkg", "-s", package).encode()
            if licence.exists():
                files[str(licence)[1:]] = licence.read_bytes()
    return files


def layer(products: Path) -> bytes:
    programs = sorted((products / "bin").iterdir())
    needed = system_files([*programs, CP])
    files = provenance({*needed, CP})
    files["usr/bin/cp"] = CP.read_bytes()
    for path in needed:
        files[re.sub(r"^/(usr/)?lib", "usr/lib", str(path)).lstrip("/")] = path.read_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        for folder, binary in [*(("usr/bin", each) for each in programs),
                               (NCCL, products / "lib" / NCCL_PLUGIN)]:
            output("strip", binary, "-o", f"{scratch}/stripped")
            files[f"{folder}/{binary.name}"] = Path(scratch, "stripped").read_bytes()
    files["usr/share/doc/rdmareg/copyright"] = (ROOT / "LICENSE").read_bytes()
    files["etc/passwd"] = b"root:x:0:0::/:/nonexistent\n"
    files["etc/group"] = b"root:x:0:\n"
    return tar(files, {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib64",
                       f"{NCCL}/librccl-net-rdmareg.so": NCCL_PLUGIN})


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def blob_path(data: bytes) -> str:
    return "blobs/" + digest(data).replace(":", "/")


def descriptor(kind: str, data: bytes) -> dict[str, object]:
    return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}


def encode(value: object) -> bytes:
    return json.dumps(value).encode()


def main(products: Path, dist: Path) -> None:
    contents = layer(products)
    packed = gzip.compress(contents, compresslevel=4, mtime=0)
    architecture = output("dpkg", "--print-architecture").strip()
    config = encode({
        "architecture": architecture,
        "os": "linux",
        "config": {
            "Entrypoint": ["/usr/bin/rdmaregd"],
            "Env": ["PATH=/usr/bin"],
            "Labels": {"org.opencontainers.image.title": "rdmareg",
                       "org.opencontainers.image.version": VERSION,
                       "org.opencontainers.image.licenses": "Apache-2.0"},
        },
        "rootfs": {"type": "layers", "diff_ids": [digest(contents)]},
    })
    manifest = encode({
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": descriptor("config.v1+json", config),
        "layers": [descriptor("layer.v1.tar+gzip", packed)],
    })
    named = descriptor("manifest.v1+json", manifest)
    named["annotations"] = {"io.containerd.image.name": REFERENCE,
                            "org.opencontainers.image.ref.name": VERSION}
    files = {blob_path(blob): blob for blob in (packed, config, manifest)}
    files["oci-layout"] = encode({"imageLayoutVersion": "1.0.0"})
    files["index.json"] = encode({"schemaVersion": 2, "manifests": [named]})
    files["manifest.json"] = encode(
        [{"Config": blob_path(config), "RepoTags": [REFERENCE], "Layers": [blob_path(packed)]}])
    path = dist / f"rdmareg-{VERSION}-{architecture}.oci.tar"
    path.write_bytes(tar(files, {}))
    print(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
