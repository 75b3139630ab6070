"""Bytes and notices between peers. Each test runs over RDMA and over TCP."""

import asyncio
import concurrent.futures
import random
import select
import threading

import pytest
import rdmareg

from tests.peers.support import KIB, MIB, SECRET, refused
from tests.support import DEADLINE, memfd, pattern, wait_until


def memory_of(client, where, data):
    """A lease that holds `data`, and a view of its bytes."""
    if where == "heap":
        view = bytearray(data)
        return client.register(view), view
    lease = client.allocate(len(data))
    lease.memory[:] = data
    return lease, lease.memory


@pytest.mark.parametrize("there", ["memfd", "heap"])
@pytest.mark.parametrize("here", ["memfd", "heap"])
def test_a_range_moves_and_its_neighbours_stay(pair, here, there):
    size = 5 * MIB + 123
    near, ours = memory_of(pair.here, here, pattern(size + 2))
    far, theirs = memory_of(pair.there, there, bytes(size + 20))
    pair.server.offer("pool", far, "rw")
    remote = pair.peer.lookup("pool")
    assert (remote.length, remote.access) == (size + 20, "rw")

    theirs[:10] = theirs[-10:] = b"neighbours"  # After the offer, so no staging copy has them.
    assert pair.peer.write((near, 1, size), remote, 10).wait().length == size
    assert theirs == b"neighbours" + ours[1:-1] + b"neighbours"

    theirs[10:-10] = pattern(size, 2)
    ours[0] = ours[-1] = 0xCC
    pair.peer.read((near, 1, size), remote, 10).wait()
    assert ours == b"\xcc" + pattern(size, 2) + b"\xcc"


@pytest.mark.parametrize("where", ["memfd", "heap"])
def test_scattered_pages_of_several_layers_move_as_one_transfer(pair, where):
    page, count, rng = 4 * KIB, 600, random.Random(1)
    sources = [memory_of(pair.here, where, pattern(page * count, seed)) for seed in (1, 2)]
    pools = {key: memory_of(pair.there, where, b"." * (2 * page * count)) for key in "kv"}
    pair.server.offer("cache", {key: lease for key, (lease, _) in pools.items()}, "rw")
    remotes = pair.peer.lookup("cache")
    here = [page * index for index in rng.sample(range(count), count)]
    there = [page * index for index in rng.sample(range(2 * count), count)]
    lists = [rdmareg.Pages(lease, remotes[key], here, there, page)
             for (lease, _), key in zip(sources, "kv")]

    pair.peer.write_pages(lists, notice=b"request 7")
    assert pair.server.next_notice().data == b"request 7"
    for (_, source), (_, pool) in zip(sources, pools.values()):
        expected = bytearray(b"." * (2 * page * count))
        for start, place in zip(here, there):
            expected[place:place + page] = source[start:start + page]
        assert pool == expected
        source[:] = bytes(page * count)

    pair.peer.read_pages(lists).wait()
    assert [view for _, view in sources] == [pattern(page * count, seed) for seed in (1, 2)]


def test_leases_on_descriptors_and_on_parts_of_allocations(pair):
    size = MIB
    whole = pair.source(pattern(3 * size))
    middle = pair.here.register(whole.memory[size:2 * size])
    with open(memfd(2 * size), "r+b") as file:
        pair.server.offer("file", [pair.there.register_fd(file, size, size, "rw")])
        (remote,) = pair.peer.lookup("file")
        before = file.read(size)
        pair.peer.write(middle, remote).wait()
        file.seek(0)
        assert file.read() == before + pattern(3 * size)[size:2 * size]


def test_a_mistake_fails_that_operation_alone(pair):
    pool, remote = pair.offer(100, "w")
    source = pair.source(pattern(100))
    with refused("range", "leave the offer"):
        pair.peer.write(source, remote, 1)
    with refused("range", "leave the offer"):
        pair.peer.write((source, 0, 2), remote, 2**64 - 1)
    with refused("denied", "does not allow a read"):
        pair.peer.read(source, remote)
    with refused("range", "4096"):
        pair.peer.write(source, remote, notice=bytes(4097))
    with refused("not_found", "offers no"):
        pair.peer.lookup("other")
    with refused("mismatch", "another client"):
        pair.peer.write(pool, remote)
    with refused("mismatch", "use one from a lookup"):
        pair.peer.write(source, pair.there.allocate(100, "w").remote())
    with refused("mismatch", "only with the peer"):
        bytes(remote)
    with refused("mismatch", "another peer"):
        pair.here.dial(pair.server.address, secret=SECRET).write(source, remote)
    assert pool.memory == bytes(100)
    pair.peer.write(source, remote).wait()
    assert pool.memory == pattern(100)


