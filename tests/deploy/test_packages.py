"""Each way of installing rdmareg does the main job, outside the checkout."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.deploy.packages import CONSUMER, MAIN_JOB_DONE, VERSION, package, run, unpack
from tests.support import ROOT

pytestmark = pytest.mark.packaged


@pytest.fixture(scope="module")
def usr(tmp_path_factory):
    """The .deb's /usr, unpacked elsewhere. The guest's tests install it for real."""
    return unpack("deb", tmp_path_factory.mktemp("deb"))


# These differ in how deep the library lies.
@pytest.fixture(params=["deb", *(pytest.param(kind, marks=pytest.mark.slow)
                                 for kind in ("rpm", "tarball"))])
def prefix(request, tmp_path):
    return unpack(request.param, tmp_path / "unpacked")


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(CONSUMER, tmp_path / "project")


def main_job(daemon, *command, **variables):
    return run(*command, cwd="/", env={"RDMAREG_DIR": str(daemon.client_dir), **variables})


def python_with(requirement, folder, **variables):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    # Debian's pip runs straight from its wheel, which saves installing it.
    pip, = Path("/usr/share/python-wheels").glob("pip-*.whl")
    run(folder / "bin/python", pip / "pip", "install", "--no-index", requirement, cwd="/",
        env={**os.environ, **variables})
    return folder / "bin/python"


def test_needrestart_is_told_to_leave_the_daemon_alone(usr):
    # As needrestart reads it: Perl that adds to a table of patterns.
    verdicts = run("perl", "-e", """
        our %nrconf; do shift or $@ and die $@;
        for my $unit (@ARGV) { print grep($unit =~ $_ && !$nrconf{override_rc}{$_},
                                          keys %{$nrconf{override_rc}}) ? "kept " : "free " }
        """, usr.parent / "etc/needrestart/conf.d/rdmareg.conf", "rdmaregd.service", "ssh.service")
    assert verdicts.split() == ["kept", "free"]


def test_a_cmake_project(daemon, prefix, project):
    # RHEL's CMake looks in lib64 unasked, and Debian's does not.
    run("cmake", "-S", project, "-B", project / "build",
        f"-DCMAKE_PREFIX_PATH={prefix};{prefix}/lib64/cmake")
    run("cmake", "--build", project / "build")
    assert main_job(daemon, project / "build/main") == MAIN_JOB_DONE


def test_pkg_config(daemon, prefix, project):
    description, = prefix.rglob("pkgconfig/rdmareg.pc")
    assert run("pkg-config", "--modversion", description).strip() == VERSION
    flags = run("pkg-config", "--cflags", "--libs", description).split()
    run("clang++", "-std=c++20", "main.cc", *flags, "-o", "main", cwd=project)
    library_path = str(description.parents[1])
    assert main_job(daemon, project / "main", LD_LIBRARY_PATH=library_path) == MAIN_JOB_DONE


def test_the_wheel_in_a_clean_environment(daemon, project):
    python = python_with(package("wheel"), project / "venv")
    assert main_job(daemon, python, project / "main.py") == MAIN_JOB_DONE
    assert run(project / "venv/bin/rdmareg", "--version").split() == ["rdmareg", VERSION]


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba to fetch a Python")
@pytest.mark.parametrize("version", ["3.9", pytest.param("3.13", marks=pytest.mark.slow)])
def test_the_wheel_under_another_python(daemon, project, version):
    run("micromamba", "create", "--quiet", "--yes", "--prefix", project / "conda",
        "--override-channels", "--channel", "conda-forge", f"python={version}", "pip")
    python = project / "conda/bin/python"
    run(python, "-m", "pip", "install", "--no-index", package("wheel"), cwd="/")
    assert main_job(daemon, python, project / "main.py") == MAIN_JOB_DONE


def test_the_wheel_needs_nothing_that_rhel_9_or_ubuntu_22_04_lacks(tmp_path):
    assert "-cp39-abi3-manylinux_2_34_" in package("wheel").name
    with zipfile.ZipFile(package("wheel")) as wheel:
        assert {"rdmareg/py.typed", "rdmareg/_native.pyi"} <= set(wheel.namelist())
        binaries = [wheel.extract(name, tmp_path) for name in wheel.namelist() if ".so" in name]
    headers = run("objdump", "-p", *binaries)
    for library in re.findall(r"NEEDED +(\S+)", headers):
        assert re.match(r"(librdmareg|libc|libm|libgcc_s|libstdc\+\+|ld-linux.*)\.so", library)
    assert max(map(int, re.findall(r" GLIBC_2\.(\d+)", headers))) <= 34
    assert max(map(int, re.findall(r" GLIBCXX_3\.4\.(\d+)", headers))) <= 29


@pytest.mark.slow
def test_pip_install_from_a_git_url(daemon, project):
    python = python_with(f"git+file://{ROOT}", project / "venv")
    assert main_job(daemon, python, project / "main.py") == MAIN_JOB_DONE


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba to fetch Bazel 7")
def test_bazel_7_understands_every_target_and_builds_for_pip(daemon, project):
    run("micromamba", "create", "--quiet", "--yes", "--prefix", project / "conda",
        "--override-channels", "--channel", "conda-forge", "bazel=7")
    (project / "bin").mkdir()
    # Not a link, since the launcher goes by its own path. Its folder has other tools too.
    (project / "bin/bazel").write_text(
        f'#!/bin/sh\nJAVA_HOME={project}/conda/lib/jvm exec {project}/conda/bin/bazel "$@"\n')
    (project / "bin/bazel").chmod(0o755)
    path = f"{project}/bin:{os.environ['PATH']}"
    assert run("bazel", "--version", env={"PATH": path}).startswith("bazel 7.")
    run("tools/bazel", "--batch", "build", "--nobuild", "//...",
        "--experimental_convenience_symlinks=ignore", cwd=ROOT, env={**os.environ, "PATH": path})
    python = python_with(f"git+file://{ROOT}", project / "venv", PATH=path)
    assert main_job(daemon, python, project / "main.py") == MAIN_JOB_DONE


@pytest.mark.slow
def test_a_bazel_project_that_depends_on_a_git_url(daemon, project):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    # Like ours, this workspace supplies what Bazel would otherwise download for itself.
    shutil.copytree(ROOT / "third_party/bazel", project / "third_party/bazel")
    offline = (ROOT / "WORKSPACE").read_text().replace('"rdmareg"', '"consumer"')
    (project / "WORKSPACE").write_text(f"""{offline}
