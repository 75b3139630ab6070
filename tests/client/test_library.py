"""librdmareg.so.1 as a guest in someone else's process, its headers, and the examples."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import DEADLINE, OUT, ROOT

LIBRARY = OUT / "lib/librdmareg.so.1"
RUNTIMES = r"lib(c|m|stdc\+\+|gcc_s)\.so\.\d+|ld-linux.*|ld64\.so.*"
# Those of RHEL 9, the oldest system that the wheel serves.
NEWEST = {"GLIBC": (2, 34), "GLIBCXX": (3, 4, 29), "CXXABI": (1, 3, 13), "GCC": (7, 0, 0)}

plain_build = pytest.mark.skipif(OUT != ROOT / "out", reason="sanitizers change the library")


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_exports_what_the_headers_declare_and_nothing_else():
    symbols = output("nm", "--dynamic", "--defined-only", "--format=just-symbols", LIBRARY)
    headers = "".join(path.read_text() for path in (OUT / "include/rdmareg").glob("*.h"))
    declared = re.findall(r"^RDMAREG_API[^(;]*?(rdmareg_\w+)\(", headers, re.MULTILINE)
    assert sorted(symbols.split()) == sorted(declared) != []


@plain_build
def test_it_needs_only_the_runtimes_of_an_older_system():
    dynamic = output("readelf", "--dynamic", "--version-info", "--wide", LIBRARY)
    needed = re.findall(r"NEEDED.*\[(.*)\]", dynamic)
    assert needed and [name for name in needed if not re.fullmatch(RUNTIMES, name)] == []
    versions = re.findall(r"Name: ([A-Z]+)_([\d.]+)", dynamic)
    assert versions and [(name, number) for name, number in versions
                         if tuple(map(int, number.split("."))) > NEWEST[name]] == []


@pytest.mark.parametrize("sign, folders", [
    (r"Rdmareg__V1|pb-c\.h|wire/message\.h", {"wire"}),
    ('extern "C"', {"abi", "include"}),
])
def test_the_protocol_and_the_abi_each_stay_in_their_layer(sign, folders):
    found = {path.relative_to(ROOT / "client").parts[0] for path in (ROOT / "client").rglob("*")
             if path.suffix in (".cc", ".h") and re.search(sign, path.read_text())}
    assert found - {"python", "nccl"} == folders


def test_it_starts_no_thread(daemon, spawn):
    before, after = spawn(daemon).run("""
        before = os.listdir("/proc/self/task")
        client = rdmareg.connect()
        lease = client.allocate(4096)
        client.process_events()
        before, os.listdir("/proc/self/task")
    """)
    assert before == after


@pytest.mark.parametrize("compiler, flags, header", [
    ("gcc", "-xc -std=c99", "rdmareg.h"),
    ("g++", "-xc++ -std=c++17 -fno-exceptions", "rdmareg.hpp"),
])
def test_the_headers_suit_a_strict_compiler(compiler, flags, header):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    output(compiler, *flags.split(), *"-Wall -Wextra -Wpedantic -Werror -fsyntax-only".split(),
           f"-I{OUT}/include", "-", input=f"#include <{header}>\n")


def test_the_c_and_cpp_apis(daemon):
    output(OUT / "test/client_api_test",
           env={**os.environ, "RDMAREG_DIR": daemon.client_dir, "DAEMON_PID": str(daemon.pid)})


@pytest.mark.parametrize("command", [
    [OUT / "test/examples/register_c"], [OUT / "test/examples/register_cpp"],
    [sys.executable, ROOT / "examples/register.py"]], ids=["c", "c++", "python"])
def test_an_example_runs_and_explains_a_missing_daemon(daemon, command, tmp_path):
    env = {**os.environ, "RDMAREG_DIR": daemon.client_dir, "PYTHONPATH": OUT / "python"}
    assert re.search(r"1048576 bytes at 0x[0-9a-f]+ with rkey 0x", output(*command, env=env))
    failed = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE,
                            env={**env, "RDMAREG_DIR": tmp_path})
    assert failed.returncode == 1 and f"{tmp_path}/fd.sock" in failed.stderr


def test_the_python_example_follows_a_restart(daemon):
    env = {**os.environ, "RDMAREG_DIR": daemon.client_dir, "PYTHONPATH": OUT / "python"}
    command = [sys.executable, ROOT / "examples/register.py", "--follow"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as example:
        try:
            first = example.stdout.readline()
            daemon.stop()
            daemon.start()
            daemon.wait_for(regions=1)
            assert example.stdout.readline() not in ("", first)
        finally:
            example.kill()
    daemon.wait_for(regions=0)
    daemon.stop()
