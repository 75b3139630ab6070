"""The packages on other systems than built them, and ./dev on one that it cannot set up."""

import os
import shutil
import subprocess
import zipfile

import pytest

from tests.deploy.packages import CONSUMER, MAIN_JOB_DONE, inside, package, run, unpack
from tests.support import ROOT, Daemon
from tools import other_hosts


@pytest.mark.slow
@pytest.mark.packaged
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba to fetch them")
def test_the_tarball_and_its_python_package_on_the_oldest_libraries(tmp_path):
    loader = other_hosts.fetch_oldest(tmp_path / "oldest")
    tarball = unpack("tarball", tmp_path)
    # Debian's Python needs a newer glibc itself.
    run("micromamba", "create", "--quiet", "--yes", "--prefix", tmp_path / "conda",
        "--override-channels", "--channel", "conda-forge", "python=3.9")
    python = shutil.copy(tmp_path / "conda/bin/python", tmp_path / "conda/bin/on-oldest")
    for program in (python, tarball / "bin/rdmaregd", tarball / "bin/rdmaregctl"):
        other_hosts.move_to(loader, program)
    with Daemon(program=[tarball / "bin/rdmaregd"]) as daemon:
        script = f"exec(open('{CONSUMER}/main.py').read()); print(open('/proc/self/maps').read())"
        printed = run(python, "-c", script, env={"RDMAREG_DIR": daemon.client_dir,
                                                 "PYTHONPATH": tarball / "python"})
        assert printed.startswith(MAIN_JOB_DONE)
        for maps in (printed, run("cat", f"/proc/{daemon.pid}/maps")):
            assert f"{loader.parent}/libc.so.6" in maps and f"{loader.parent}/libstdc++" in maps
        run(tarball / "bin/rdmaregctl", "--runtime-dir", daemon.runtime_dir, "selftest")


@pytest.mark.slow
@pytest.mark.packaged
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount /proc in the other system")
def test_the_deb_and_the_wheel_on_debian_13_with_only_their_dependencies(tmp_path):
    root = tmp_path / "root"
    architecture = run("dpkg", "--print-architecture").strip()
    run(ROOT / "tools/sysroot.sh", architecture, "trixie", root, package("deb"), "base-files",
        "python3")
    with zipfile.ZipFile(package("wheel")) as wheel:
        wheel.extractall(root / "usr/lib/python3/dist-packages")
    shutil.copy(CONSUMER / "main.py", root)
    enter = inside(root)
    with Daemon(program=[*enter, "/usr/bin/rdmaregd"]) as daemon:
        env = {"RDMAREG_DIR": daemon.client_dir, "PATH": "/usr/bin"}
        assert run(*enter, "/usr/bin/python3", "/main.py", env=env) == MAIN_JOB_DONE
        run(*enter, "/usr/bin/rdmaregctl", "--runtime-dir", daemon.runtime_dir, "selftest")


def test_without_apt_dev_says_what_it_needs(tmp_path):
    for name in ("awk", "bash", "dirname", "fold", "readlink", "sed", "sort"):
        (tmp_path / name).symlink_to(shutil.which(name))
    done = subprocess.run([ROOT / "dev", "bench"], env={"PATH": tmp_path, "HOME": tmp_path},
                          capture_output=True, text=True)
    assert done.returncode != 0 and "has no apt" in done.stderr
    # The command asks for the `build` group twice.
    assert [done.stderr.split().count(name) for name in ("libgrpc-dev", "python3-pytest")] == [1, 1]
