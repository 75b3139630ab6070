import gc

import pytest

from tests.peers.support import Faults, joined
from tests.support import Daemon


@pytest.fixture(scope="module")
def daemons():
    """Two for a whole file, with two NICs each. Soft NICs reach only those of their own daemon."""
    with Daemon(devices=["soft", "soft"]) as one, Daemon(devices=["soft", "soft"]) as other:
        yield one, other
        gc.collect()


@pytest.fixture(params=["rdma", "tcp"])
def kind(request):
    return request.param


@pytest.fixture
def pair(daemons, kind):
    with joined(daemons[0], daemons[kind == "tcp"]) as pair:
        yield pair
        assert pair.moved("tcp" if kind == "rdma" else "rdma") == 0


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path, 2)
