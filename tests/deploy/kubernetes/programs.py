"""Helm and the Kubernetes programs, fetched on first use into a per-user cache.

The guest has no network, so `python3 -m tests.deploy.kubernetes.programs` fetches a node's
programs beforehand; ./dev test does that.
"""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import MACHINE

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rdmareg/kubernetes")

CONDA_FORGE = {
    "helm": "kubernetes-helm=4",
    "kubelet": "kubernetes-node=1.34",
    "kube-apiserver": "kubernetes-server=1.34",
    "etcd": "etcd=3",
}
# Unpacked only: installing containerd would start it, and could displace Docker's.
DEBIAN = {"containerd": "usr/bin", "runc": "usr/sbin"}
OF_A_NODE = ("helm", "kubelet", "containerd", "runc")


def _fetch(name, folder):
    if name in CONDA_FORGE:
        subprocess.run(["micromamba", "create", "--quiet", "--yes", "--prefix", folder,
                        "--override-channels", "--channel", "conda-forge", CONDA_FORGE[name]],
                       check=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["apt-get", "-qq", "download", name], cwd=scratch, check=True)
        subprocess.run(["dpkg-deb", "--extract", *Path(scratch).iterdir(), folder], check=True)


def program(name):
    """The program's path. Skips the test if it cannot be fetched here."""
    folder = CACHE / CONDA_FORGE.get(name, name).replace("=", "-")
    complete = folder / "complete"
    if not complete.exists():
        tool = "micromamba" if name in CONDA_FORGE else "apt-get"
        if not shutil.which(tool):
            pytest.skip(f"{name} is fetched with {tool}, which is not installed")
        if MACHINE != "host":
            pytest.skip(f"the guest cannot fetch {name}; run this test through ./dev test")
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                _fetch(name, folder)
                complete.touch()
    return folder / DEBIAN.get(name, "bin") / name


if __name__ == "__main__":
    try:
        for each in OF_A_NODE:
            program(each)
    except pytest.skip.Exception as reason:
        print(f"dev: {reason}")
