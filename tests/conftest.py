"""Fixtures for every end-to-end test, and the choice of the machine that each runs on."""

import contextlib
import gc
import os
import signal
import subprocess
import sys

import pytest

from tests.support import MACHINE, OUT, ROOT, Daemon, Peer, Process

sys.path.insert(0, str(OUT / "python"))
# A shell starts background jobs with SIGINT ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

MACHINES = {
    "host": "pytest on the host",
    "guest": "./dev vm",
    "stock": "./dev vm --stock",
    "systemd": "./dev vm --systemd",
}


def machines_of(item):
    marked = [name for name in MACHINES if item.get_closest_marker(name)]
    return marked or ["guest" if ROOT / "tests/guest" in item.path.parents else "host"]


def pytest_collection_modifyitems(items):
    for item in items:
        machines = machines_of(item)
        for name in machines:
            item.add_marker(name)  # So that `-m guest` selects by folder too.
        if MACHINE not in machines:
            item.add_marker(pytest.mark.skip(reason=f"runs under {MACHINES[machines[0]]}"))
        if (native := item.get_closest_marker("native")) and "RDMAREG_EMULATED" in os.environ:
            item.add_marker(pytest.mark.skip(reason=f"qemu-user: {native.args[0]}"))
        if item.get_closest_marker("packaged") and OUT != ROOT / "out":
            item.add_marker(pytest.mark.skip(reason="only the plain build is packaged"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    if report.failed:
        item.failed = True


@pytest.fixture
def start_daemon(request):
    """Daemon(...), checked for leaks and a clean exit when the test ends."""
    with contextlib.ExitStack() as stack:
        def finish(daemon):
            print(f"rdmaregd's log:\n{daemon.log()[-20000:]}")  # Shown if the test fails.
            # After a failure the traceback keeps the test's clients alive.
            daemon.finish(check=not hasattr(request.node, "failed"))

        def start(*args, **options):
            daemon = Daemon(*args, **options)
            stack.callback(finish, daemon)
            return daemon

        yield start
        gc.collect()


@pytest.fixture
def daemon(start_daemon):
    """A daemon with no policy file: on soft on the host, on rxe0 in the guest."""
    return start_daemon()


@pytest.fixture
def client(daemon):
    import rdmareg

    with rdmareg.connect(str(daemon.client_dir)) as client:
        yield client


@pytest.fixture
def spawn(start_daemon):
    """spawn(daemon, uid=...) is a Process with RDMAREG_DIR set, killed before daemons stop."""
    with contextlib.ExitStack() as stack:
        def start(daemon=None, env=None, **identity):
            directory = {"RDMAREG_DIR": daemon.client_dir} if daemon else {}
            return stack.enter_context(Process(env={**directory, **(env or {})}, **identity))

        yield start


@pytest.fixture
def peer():
    """A plain libibverbs program on rxe0."""
    with Peer() as peer:
        yield peer


@pytest.fixture
def rxe1():
    """A second NIC in the guest, at the other end of rxe0's cable."""
    subprocess.run("rdma link add rxe1 type rxe netdev rdma1".split(), check=True)
    yield "rxe1"
    subprocess.run("rdma link delete rxe1".split(), check=True)
