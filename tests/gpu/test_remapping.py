"""A held lease goes stale when VMM memory is unmapped under it, as an engine's sleep mode does."""

import pytest

from tests.gpu.helpers import loopback, only_cuda, refused
from tests.support import pattern


@only_cuda
@pytest.mark.parametrize("staged", [False, True])
def test_a_held_lease_does_not_reach_the_pages_that_were_unmapped(gpu, daemon, staged):
    client = gpu.start(daemon)
    endpoint, _other = loopback(client)
    pool = gpu.reserve(1, mapped=[0])
    lease, far = client.register(pool, "rw", force_staging=staged), client.allocate(100, "rw")
    gpu.unmap(pool, 0)
    for asleep in (True, False):
        assert not lease.valid
        for use in (lambda: endpoint.write((lease, 0, 100), far.remote()),
                    lambda: endpoint.read((lease, 50, 100), far.remote()),
                    lambda: lease.sync("from_peer"), lease.remote):
            with refused("stale", "unmapped"):
                use()
        if asleep:
            gpu.map(pool, 0)

    gpu.write(pool, pattern(100))
    lease.release()
    endpoint.write((client.register(pool), 0, 100), far.remote()).wait()
    assert far.memory == pattern(100)
