import pytest

from tests.frameworks.helpers import Loop
from tests.names.conftest import start_daemon  # noqa: F401


@pytest.fixture
def loop(client):
    return Loop(client)
