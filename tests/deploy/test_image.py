"""The container image, and the rdma-core in it."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.deploy.packages import VERSION, inside, package, run, unpack
from tests.support import OUT, ROOT, Daemon

pytestmark = pytest.mark.packaged

needs_micromamba = pytest.mark.skipif(
    not shutil.which("micromamba"), reason="without micromamba the image has Debian's rdma-core")


def listed(root):
    """The packages that a vulnerability scanner finds, with their versions."""
    debian = (dict(re.findall(r"(?m)^(Package|Version): (.*)", path.read_text()))
              for path in root.glob("var/lib/dpkg/status.d/*"))
    conda = (json.loads(path.read_text()) for path in root.glob("**/envs/*/conda-meta/*.json"))
    return ({each["Package"]: each["Version"] for each in debian}
            | {each["name"]: each["version"] for each in conda})


def test_the_image_is_whole_and_its_programs_run_with_nothing_else(tmp_path):
    with tarfile.open(package("image")) as image:
        def blob(descriptor):
            data = image.extractfile("blobs/" + descriptor["digest"].replace(":", "/")).read()
            assert f"sha256:{hashlib.sha256(data).hexdigest()}" == descriptor["digest"]
            assert len(data) == descriptor["size"]
            return data

        manifest = json.loads(blob(json.load(image.extractfile("index.json"))["manifests"][0]))
        entrypoint, = json.loads(blob(manifest["config"]))["config"]["Entrypoint"]
        (tmp_path / "layer").write_bytes(blob(manifest["layers"][0]))
    run("tar", "-xf", "layer", cwd=tmp_path)
    assert list(tmp_path.glob("usr/lib/**/libibverbs/libmlx5-*.so"))
    as_root = [] if os.geteuid() == 0 else ["unshare", "--map-root-user"]
    for program in {entrypoint, *(f"/usr/bin/{path.name}" for path in OUT.glob("bin/*"))}:
        assert VERSION in run(*as_root, "/usr/sbin/chroot", tmp_path, program, "--version")


@needs_micromamba
def test_it_has_a_current_rdma_core_and_lists_what_is_linked_in_too(tmp_path):
    usr = unpack("image", tmp_path)
    packages = listed(tmp_path)
    assert int(packages["rdma-core"].split(".")[0]) >= 60
    assert {"libnl", "libc6", "coreutils", "libgrpc-dev", "libcivetweb1"} <= packages.keys()
    assert not {"libibverbs1", "ibverbs-providers", "libssl3"} & packages.keys()
    for provider in ("mlx5", "bnxt_re", "irdma", "ionic"):
        assert list(usr.glob(f"lib/libibverbs/lib{provider}-*.so"))
        assert (usr / f"etc/libibverbs.d/{provider}.driver").exists()


@pytest.mark.slow
def test_without_micromamba_it_has_debians_rdma_core_and_the_builder_is_told(tmp_path):
    programs = tmp_path / "bin"
    programs.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name != "micromamba":
            (programs / program.name).symlink_to(program)
    products = tmp_path / "products"
    products.mkdir()
    run("/usr/bin/python3", "tools/copy_tree.py", "bazel-bin/products.json", products, cwd=ROOT)
    done = subprocess.run(
        ["/usr/bin/python3", ROOT / "deploy/packaging/main.py", f"--products={products}",
         f"--dist={tmp_path}/dist", "--sysroot=/", "image",
         "--architecture=" + run("dpkg", "--print-architecture").strip()],
        env={"PATH": programs}, stderr=subprocess.PIPE, text=True, check=True)
    assert "Debian's rdma-core" in done.stderr and "micromamba" in done.stderr
    usr = unpack("image", tmp_path / "root", out=tmp_path)
    assert list(usr.glob("lib/*/libibverbs/libmlx5-*.so"))
    assert {"libibverbs1", "ibverbs-providers"} <= listed(usr.parent).keys()


@pytest.mark.slow
@pytest.mark.stock
@needs_micromamba
def test_selftest_passes_on_its_libibverbs(tmp_path):
    usr = unpack("image", tmp_path)
    enter = inside(tmp_path)
    with Daemon(program=[*enter, "/usr/bin/rdmaregd"]) as daemon:
        provider, = usr.glob("lib/libibverbs/librxe-*.so")
        assert provider.name in Path(f"/proc/{daemon.pid}/maps").read_text()
        report = run(*enter, "/usr/bin/rdmaregctl", "--runtime-dir", daemon.runtime_dir, "selftest")
        print(report)
        assert "rxe0" in report and re.search(r"(?m)^write .* ok$", report)
        assert int(re.search(r"(?m)^rdma_core +(\d+)", report)[1]) >= 61
