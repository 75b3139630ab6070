"""A GPU runtime cannot be unloaded, so each test that uses one runs in a child process."""

import gc
import os
import signal
import sys
import traceback

import pytest

from tests.gpu.standin.control import StandIn
from tests.support import DEADLINE, Daemon


@pytest.fixture(scope="module")
def daemon():
    """One for each file, since starting it is most of a test's time in the guest."""
    with Daemon() as daemon:
        yield daemon
        gc.collect()  # A closed client has its socket until it is collected.


@pytest.fixture(params=["cuda", "hip"])
def gpu(request):
    """A stand-in GPU library of each vendor, not yet loaded: see StandIn.start."""
    if os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd"):
        pytest.skip("this host has a real GPU, whose driver would compete with the stand-in")
    return StandIn(request.param)


@pytest.fixture
def isolated():
    """Runs the test in a child process, as `gpu` does."""


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not {"gpu", "isolated"} & set(pyfuncitem.fixturenames):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(int(10 * DEADLINE))
            pyfuncitem.obj(**arguments)
        except BaseException:
            os.write(writer, traceback.format_exc().encode()[-30000:])
        finally:
            sys.stdout.flush()
            os._exit(0)
    os.close(writer)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.set_blocking(reader, False)
    with open(reader, "rb") as report:
        failure = (report.read() or b"").decode(errors="replace")
    if failure or status:
        pytest.fail(failure or f"the test's process ended with {status}", pytrace=False)
    return True
