"""Bytes that have reached a staging copy are not lost before their completion is taken."""

import pytest

from tests.support import pattern, wait_until
from tests.transfer.support import fails, filled, pair, stalled_pair

OLD, NEW = pattern(64), pattern(64, seed=1)


def arrive(client, lease, how):
    """Returns an operation that has brought NEW into `lease`, and whose completion is untaken."""
    near, far = pair(client)
    source, flag = filled(client, 64, seed=1, access="r"), client.allocate(8, "w")
    if how == "receive":
        operation = near.receive(lease)
        far.send(source).wait()
    else:
        operation = near.read(lease, source.remote())
    # The daemon reports the first operation before it starts this one.
    near.write((source, 0, 8), flag.remote(), fence=True, signalled=False)
    wait_until(lambda: flag.memory == NEW[:8], "the bytes to arrive")
    return operation, (near, far, source, flag)


@pytest.mark.parametrize("how", ["receive", "read"])
def test_a_sync_leaves_them_alone_and_copies_the_rest(client, how):
    lease = client.register(heap := bytearray(OLD * 2), "r", allow_staging=True)
    operation, _kept = arrive(client, (lease, 0, 64), how)
    heap[64:] = NEW
    lease.sync()
    near, _far = pair(client)
    near.read(seen := client.allocate(128), lease.remote()).wait()
    operation.wait()
    assert heap == seen.memory == NEW * 2


@pytest.mark.parametrize("how", ["receive", "read"])
def test_another_endpoint_forwards_them(client, how):
    lease = client.register(heap := bytearray(OLD))
    near, _far = pair(client)
    operation, _kept = arrive(client, lease, how)
    sink = client.allocate(64, "w")
    near.write(lease, sink.remote()).wait()
    operation.wait()
    assert heap == sink.memory == NEW


def test_bytes_can_be_sent_from_where_the_reply_is_awaited(client):
    near, far = pair(client)
    lease, echo = client.register(heap := bytearray(64)), client.allocate(64)
    reply, question = near.receive(lease), far.receive(echo)
    heap[:] = OLD
    near.send(lease).wait()
    question.wait()
    assert echo.memory == OLD
    far.send(filled(client, 64, seed=1)).wait()
    reply.wait()
    assert heap == NEW


def test_bytes_that_a_read_is_still_filling_cannot_be_sent(client):
    stalled, far = stalled_pair(client)
    near, _far = pair(client)
    source, sink = filled(client, 64, seed=1, access="r"), client.allocate(64, "w")
    lease = client.register(heap := bytearray(OLD))
    read = stalled.read(lease, source.remote())
    with fails("invalid", "still filling"):
        near.write(lease, sink.remote())
    far.receive(None)
    read.wait()
    assert heap == NEW


def test_a_staged_write_tells_its_whole_length_with_its_immediate(client):
    near, far = pair(client)
    data, sink = pattern(9 << 20), client.allocate(9 << 20, "w")
    arrival = far.receive(None)
    near.write(client.register(data), sink.remote(), immediate=7).wait()
    assert arrival.wait().length == len(data) and sink.memory == data
