"""One build goes into every package, and asks for no more than RHEL 9 and Ubuntu 22.04 have."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.kubernetes.chart import CHART, helm
from tests.deploy.packages import ENDINGS, VERSION, package, run, unpack
from tests.docs.manual import BLOCKS
from tests.support import DEADLINE, ROOT, public_folder

pytestmark = pytest.mark.packaged

HOSTS = r"(ld-linux.*|lib(c|m|gcc_s|stdc\+\+|ibverbs|systemd|udev))\.so"


@pytest.fixture(scope="module")
def unpacked():
    """Each package's prefix, where every user can read it."""
    folder = public_folder()
    return {kind: unpack(kind, folder / f"the {kind}")
            for kind in ("deb", "rpm", "tarball", "image", "symbols")}


def rpm(*query):
    return run("rpm", "--query", "--package", package("rpm"), *query)


def test_the_checksums_cover_every_package():
    checked = run("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=package("deb").parent)
    assert {f"{package(kind).name}: OK" for kind in ENDINGS} <= set(checked.splitlines())


@pytest.mark.parametrize("name, function", [
    ("rdmaregd", "main"), ("rdmaregctl", "main"), ("libnccl-net-rdmareg.so", "rdmareg_connect")])
def test_every_package_has_the_same_file_and_its_symbols_are_kept(unpacked, name, function):
    copies = [path for kind in ("deb", "rpm", "tarball", "image")
              for path in unpacked[kind].rglob(name)
              if path.parent.name != "completions" and not path.is_symlink()]
    assert len(copies) == 4 and len({path.read_bytes() for path in copies}) == 1
    assert run("nm", "--quiet", copies[0]) == ""
    folder, file = re.search(r"Build ID: (..)(\w+)", run("readelf", "-n", copies[0])).groups()
    symbols = run("nm", unpacked["symbols"] / f".build-id/{folder}/{file}.debug")
    assert re.search(rf"(?m) [Tt] {function}$", symbols)


@pytest.mark.parametrize("kind", ["deb", "rpm", "tarball"])
def test_the_programs_take_every_other_library_from_their_own_package(unpacked, kind):
    for name in ("rdmaregd", "rdmaregctl"):
        trace = run("sh", "-c", 'LD_DEBUG=files "$0" --version 2>&1', unpacked[kind] / "bin" / name)
        ours = re.escape(str(unpacked[kind]))
        wanted = re.findall(rf"file=(\S+) \[0\];  needed by {ours}", trace)
        loaded = {Path(path).name: path for path in re.findall(r"calling init: (.*)", trace)}
        assert "libibverbs.so.1" in wanted
        for library in wanted:
            assert re.match(HOSTS, library) or re.match(ours, loaded[library]), loaded[library]


@pytest.mark.parametrize("body, flags, complaint", [
    ("return getpid();", [], None),
    ("return arc4random();", [], "needs GLIBC_2.36 for arc4random"),
    ("std::unique_lock<std::mutex> lock; std::condition_variable().wait(lock);", [],
     "needs GLIBCXX_3.4.30 for _ZNSt18condition_variable4wait"),
    ("", ["-Wl,--no-as-needed", "-lspdlog"], "needs libspdlog.so"),
    ("", ["-fuse-ld=bfd", "-Wl,-z,pack-relative-relocs"], "needs GLIBC_ABI_DT_RELR"),
], ids=["portable", "glibc", "libstdc++", "library", "relocations"])
def test_the_gate(tmp_path, body, flags, complaint):
    includes = ["condition_variable"] if "condition" in body else ["stdlib.h", "unistd.h"]
    (tmp_path / "a.cc").write_text(
        "".join(f"#include <{name}>\n" for name in includes) + f"int main() {{ {body} }}")
    run("clang++", "a.cc", *flags, "-o", "planted", cwd=tmp_path)
    check = "import pathlib, release, sys; release.pass_gate([pathlib.Path(sys.argv[1])])"
    done = subprocess.run([sys.executable, "-c", check, tmp_path / "planted"], text=True,
                          cwd=ROOT / "deploy/packaging", stderr=subprocess.PIPE)
    assert done.returncode == (1 if complaint else 0), done.stderr
    assert not complaint or f"planted {complaint}" in done.stderr


@pytest.mark.parametrize("libibverbs", ["39.0-1", "58mlnx43-1.58307", "2410mlnx54-1.2410068"])
def test_ubuntu_22_04_meets_the_debs_dependencies_with_or_without_ofed(tmp_path, libibverbs):
    installed = {"libc6": "2.35-0ubuntu3", "libgcc-s1": "12-20220319-1ubuntu1",
                 "libstdc++6": "12-20220319-1ubuntu1", "init-system-helpers": "1.62",
                 **dict.fromkeys(["libsystemd0", "libudev1", "systemd"], "249.11-0ubuntu3"),
                 **dict.fromkeys(["libibverbs1", "ibverbs-providers"], libibverbs)}
    for choices in run("dpkg-deb", "--field", package("deb"), "Depends").strip().split(", "):
        name, least = re.match(r"(\S+)(?: \(>= (.*?)\))?", choices).groups("0")
        run("dpkg", "--compare-versions", installed[name], "ge", least)


def test_the_rpm_requires_libraries_by_soname_and_only_the_hosts():
    required = set(rpm("--requires").splitlines())
    assert {"libibverbs.so.1(IBVERBS_1.12)(64bit)", "libc.so.6(GLIBC_2.34)(64bit)",
            "libsystemd.so.0()(64bit)", "libudev.so.1()(64bit)"} <= required
    others = r"/bin/sh$|systemd$|rpmlib\(|rtld\(|config\(rdmareg\)"
    assert [each for each in required if not re.match(f"{HOSTS}|{others}", each)] == []


def test_the_rpm_offers_our_library_and_names_what_it_bundles():
    provided = rpm("--provides").splitlines()
    assert "librdmareg.so.1()(64bit)" in provided
    assert any(re.fullmatch(r"bundled\(grpc\) = [\d.]+", each) for each in provided)
    assert all(re.match(r"bundled\(|.*rdmareg", each) for each in provided)
    assert rpm("--configfiles").split() == ["/etc/default/rdmareg", "/etc/rdmareg/rdmareg.toml"]
    assert rpm("--queryformat=%{VERSION}") == VERSION


def test_helm_takes_the_packaged_chart():
    packaged, source = (helm("template", "rdmareg", chart) for chart in (package("chart"), CHART))
    assert packaged.returncode == 0, packaged.stderr
    assert packaged.stdout == source.stdout


def test_the_tarball_has_the_wheels_command(unpacked):
    assert "usage: rdmareg" in run(unpacked["tarball"] / "bin/rdmareg", "--help", cwd="/",
                                   env={"PATH": "/usr/bin"})


def quick_start(folder, *prefix):
    """Follows the README in `folder`, and returns its example's output and all errors."""
    readme = ROOT / "README.md"
    commands, = re.findall(r"(?s)```sh\n(tar .*?)```", readme.read_text())
    example = next(block for block in BLOCKS if block.page == readme)
    shutil.copy(package("tarball"), folder)
    (folder / "example.py").write_text(example.code)
    folder.chmod(0o777)
    # The README's pause is for a person's machine. A test waits for the daemon itself.
    commands = commands.replace("/tmp/rdmareg", f"{folder}/run").replace(
        "sleep 1;", f"until rdmaregctl --runtime-dir {folder}/run status; do jobs %1; done &>wait;")
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.geteuid() == 0)
    script = f"trap 'kill $!; wait' EXIT\n{commands}python3 example.py"
    done = subprocess.run([*prefix, *nobody, "bash", "-ec", script], cwd=folder, timeout=DEADLINE,
                          env={"PATH": "/usr/bin:/bin"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-len(example.prints):] == example.prints
    return done.stderr


def test_the_readmes_quick_start_needs_no_root():
    assert "no usable libibverbs" not in quick_start(public_folder())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can hide a library from another user")
def test_the_readmes_quick_start_on_a_host_without_libibverbs():
    hide = """for each in /usr/lib/*/lib{ibverbs,nl-3,nl-route-3}.so.*.*; do
        mount --bind /dev/null "$each"; done; exec "$@" """
    errors = quick_start(public_folder(), "unshare", "--mount", "bash", "-ec", hide, "-")
    assert "only --device soft will work" in errors
