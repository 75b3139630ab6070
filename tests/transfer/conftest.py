import pytest

from tests.transfer.support import connect


@pytest.fixture
def client(daemon):
    """The usual one, with a deadline for slow machines."""
    with connect(daemon) as client:
        yield client
