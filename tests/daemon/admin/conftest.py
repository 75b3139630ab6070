import contextlib
import os

import pytest

from tests.support import PAGE, memfd


@pytest.fixture
def connect(start_daemon):
    """connect(daemon) is a client in this process; with `tenant`, through that one's directory."""
    import rdmareg

    with contextlib.ExitStack() as stack:
        def make(daemon, tenant=None):
            directory = daemon.runtime_dir / "tenants" / tenant if tenant else daemon.client_dir
            return stack.enter_context(rdmareg.connect(directory, timeout=120))

        yield make


@pytest.fixture
def buffer():
    """A memfd of 64 pages."""
    fd = memfd(64 * PAGE)
    yield fd
    os.close(fd)
