"""Staged leases that overlap, as tied weights do, never undo what a peer wrote through another."""

import itertools

import pytest

from tests.client.helpers import refused
from tests.support import pattern
from tests.transfer.support import pair

SIZE = 1 << 16
HALF = SIZE // 2


@pytest.fixture
def write(client):
    """write(lease, data) is a peer's write."""
    near, _far = pair(client)

    def write(lease, data):
        near.write(client.register(data), lease.remote()).wait()

    yield write


def register(client, memory):
    return client.register(memory, "w", allow_staging=True)


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_leases_of_one_batch_agree_in_any_order(client, write, order):
    heap = memoryview(bytearray(pattern(SIZE)))
    views = [heap[:HALF + 100], heap[HALF - 100:], heap[1000:-1000]]
    leases = dict(zip(order, register(client, [views[i] for i in order])))
    write(leases[2], pattern(SIZE - 2000, seed=1))
    for lease in leases.values():
        lease.sync("from_peer")
    assert heap == pattern(SIZE)[:1000] + pattern(SIZE - 2000, seed=1) + pattern(SIZE)[-1000:]


def test_a_later_lease_within_an_earlier_agrees_with_it_and_outlives_it(client, write):
    heap = memoryview(bytearray(pattern(SIZE)))
    whole, half = register(client, heap), register(client, heap[HALF:])
    write(whole, pattern(SIZE, seed=1))
    whole.sync("from_peer")
    whole.release()
    half.sync("from_peer")
    assert heap == pattern(SIZE, seed=1)


def test_a_later_lease_keeps_a_write_that_has_not_been_synced(client, write):
    heap = bytearray(pattern(SIZE))
    first = register(client, heap)
    write(first, pattern(SIZE, seed=1))
    second = register(client, heap)
    first.sync("from_peer")
    with refused("mismatch", "would undo"):
        second.sync("from_peer")
    assert heap == pattern(SIZE, seed=1)


def test_a_later_lease_starts_with_what_the_program_has_written_since(client, write):
    heap = bytearray(pattern(SIZE))
    _first = register(client, heap)  # noqa: F841
    heap[:] = pattern(SIZE, seed=1)
    second = register(client, heap)
    write(second, b"new")
    second.sync("from_peer")
    assert heap == b"new" + pattern(SIZE, seed=1)[3:]


def test_leases_with_separate_copies_can_take_turns(client, write):
    heap = memoryview(bytearray(pattern(SIZE)))
    half, whole = register(client, heap[:HALF]), register(client, heap)
    for seed, lease in enumerate([half, whole, half, whole], 1):
        write(lease, pattern(lease.length, seed))
        lease.sync("from_peer")
        assert heap[:lease.length] == pattern(lease.length, seed)
    with refused("mismatch", "would undo"):
        half.sync("from_peer")
    half.sync("to_peer")
    half.sync("from_peer")
    assert heap == pattern(SIZE, seed=4)
