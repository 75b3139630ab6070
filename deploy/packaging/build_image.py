"""The container image: our programs, and the libraries that they load.

The archive is an OCI layout that `docker load` reads too. There is no base image and no shell.
"""

import gzip
import hashlib
import io
import json
import tarfile
from pathlib import Path

import rdma_core
from project import ROOT, VERSION
from release import Release, is_binary
from system import System

REFERENCE = f"localhost/rdmareg:{VERSION}"
OCI = "application/vnd.oci.image"
# A workload's init container copies this folder to a volume, with the image's cp.
NCCL = "usr/lib/rdmareg/nccl"
NCCL_PLUGIN = "libnccl-net-rdmareg.so"
LOADERS = {"amd64": "usr/lib64/ld-linux-x86-64.so.2", "arm64": "usr/lib/ld-linux-aarch64.so.1"}

Files = dict[str, bytes]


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


def provenance(system: System, packages: set[str]) -> Files:
    """The Debian packages' licences, and their records where vulnerability scanners look."""
    files = {"etc/os-release": (system.root / "usr/lib/os-release").read_bytes()}
    for package in packages:
        record = system.dpkg_query("--status", system.qualified(package))
        files[f"var/lib/dpkg/status.d/{package}"] = f"{record}\n".encode()
        files[f"usr/share/doc/{package}/copyright"] = system.licence(package).read_bytes()
    return files


def layer(release: Release, scratch: Path) -> bytes:
    system = release.system
    rdma = rdma_core.choose(system, scratch)
    # libibverbs loads its providers by the names in its configuration.
    theirs = {"usr/bin/cp": system.root / "bin/cp", **rdma.providers}
    ours = {f"usr/bin/{path.name}": path for path in (release.products / "bin").iterdir()}
    ours[f"{NCCL}/{NCCL_PLUGIN}"] = release.products / "lib" / NCCL_PLUGIN
    binaries = [path for path in {**ours, **theirs}.values() if is_binary(path.resolve())]
    for path in system.libraries(binaries, first=rdma.folders):
        loader = path.name.startswith("ld-linux")
        theirs[LOADERS[system.architecture] if loader else f"usr/lib/{path.name}"] = path
    # The daemon learns the release from the name that this link gives.
    verbs = theirs.pop("usr/lib/libibverbs.so.1").resolve()
    theirs[f"usr/lib/{verbs.name}"] = verbs

    debians = system.owners(path for path in theirs.values() if not path.is_relative_to(scratch))
    files = provenance(system, {*debians, *release.third_party}) | rdma.records
    files |= {name: path.read_bytes() for name, path in {**ours, **theirs}.items()}
    files["usr/share/doc/rdmareg/copyright"] = (ROOT / "LICENSE").read_bytes()
    files["etc/passwd"] = b"root:x:0:0::/:/nonexistent\n"
    files["etc/group"] = b"root:x:0:\n"
    return tar(files, {"bin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib64",
                       "usr/lib/libibverbs.so.1": verbs.name,
                       f"{NCCL}/librccl-net-rdmareg.so": NCCL_PLUGIN})


def digest(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def blob_path(data: bytes) -> str:
    return "blobs/" + digest(data).replace(":", "/")


def descriptor(kind: str, data: bytes) -> dict[str, object]:
    return {"mediaType": f"{OCI}.{kind}", "digest": digest(data), "size": len(data)}


def encode(value: object) -> bytes:
    return json.dumps(value).encode()


def build(release: Release, scratch: Path, dist: Path) -> Path:
    contents = layer(release, scratch)
    packed = gzip.compress(contents, compresslevel=4, mtime=0)
    architecture = release.system.architecture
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
    return path
