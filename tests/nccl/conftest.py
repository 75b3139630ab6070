import os
import subprocess

import pytest

from tests.nccl.support import load
from tests.support import MACHINE, Daemon


@pytest.fixture
def rank(spawn):
    """rank(daemon) has the plugin in `net`. If we are root, it has no privilege and no NIC."""
    def start(daemon, version=10, init=True, **env):
        identity = {"uid": 1000, "nics": False} if os.geteuid() == 0 else {}
        return load(spawn(daemon, env={"NCCL_SOCKET_IFNAME": "lo", **env}, **identity), version,
                    init)

    return start


@pytest.fixture(scope="module")
def rxe_daemons():
    """One on rxe0 and one on rxe1. A file shares them, since starting them is slow in the guest."""
    subprocess.run("rdma link add rxe1 type rxe netdev rdma1".split(), check=True)
    try:
        with Daemon(devices=["rxe0"]) as first, Daemon(devices=["rxe1"]) as second:
            yield [first, second]
    finally:
        subprocess.run("rdma link delete rxe1".split(), check=True)


@pytest.fixture
def daemons(request, start_daemon):
    """The sender's and the receiver's. On soft they are the same, since it reaches no other."""
    return [start_daemon()] * 2 if MACHINE == "host" else request.getfixturevalue("rxe_daemons")


@pytest.fixture
def ranks(daemons, rank):
    """ranks() is a sender and a receiver that are not connected yet."""
    return lambda version=10, **env: [rank(daemon, version, **env) for daemon in daemons]
