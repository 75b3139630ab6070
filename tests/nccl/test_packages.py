"""Each package has a plugin that NCCL's and RCCL's loaders find, and that moves bytes."""

import os
import subprocess
import sys
import zipfile

import pytest
import yaml

from tests.deploy.packages import package, run, unpack
from tests.nccl.support import DRIVER, check_transfer, join
from tests.support import ROOT

pytestmark = pytest.mark.packaged


@pytest.fixture
def check_plugin(daemon, spawn):
    def check(env, names=("libnccl-net-rdmareg.so", "librccl-net-rdmareg.so")):
        ranks = [spawn(daemon, env={"NCCL_SOCKET_IFNAME": "lo", **env}) for _ in names]
        for process, name in zip(ranks, names):
            process.run(DRIVER)
            process.run("net = Net(name, 8); net.init()", name=name)
        join(*ranks)
        check_transfer(*ranks)

    return check


@pytest.mark.parametrize("kind, lib", [
    ("deb", "lib/*-linux-gnu"), ("rpm", "lib64"), ("tarball", "lib")])
def test_the_daemons_packages(check_plugin, tmp_path, kind, lib):
    (folder,) = unpack(kind, tmp_path).glob(lib)
    check_plugin({"LD_LIBRARY_PATH": folder})


def test_the_wheel_with_the_variables_that_it_prints(check_plugin, tmp_path):
    site = tmp_path / "site packages"
    with zipfile.ZipFile(package("wheel")) as wheel:
        wheel.extractall(site)
    # As docs/nccl.md has it for a path with spaces.
    script = 'set -a; eval "$("$0" -m rdmareg nccl-env)"; env -0'
    printed = subprocess.check_output(["sh", "-c", script, sys.executable], text=True, cwd="/",
                                      env={"PYTHONPATH": site, "LD_LIBRARY_PATH": "/kept"})
    env = dict(line.split("=", 1) for line in printed.split("\0") if line)
    assert env["NCCL_NET_PLUGIN"] == env["NCCL_NET"] == "rdmareg"
    assert env["LD_LIBRARY_PATH"] == f"{site}/rdmareg/_nccl:/kept"
    check_plugin(env)


def test_the_example_jobs_init_container_copies_it_out_of_the_image(check_plugin, tmp_path):
    unpack("image", tmp_path)
    _, job = yaml.safe_load_all((ROOT / "examples/nccl/job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (init,), (worker,) = pod["initContainers"], pod["containers"]
    volume = tmp_path / init["volumeMounts"][0]["mountPath"].lstrip("/")
    volume.mkdir()
    volume.chmod(0o777)  # As an emptyDir is.
    tmp_path.chmod(0o755)
    chroot = (["/usr/sbin/chroot", "--userspec=1000:1000"] if os.geteuid() == 0
              else ["unshare", "--map-root-user", "/usr/sbin/chroot"])
    run(*chroot, tmp_path, *init["command"])
    env = {each["name"]: each["value"] for each in worker["env"]}
    check_plugin({}, [f"{tmp_path}{env['NCCL_NET_PLUGIN']}", f"{volume}/librccl-net-rdmareg.so"])