load("@bazel_tools//tools/build_defs/repo:git.bzl", "git_repository")

git_repository(name = "rdmareg", remote = "file://{ROOT}", commit = "{commit}")
""")
    run("bazel", "--batch", f"--output_base={project.parent}/base", "build", "//:main", cwd=project)
    assert main_job(daemon, project / "bazel-bin/main") == MAIN_JOB_DONE


def test_everything_has_the_one_version(usr):
    assert run("dpkg-deb", "-f", package("deb"), "Version").strip() == VERSION
    for name in ("rdmaregd", "rdmaregctl"):
        assert run(usr / "bin" / name, "--version").split() == [name, VERSION]


def test_the_manual_pages_are_sound_and_name_every_option_and_command(usr):
    def page(name):
        path, = usr.glob(f"share/man/man?/{name}.?.gz")
        return run("sh", "-c", 'man --warnings -l "$0" 2>&1', path, env={"MANWIDTH": "200"})

    for name in ("rdmaregd", "rdmaregctl", "rdmareg.toml"):
        assert "warning:" not in page(name)
    for name in ("rdmaregd", "rdmaregctl"):
        words = re.findall(r"(?m)^  (?:-\w,)?([a-z-]+)", run(usr / "bin" / name, "--help"))
        assert words and set(words) <= set(re.findall(r"[a-z-]+", page(name)))
    assert "revoke region" in page("rdmaregctl")


@pytest.mark.parametrize("line, expected", [
    ("rdmaregctl sta", ["status"]),
    ("rdmaregctl --json revoke ", ["client", "region", "tenant"]),
    ("rdmaregctl status --js", ["--json"]),
    ("rdmaregd --runt", ["--runtime-dir"]),
    ("rdmaregd --device so", ["soft"]),
])
def test_completion(usr, line, expected):
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _rdmareg "$1" "${@: -1}" "${@: -2:1}"; echo "${COMPREPLY[@]}" """
    offered = run("bash", "-c", script, usr / "share/bash-completion/completions/rdmaregctl",
                  *line.split(" "), env={"PATH": f"{usr}/bin:/usr/bin:/bin"})
    assert offered.split() == expected


def test_the_service_is_sandboxed():
    run("systemd-analyze", "security", "--offline=true", "--threshold=25",
        ROOT / "deploy/systemd/rdmaregd.service")
