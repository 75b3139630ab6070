import pytest

from tests.frameworks.environment import MISSING
from tests.names.helpers import link


def need(module):
    return pytest.importorskip(module, reason=f"{module} {MISSING}")


class Loop:
    """Moves bytes between a lease and the test, over two endpoints of one client."""

    def __init__(self, client):
        self.client = client
        self.near, self.far = link(client, client)

    def holding(self, data):
        lease = self.client.allocate(len(data), "r")
        lease.memory[:] = data
        return lease

    def sent_by(self, lease):
        landing = self.client.allocate(lease.length, "w")
        self.near.write(lease, landing.remote()).wait()
        return bytes(landing.memory)

    def read_into(self, lease, data):
        source = self.holding(data)
        self.near.read(lease, source.remote()).wait()
