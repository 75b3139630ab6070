import os

import pytest

from tests.frameworks.helpers import Loop
from tests.names.conftest import start_daemon  # noqa: F401

# Otherwise JAX takes most of a GPU, which the other frameworks share with it.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture
def loop(client):
    return Loop(client)
