"""What goes wrong on the data path: each with a clear error, on soft and on rxe."""

import signal
import threading

import pytest

import rdmareg
from rdmareg import Pages, Remote
from tests.support import pattern, wait_until
from tests.transfer.support import (
    canaries, connect, fails, filled, only, pair, rejoin, stalled_pair, take)

pytestmark = [pytest.mark.host, pytest.mark.guest]


def scattered(source, target, count):
    """One message for each of `count` bytes, to every other place."""
    return Pages(source, target.remote(), range(count), range(0, 2 * count, 2), 1)


def failure_event(client, endpoint):
    return wait_until(lambda: [event for event in client.process_events()
                               if (event.kind, event.id) == ("endpoint_failed", endpoint.id)])[0]


def test_mistakes_are_refused_before_they_cost_the_connection(daemon, client):
    a, _b = pair(client)
    source, target = filled(client, 100), canaries(client, 100, "w")
    remote = target.remote()
    with fails("range", "leave the lease"):
        a.write((source, 99, 2), remote)
    with fails("range", "leave the lease"):
        a.write((source, 2**64 - 1, 2), remote)
    with fails("range", "leave the remote memory"):
        a.write(source, remote, 1)
    with fails("range", "list 0: page 1: .* remote memory"):
        a.write_pages(Pages(source, remote, [0, 10], [0, 91], 10))
    with fails("invalid", "2 local_offsets came with 1 remote_offsets"):
        a.write_pages(Pages(source, remote, [0, 10], [0], 10))
    with fails("denied", "does not allow a read"):
        a.read(source, remote)
    with fails("denied", "no local write"):
        a.receive(client.allocate(8, local_write=False))
    with fails("range", "at most .* slices"):
        a.send([(source, 0, 1)] * 17)
    with fails("invalid", "register it first"):
        a.send(b"bytes")
    with fails("invalid", "not connected"):
        client.endpoint().write(source, remote)
    with connect(daemon) as other, fails("mismatch", "another client"):
        a.write(filled(other, 100), remote)
    with fails("invalid", "QP number"):
        a.connect(rdmareg.Address(a.address.gid, 0))
    assert target.memory == only(100)

    a.write(source, remote).wait()
    assert target.memory == pattern(100)


def test_a_refused_key_fails_the_endpoint_which_says_why_and_connects_again(client):
    a, b = pair(client)
    source, target = filled(client, 100), canaries(client, 100, "w")
    overreach = Remote.from_segments([(target.address + 1, 100, target.rkey)])
    waiting, arrival = a.receive(None), b.receive_notice()

    with fails("remote_access", "refused the key"):
        a.write_pages(Pages(source, overreach, [0], [0], 100), notice=b"never").wait()
    for flushed in (waiting, a.write(source, target.remote(), signalled=False)):
        with fails("flushed", "refused the key"):
            flushed.wait()
    with fails("flushed"):
        arrival.wait()
    assert target.memory == only(100)
    assert (a.query().state, a.query().failure.reason) == ("failed", "remote_access")
    assert "refused the key" in failure_event(client, a).message
    assert b.query().state == "failed"

    rejoin(a, b)
    assert (a.query().state, a.query().failure) == ("connected", None)
    a.write(source, target.remote()).wait()
    assert target.memory == pattern(100)


def test_a_dead_peer_is_given_up(daemon, client, spawn):
    a, source = client.endpoint(ack_timeout_us=200_000, retries=3), filled(client, 8)
    peer = spawn(daemon)
    address, remote = peer.run("""
        client = rdmareg.connect(); lease = client.allocate(8, "w"); endpoint = client.endpoint()
        endpoint.connect(address)
        bytes(endpoint.address), bytes(lease.remote())""", address=bytes(a.address))
    a.connect(address)
    a.write(source, Remote.parse(remote)).wait()
    peer.kill()
    daemon.wait_for(clients=1)
    with fails("peer", "did not answer"):
        a.write(source, Remote.parse(remote)).wait()


def test_a_missing_or_short_receive_is_named(client):
    a, b = pair(client, rnr_delay_us=1000)
    source, inbox = filled(client, 100), canaries(client, 100)
    with fails("peer", "no receive posted"):
        a.send(source).wait()

    rejoin(a, b)
    short = b.receive((inbox, 0, 10))
    with fails("remote_access", "too short"):
        a.send(source).wait()
    with pytest.raises(rdmareg.Error):
        short.wait()
    assert inbox.memory[10:] == only(90)


def test_a_full_queue_says_so_and_holds_up_no_other_endpoint(client):
    queue = client.queue()
    a, b = stalled_pair(client, send_entries=4, receive_entries=2, queue=queue)
    source, target = filled(client, 8), canaries(client, 8, "w")
    posted = [a.write(source, target.remote()) for _ in range(3)]
    with fails("busy", "send queue is full, with 4 of 4"):
        a.write(source, target.remote(), wait=False)
    with fails("timeout", "send queue is full"):
        a.write(source, target.remote(), timeout=0.05)
    a.receive(None), a.receive(None)
    with fails("busy", "receive queue is full"):
        a.receive(None, wait=False)

    c, _d = pair(client, queue=queue)
    c.write((source, 0, 1), target.remote()).wait()
    assert target.memory == only(8, (0, pattern(8)[:1]))
    b.receive(None)
    assert all(operation.wait().ok for operation in posted)


