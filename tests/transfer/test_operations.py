"""Every operation, with the bytes compared and canaries around them: on soft, and on rxe."""

import random
import struct
import sys

import numpy
import pytest

from rdmareg import Pages
from tests.support import pattern
from tests.transfer.support import canaries, fails, filled, only, pair, take

pytestmark = [pytest.mark.host, pytest.mark.guest]

SIZE = 20_000


@pytest.mark.parametrize("transport", ["rc", "uc"])
def test_writes_and_sends_gather_and_scatter(client, transport):
    a, b = pair(client, transport=transport)
    source, other, data = filled(client, SIZE), filled(client, SIZE, 1), pattern(SIZE)
    slices = [(source, 5, 9000), (other, 0, 0), (other, 70, 1), (source, 3, 2)]
    gathered = data[5:9005] + pattern(SIZE, 1)[70:71] + data[3:5]

    target, inbox = canaries(client, SIZE, "w"), canaries(client, SIZE)
    b.receive((inbox, 0, 64), tag=1)
    b.receive([(inbox, 101, 4), (inbox, 200, 10_000)], tag=2)
    b.receive((inbox, 15_001, 100), tag=3)

    assert a.write(slices, target.remote(), 11).wait().length == len(gathered)
    a.write((source, 1, 50), target.remote(), SIZE - 50, immediate=0xDEADBEEF).wait()
    a.send(slices, solicited=True).wait()
    a.send((source, 0, 7), immediate=0).wait()

    received = [(c.tag, c.length, c.immediate, c.by_write, c.ok) for c in take(b.queue, 3)]
    assert received == [
        (1, 50, 0xDEADBEEF, True, True), (2, 9003, None, False, True), (3, 7, 0, False, True)]
    assert target.memory == only(SIZE, (11, gathered), (SIZE - 50, data[1:51]))
    assert inbox.memory == only(SIZE, (101, gathered[:4]), (200, gathered[4:]), (15_001, data[:7]))


def test_a_read_scatters_and_a_fence_holds_a_write_behind_it(client):
    a, _b = pair(client)
    source, data = filled(client, SIZE, access="r"), pattern(SIZE)
    middle, target = canaries(client, SIZE), canaries(client, SIZE, "w")
    a.read([(middle, 9000, 3), (middle, 1, 8000)], source.remote(), 77, signalled=False)
    a.write((middle, 1, 8000), target.remote(), 2, fence=True).wait()
    assert middle.memory == only(SIZE, (9000, data[77:80]), (1, data[80:8080]))
    assert target.memory == only(SIZE, (2, data[80:8080]))


def test_atomics_return_the_old_value(client):
    a, _b = pair(client)
    counter, old = canaries(client, 24, "a"), canaries(client, 48)
    counter.memory[8:16] = struct.pack("=Q", 40)
    remote = counter.remote()
    a.fetch_add((old, 8, 8), remote, 8, 2).wait()
    a.compare_swap((old, 16, 8), remote, 8, 41, 7).wait()
    a.compare_swap((old, 24, 8), remote, 8, 42, 2**63).wait()
    assert a.fetch_add((old, 32, 8), remote, 8, -1).wait().operation == "fetch_add"
    assert old.memory == only(48, (8, struct.pack("=4Q", 40, 42, 42, 2**63)))
    assert counter.memory == only(24, (8, (2**63 - 1).to_bytes(8, sys.byteorder)))

    for local, offset in [((old, 0, 4), 8), ((old, 0, 8), 4), (None, 8)]:
        with fails("invalid", "8 local bytes"):
            a.fetch_add(local, remote, offset, 1)


def test_operations_of_no_bytes(client):
    a, b = pair(client)
    for tag in (1, 2):
        b.receive(None, tag=tag)
    for operation in (a.write(None, None), a.read(None, None), a.send(None),
                      a.write(None, None, immediate=9)):
        assert operation.wait().length == 0
    assert [(c.tag, c.length, c.immediate) for c in take(b.queue, 2)] == [(1, 0, None), (2, 0, 9)]


def test_uc_refuses_what_it_lacks_by_name(client):
    a, _b = pair(client, transport="uc")
    lease = filled(client, 8, access="ra")
    with fails("unsupported", "UC has no read"):
        a.read(lease, lease.remote())
    with fails("unsupported", "UC has no fetch-and-add"):
        a.fetch_add(lease, lease.remote(), 0, 1)
    with fails("unsupported", "UC has no compare-and-swap"):
        a.compare_swap(lease, lease.remote(), 0, 1, 2)


def test_unsignalled_operations_give_no_completion_and_free_their_room(client):
    a, _b = pair(client, send_entries=4)
    source, target = filled(client, 100), canaries(client, 100, "w")
    for i in range(99):
        a.write((source, i, 1), target.remote(), i, signalled=False)
    a.write((source, 99, 1), target.remote(), 99, tag=2**64 - 1)
    assert [c.tag for c in a.queue.wait()] == [2**64 - 1]
    assert target.memory == pattern(100)


@pytest.mark.parametrize("verb", ["write", "read"])
def test_pages_of_many_leases_go_through_a_small_queue_and_complete_once(client, verb):
    layers, pages, page = 3, 200, 300
    size = 2 * pages * page
    a, b = pair(client, send_entries=16)
    sources = [filled(client, size, layer, "r") for layer in range(layers)]
    targets = [canaries(client, size, "w") for _ in range(layers)]
    out, into = (numpy.array(random.Random(seed).sample(range(0, size, page), pages))
                 for seed in (1, 2))
    arrival = b.receive_notice()

    if verb == "write":
        lists = [Pages(s, t.remote(), out, into, page) for s, t in zip(sources, targets)]
        a.write_pages(lists, notice=b"all there", tag=77)
    else:
        lists = [Pages(t, s.remote(), into, out.tolist(), [page] * pages)
                 for s, t in zip(sources, targets)]
        a.read_pages(lists, notice=b"all there", tag=77)

    assert arrival.wait().notice == b"all there"
    for source, target in zip(sources, targets):
        assert target.memory == only(size, *((j, source.memory[i:i + page])
                                             for i, j in zip(out, into)))
    (done,) = a.queue.wait()
    assert (done.tag, done.operation, done.length) == (77, verb, layers * pages * page)
    assert a.queue.poll() == []


def test_notices_keep_their_bytes_and_order(client):
    a, b = pair(client)
    notices = [pattern(size, size) for size in (0, 4096, *range(1, 100))]
    arrivals = [b.receive_notice(lazy=True) for _ in notices[1:]] + [b.receive_notice()]
    for notice in notices:
        a.write_pages([], notice=notice)
    assert [arrival.wait().notice for arrival in arrivals] == notices
    with fails("range", "at most 4096"):
        a.write_pages([], notice=bytes(4097))


def test_neighbours_are_merged(client):
    a, _b = pair(client, send_entries=2)
    source, target = filled(client, 1000), canaries(client, 1000, "w")
    adjacent = [(source, i, 1) for i in range(1000)]
    with fails("range", "needs 1000 entries"):
        a.write(adjacent[::-1], target.remote(), wait=False)
    a.write(adjacent, target.remote(), wait=False).wait()
    assert target.memory == pattern(1000)
