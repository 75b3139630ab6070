import contextlib
import os

import pytest

from tests.daemon.service.wire import WireClient
from tests.support import PAGE, memfd


@pytest.fixture
def cleanup(start_daemon):
    """Runs before the daemons are checked for leaks."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(cleanup):
    def make(daemon, tenant=None, features=0):
        directory = daemon.runtime_dir / "tenants" / tenant if tenant else daemon.client_dir
        return cleanup.enter_context(contextlib.closing(WireClient(directory, features)))

    return make


@pytest.fixture
def wire(daemon, connect):
    return connect(daemon)


@pytest.fixture
def own(cleanup):
    """own(fd) closes the descriptor when the test ends."""
    def keep(fd):
        cleanup.callback(os.close, fd)
        return fd

    return keep


@pytest.fixture
def buffer(own):
    return own(memfd(4 * PAGE))