def test_a_lease_in_use_is_busy_and_a_destructor_defers(daemon, client):
    a, b = stalled_pair(client)
    source, target = filled(client, 8), canaries(client, 8, "w")
    write = a.write(source, target.remote())
    with fails("busy"):
        source.release()
    a.write(filled(client, 8, 1), target.remote())
    daemon.wait_for(leases=3)

    b.receive(None)
    write.wait()
    source.release()
    a.queue.wait()
    assert target.memory == pattern(8, 1)
    daemon.wait_for(leases=1)


def test_a_release_notices_an_operation_that_nobody_polled_for(client):
    a, _b = pair(client)
    source, target = filled(client, 8), canaries(client, 8, "w")
    a.write(source, target.remote(), signalled=False)

    def released():
        try:
            source.release()
        except rdmareg.Error as error:
            assert error.reason == "busy"
        return not source.valid

    wait_until(released)
    assert target.memory == pattern(8)


@pytest.mark.parametrize("ending", ["cancel", "cancel while posting", "timeout"])
def test_a_transfer_cut_short_sends_no_notice_and_leaves_the_endpoint_working(client, ending):
    count = 1000
    a, b = stalled_pair(client, send_entries=2048 if ending == "cancel" else 64)
    source, target = filled(client, count), canaries(client, 2 * count, "w")
    pages = scattered(source, target, count)
    if ending == "cancel while posting":
        poster = threading.Thread(target=a.write_pages, args=(pages, b"never"), kwargs={"tag": 5})
        poster.start()

        def posting():
            try:
                a.write(None, None, signalled=False, wait=False)
            except rdmareg.Error:
                return True
            poster.join(0.5)

        wait_until(posting)
        a.cancel(5)
        poster.join()
    elif ending == "cancel":
        a.write_pages(pages, b"never", tag=5).cancel()
    else:
        a.write_pages(pages, b"never", tag=5, timeout=0.2)

    # The NIC still has the send that stalls it.
    assert a.queue.poll() == []
    with fails("busy"):
        source.release()
    b.receive(None)
    (done,) = a.queue.wait()
    assert (done.tag, done.error.reason) == (5, "timeout" if ending == "timeout" else "cancelled")
    assert done.length < count
    moved = pattern(count)[:done.length]
    assert target.memory == only(2 * count, *((2 * i, [byte]) for i, byte in enumerate(moved)))
    source.release()

    arrival = b.receive_notice()
    a.write_pages([], b"next").wait()
    assert arrival.wait().notice == b"next"


def test_a_revocation_ends_the_operations_and_then_the_region(daemon, client):
    a, b = stalled_pair(client)
    idle, idle_peer = pair(client)
    source, target = filled(client, 1000), canaries(client, 2000, "w")
    transfer = a.write_pages(scattered(source, target, 1000))
    a.receive(None)  # Returns once the daemon has had a turn at the transfer too.

    daemon.ctl("revoke", "region", *source.regions.values())
    assert not source.valid and target.valid
    with fails("revoked"):
        transfer.wait()
    assert a.query().failure.reason == "revoked"
    assert target.memory == only(2000)
    with fails("revoked"):
        idle.write(source, target.remote())
    idle.write(filled(client, 8), target.remote()).wait()


def test_a_client_killed_in_mid_transfer_leaves_nothing(daemon, spawn):
    victim = spawn(daemon)
    victim.run("""
        client = rdmareg.connect()
        a, b = client.endpoint(rnr_retries=7), client.endpoint()
        a.connect(b.address), b.connect(a.address)
        lease = client.allocate(4096, "w")
        a.send(lease), a.write(lease, lease.remote()), a.receive(lease)
        None""")
    daemon.wait_for(endpoints=2)
    victim.kill()
    daemon.wait_for(clients=0, regions=0, endpoints=0)


def test_closing_flushes_the_operations_and_frees_their_leases(client):
    queue = client.queue()
    a, _b = stalled_pair(client, queue=queue)
    lease = filled(client, 8, access="w")
    a.write(lease, lease.remote(), tag=1), a.receive(lease, tag=2)
    a.close()
    lease.release()
    assert {(c.tag, c.error.reason) for c in take(queue, 3)} == {
        (0, "flushed"), (1, "flushed"), (2, "flushed")}
    with fails("stale", "closed"):
        a.receive(None)


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM])
def test_the_daemons_death_wakes_a_waiter_and_dates_its_descriptors(start_daemon, death):
    daemon = start_daemon()
    client = connect(daemon)
    lease = filled(client, 8, access="w")
    endpoint, old = client.endpoint(), lease.remote()
    receive = endpoint.receive(lease)
    stopper = threading.Timer(0.1, daemon.stop, [death])
    stopper.start()
    with fails("unavailable"):
        receive.wait()
    stopper.join()
    with fails("unavailable"):
        endpoint.queue.wait()

    daemon.start()
    client.reconnect()
    with fails("unavailable"):
        endpoint.receive(None)
    a, _b = pair(client)
    with fails("stale", "before its restart"):
        a.write(lease, old)
    a.write(lease, lease.remote()).wait()
    client.close()