def test_what_cannot_be_offered(pair):
    lease = pair.there.allocate(10)
    with refused("invalid", "no remote access"):
        pair.server.offer("pool", lease)
    with refused("denied", "read-only"):
        pair.server.offer("pool", pair.there.register(b"constant"), "w")
    with refused("invalid", "at least one"):
        pair.server.offer("pool", [])
    pair.server.offer("pool", lease, "r")
    with refused("exists"):
        pair.server.offer("pool", lease, "r")
    assert pair.peer.offers() == ["pool"]
    with refused("busy", "offered"):
        lease.release()
    pair.server.withdraw("pool")
    lease.release()


def test_nothing_lands_once_an_offer_is_withdrawn(pair, daemons, kind):
    size = 8 * MIB
    other, other_remote = pair.offer(size, name="other")
    source = pair.source(b"x" * size)
    regions = daemons[kind == "tcp"].status()["regions"]
    pool, remote = pair.offer(size)
    writes = [pair.peer.write(source, each) for _ in range(8) for each in (remote, other_remote)]
    pair.server.withdraw("pool")
    pool.memory[:] = bytes(size)

    for write in writes[1::2]:
        write.wait()
    for write in writes[::2]:
        try:
            write.wait()
        except rdmareg.Error as error:
            assert error.reason == "stale", error
    assert pool.memory == bytes(size) and other.memory == source.memory
    pair.server.offer("pool", pool, "w")
    with refused("stale", "withdrawn"):
        pair.peer.write(source, remote).wait()
    pair.server.withdraw("pool")
    pool.release()
    # The source may have been registered on its second NIC since.
    assert daemons[kind == "tcp"].status()["regions"] - regions in (0, 1)


def test_a_read_of_the_same_staged_bytes_does_not_undo_a_write(pair):
    size = 2 * MIB
    pool, view = memory_of(pair.there, "heap", bytes(size))
    pair.server.offer("pool", pool, "rw")
    remote, copy = pair.peer.lookup("pool"), pair.here.allocate(size)
    for seed in range(10):
        source = pair.source(pattern(size, seed))
        for transfer in [pair.peer.write(source, remote), pair.peer.read(copy, remote)]:
            transfer.wait()
        assert view == source.memory


def test_a_transfer_outlives_its_handle_and_its_lease(pair):
    pool, remote = pair.offer(4 * MIB)
    pair.peer.write(pair.here.register(bytearray(pattern(4 * MIB))), remote, notice=b"")
    assert pair.server.next_notice().data == b""
    assert pool.memory == pattern(4 * MIB)


def test_a_transfer_outlives_its_peer_object(pair):
    pool, _ = pair.offer(16 * MIB)
    peer = pair.here.dial(pair.server.address, secret=SECRET)
    peer.write(pair.source(pattern(16 * MIB)), peer.lookup("pool"), notice=b"")
    del peer
    assert pair.server.next_notice().data == b""
    assert pool.memory == pattern(16 * MIB)


def test_nothing_lands_after_a_close_has_cut_a_transfer_short(pair):
    pool, _ = pair.offer(8 * MIB)
    source = pair.source(b"x" * (8 * MIB))
    for _ in range(10):
        with pair.here.dial(pair.server.address, secret=SECRET) as peer:
            peer.write(source, peer.lookup("pool"))
        at_the_close = bytes(pool.memory[::KIB])
        pair.peer.notify(b"the server has had its turn")
        assert pool.memory[::KIB] == at_the_close
        pool.memory[:] = bytes(8 * MIB)


def test_an_offered_lease_is_not_synced_by_hand(pair):
    leases = pair.there.register([bytearray(10), bytearray()], "w", allow_staging=True)
    pair.server.offer("pool", leases)
    with refused("invalid", "do not sync"):
        leases[0].sync("from_peer")
    pair.server.withdraw("pool")
    leases[0].sync("from_peer")


