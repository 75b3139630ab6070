import pytest

from tests.support import Daemon
from tests.transfer.support import connect


@pytest.fixture(scope="module")
def daemon():
    """One for a whole file, since a start takes seconds in the guest. Leaks show at its end."""
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    """The usual one, with a deadline for slow machines."""
    with connect(daemon) as client:
        yield client
