"""The first release's examples work unchanged, with today's library and with their own."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import rdmareg

from tests.compatibility import release
from tests.frameworks import environment
from tests.support import DEADLINE, OUT

# The examples and the released library are built without a sanitizer.
pytestmark = pytest.mark.uninstrumented

REGISTERED = r"1048576 bytes at 0x[0-9a-f]+ with rkey 0x[0-9a-f]+\n"
TABLE = r" squares at address \d+: the last is 4294836225\n"
MODEL = r"0.00 GiB ready in \S+ s\nversion \d+, outputs [0-9a-f]{16}\n"

# What each prints.
COMPILED = {
    "register.c": REGISTERED,
    "register.cc": REGISTERED,
    "names/lookup_table.cc": "built" + TABLE,
    "transfers/loopback.cc": "one two ten in order\n12 bytes\n",
}
SCRIPTS = {
    "register.py": REGISTERED,
    "transfers/kv_cache.py": "320 blocks of 2621440 bytes in all arrived intact\n",
}
DIRECT, WORKER = "transfers/direct.cc", "names/worker.py"

BOTH_RELEASED = pytest.param("released", "released", marks=pytest.mark.slow)
# The release of the headers or of the Python package, and that of the library.
PAIRS = [("released", "current"), ("current", "current"), BOTH_RELEASED]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return release.extract(tmp_path_factory.mktemp("release"),
                           "examples", "client/include", "client/python")


@pytest.fixture(scope="module")
def build(released):
    """build(example, headers) is a program that finds its library only when it runs."""
    @functools.cache
    def build(example, headers):
        source = released / "examples" / example
        program = source.with_name(f"{source.name}.{headers}")
        include = released / "client/include" if headers == "released" else OUT / "include"
        compiler = ["clang", "-std=c11"] if source.suffix == ".c" else ["clang++", "-std=c++20"]
        subprocess.run([*compiler, "-Wall", "-Werror", f"-I{include}", source, "-o", program,
                        f"-L{OUT / 'lib'}", "-lrdmareg", *["-libverbs"] * (example == DIRECT)],
                       check=True)
        return program

    return build


@pytest.fixture
def daemon(daemon):
    """The examples leave their names behind on purpose, and those are no leak."""
    yield daemon
    with rdmareg.connect(daemon.client_dir) as client:
        for info in client.names():
            client.remove(info.name)


@pytest.fixture
def run(released):
    """Runs a command with one release's library and one release's Python package."""
    def run(daemon, *command, library="current", package="current", status=0):
        libraries = release.library_folder() if library == "released" else OUT / "lib"
        packages = released / "client/python" if package == "released" else OUT / "python"
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, env={
            **os.environ, "RDMAREG_DIR": daemon.client_dir, "LD_LIBRARY_PATH": libraries,
            "PYTHONPATH": packages})
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def test_no_example_is_left_out(released):
    examples = released / "examples"
    assert {*COMPILED, *SCRIPTS, DIRECT, WORKER} == {
        str(path.relative_to(examples)) for path in examples.rglob("*")
        if path.suffix in (".c", ".cc", ".py")}


@pytest.mark.parametrize("example", COMPILED)
@pytest.mark.parametrize("headers, library", PAIRS)
def test_a_compiled_example(daemon, build, run, example, headers, library):
    assert re.fullmatch(COMPILED[example], run(daemon, build(example, headers), library=library))


@pytest.mark.parametrize("example", SCRIPTS)
@pytest.mark.parametrize("package, library", PAIRS)
def test_a_python_example(daemon, released, run, example, package, library):
    output = run(daemon, sys.executable, released / "examples" / example, package=package,
                 library=library)
    assert re.fullmatch(SCRIPTS[example], output)


@pytest.mark.parametrize("package, library", [("current", "current"), BOTH_RELEASED])
def test_todays_worker_attaches_what_another_published(daemon, released, run, tmp_path, package,
                                                       library):
    if (python := environment.python()) == Path(sys.executable):
        pytest.skip(f"PyTorch {environment.MISSING}")
    command = python, released / "examples" / WORKER, tmp_path / "model.safetensors"
    first = run(daemon, *command, package=package, library=library)
    command[-1].unlink()  # So the second can have the same weights only from the name.
    second = run(daemon, *command)
    assert re.fullmatch(MODEL, first) and first.splitlines()[1] == second.splitlines()[1]


@pytest.mark.parametrize("headers", ["released", "current"])
def test_the_direct_example_builds_and_reports_a_refusal(daemon, build, run, headers):
    assert "denied" in run(daemon, build(DIRECT, headers), status=1)


@pytest.mark.guest
@pytest.mark.slow  # The guest compiles it.
def test_the_direct_example_moves_its_bytes(start_daemon, build, run):
    daemon = start_daemon(config="[defaults]\ndirect = true")
    assert (run(daemon, build(DIRECT, "released"))
            == "the daemon's region now holds: written from the heap\n")