def test_a_release_ends_the_regions_on_further_nics(pair, daemons):
    _, remote = pair.offer(4 * MIB)
    before = daemons[0].status()["leases"]
    with pair.source(pattern(4 * MIB)) as source:
        pair.peer.write(source, remote).wait()
    daemons[0].wait_for(leases=before)


def test_notices_keep_their_order_and_follow_their_bytes(pair):
    pool, remote = pair.offer(4 * MIB)
    source = pair.source(pattern(4 * MIB))
    pair.peer.write(source, remote, notice=b"long")
    pair.peer.read((source, 0, 0), remote, notice=b"short")
    pair.peer.notify(b"bare")
    assert pool.memory == source.memory
    assert pair.notices() == [b"long", b"short", b"bare"]


def test_a_slow_reader_holds_the_sender_up(pair):
    sent = [pair.peer.write(None, None, notice=b"%d" % number) for number in range(1500)]
    sent[1023].wait()
    with refused("timeout", "not delivered"):
        pair.peer.notify(b"too late", timeout=0.05)
    assert not sent[1024].done
    sent[1030].cancel()
    with refused("cancelled"):
        sent[1030].wait()

    expected = [b"%d" % number for number in range(1500) if number != 1030]
    assert [pair.server.next_notice().data for _ in expected] == expected
    sent[-1].wait()
    assert pair.notices() == []


def test_a_cancelled_transfer_sends_no_notice(pair):
    _, remote = pair.offer(4 * MIB)
    source = pair.source(pattern(4 * MIB))
    write = pair.peer.write_pages([rdmareg.Pages(source, remote, [0], [0], 4 * MIB)] * 10_000, b"x")
    write.cancel()
    with refused("cancelled"):
        write.wait()
    source.release()
    pair.peer.notify(b"next")
    assert pair.notices() == [b"next"]


def test_waiting_with_poll_and_asyncio(pair):
    pool, remote = pair.offer(50 * KIB)
    source = pair.source(pattern(50 * KIB))
    assert select.select([pair.server], [], [], 0)[0] == []
    pair.peer.notify(b"first")
    assert select.select([pair.server], [], [], 0)[0] == [pair.server]
    assert pair.server.next_notice().peer.startswith("127.0.0.1:")
    assert select.select([pair.server], [], [], 0)[0] == []

    async def write(index):
        await pair.peer.write((source, index * KIB, KIB), remote, index * KIB, b"%d" % index)

    async def both():
        readers = [pair.server.next_notice_async() for _ in range(50)]
        return await asyncio.wait_for(asyncio.gather(*readers, *map(write, range(50))), DEADLINE)

    assert sorted(int(notice.data) for notice in asyncio.run(both())[:50]) == list(range(50))
    assert pool.memory == source.memory


def test_many_threads_in_both_directions(pair):
    size, threads = 300 * KIB, 4
    back = pair.here.listen("127.0.0.1:0", secret=SECRET)
    ways = [(pair.here, pair.peer, pair.there, pair.server),
            (pair.there, pair.there.dial(back.address, secret=SECRET), pair.here, back)]

    def work(index):
        here, peer, there, server = ways[index % 2]
        pool, source = there.allocate(size), here.allocate(size)
        server.offer(f"pool {index}", pool, "w")
        remote = peer.lookup(f"pool {index}")
        for seed in range(20):
            source.memory[:] = pattern(size, seed + index)
            peer.write(source, remote, notice=b"").wait()
            assert pool.memory == source.memory

    with concurrent.futures.ThreadPoolExecutor(threads) as executor:
        list(executor.map(work, range(threads)))
    assert len(pair.notices()) == 20 * threads // 2


def test_closing_wakes_waiters_and_keeps_queued_notices(pair):
    pool, remote = pair.offer(4 * MIB)
    source = pair.source(pattern(4 * MIB))
    pair.peer.notify(b"kept")
    write = pair.peer.write_pages([rdmareg.Pages(source, remote, [0], [0], 4 * MIB)] * 10_000)
    pair.peer.close()
    with refused("flushed"):
        write.wait()
    source.release()

    outcomes = []

    def take_all():
        with refused("stale", "closed"):
            while True:
                outcomes.append(pair.server.next_notice().data)
        outcomes.append("closed")

    threading.Thread(target=take_all, daemon=True).start()
    pair.server.close()
    wait_until(lambda: outcomes == [b"kept", "closed"], lambda: f"the reader, with {outcomes}")
    pool.release()
