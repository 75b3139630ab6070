"""However an operation ends, its waiters wake, and the NIC lets go of its memory."""

import contextlib
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rdmareg
from rdmareg import Pages
from tests.client.helpers import stopped
from tests.support import DEADLINE, pattern, wait_until
from tests.transfer.support import canaries, connect, fails, filled, only, pair, stalled_pair

pytestmark = [pytest.mark.host, pytest.mark.guest]


def asleep_in(threads, call, *arguments, **options):
    """Starts the call, and returns its future once its thread has gone to sleep."""
    ids = []

    def run():
        ids.append(threading.get_native_id())
        return call(*arguments, **options)

    def asleep():
        assert not future.done(), future.result()
        time.sleep(0.01)  # Or it might be waiting for nothing but the GIL.
        return ids and ") S " in Path(f"/proc/self/task/{ids[0]}/stat").read_text()

    future = threads.submit(run)
    wait_until(asleep)
    return future


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def test_a_receive_that_the_nic_did_not_get_in_time_fails_and_takes_no_message(daemon, client):
    a, b = pair(client)
    first, second = canaries(client, 8), canaries(client, 8)
    with stopped(daemon), fails("timeout", "did not give the receive to the NIC"):
        b.receive(first, timeout=0.05)
    receive = b.receive(second)
    a.send(filled(client, 8)).wait()
    assert receive.wait().length == 8 and b.queue.poll() == []
    assert (first.memory, second.memory) == (only(8), pattern(8))
    first.release()


@pytest.mark.parametrize("closing", ["client", "endpoint"])
def test_no_write_lands_after_a_close_with_operations_in_flight(daemon, client, closing):
    source = filled(client, 8)
    for _ in range(20):
        with connect(daemon) as victim:
            lease = canaries(victim, 4096, "w")
            memory, remote = lease.memory, lease.remote()
            near, far = pair(client, victim, rnr_retries=7)
            posted = [far.receive((lease, 2048, 64)), far.send((lease, 1024, 8))]
            (victim if closing == "client" else far).close()
            late = [near.write(source, remote), near.send(source)]
            with pytest.raises(rdmareg.Error):
                late[0].wait(0.02)
            near.close()
            assert memory == only(4096)
            for operation in posted:
                with fails("unavailable" if closing == "client" else "flushed"):
                    operation.wait()


@pytest.mark.parametrize("ending", ["reset", "close", "close the client", "close unanswered"])
def test_every_kind_of_waiter_wakes(daemon, threads, ending):
    with rdmareg.connect(daemon.client_dir, timeout=3 if "unanswered" in ending else DEADLINE) as c:
        a, _b = stalled_pair(c, send_entries=2, receive_entries=2)
        a.send(None)
        receive = a.receive(None)
        long = 10 * DEADLINE
        waiters = [asleep_in(threads, receive.wait, long), asleep_in(threads, a.queue.wait, long),
                   asleep_in(threads, a.send, None, timeout=long)]
        with stopped(daemon) if "unanswered" in ending else contextlib.nullcontext():
            with fails("timeout") if "unanswered" in ending else contextlib.nullcontext():
                {"reset": a.reset, "close": a.close}.get(ending, c.close)()
            for waiter in waiters:
                error = waiter.exception(DEADLINE)
                assert error is None or isinstance(error, rdmareg.Error)
            assert waiters[0].exception() is not None


def test_closing_the_client_wakes_those_who_wait_on_an_idle_queue(daemon, threads):
    client = connect(daemon)
    queue = client.queue()
    fd = queue.fileno()
    assert queue.poll() == [] and not select.select([fd], [], [], 0)[0]
    waiter = asleep_in(threads, queue.wait, 10 * DEADLINE)
    with stopped(daemon):
        client.close()
        assert waiter.exception(DEADLINE).reason == "unavailable"
        assert select.select([fd], [], [], 0)[0]


def test_a_waiter_wakes_though_other_threads_take_or_collect_its_completion(client, threads):
    a, b = pair(client)
    for _ in range(10):
        lease = canaries(client, 8)
        receive = b.receive(lease)
        waiter = asleep_in(threads, receive.wait, 10 * DEADLINE)
        a.send(None, immediate=7)
        while not waiter.done():
            b.queue.poll()
            with contextlib.suppress(rdmareg.Error):
                lease.release()
        assert waiter.result().immediate == 7


def test_a_lease_is_busy_while_its_post_waits_for_room_and_a_cancel_wakes_that(client, threads):
    a, _b = stalled_pair(client, send_entries=2)
    a.send(None)
    waiter = asleep_in(threads, a.send, lease := filled(client, 8), tag=4, timeout=10 * DEADLINE)
    with fails("busy"):
        lease.release()
    a.cancel(4)
    assert waiter.exception(DEADLINE).reason == "cancelled"
    lease.release()


def test_a_completion_shows_that_earlier_staged_bytes_have_arrived(client):
    a, _b = pair(client)
    far, heap = filled(client, 30, access="r"), bytearray(30)
    lease = client.register(heap)
    reads = [a.read((lease, at, 10), far.remote(), at) for at in (0, 10, 20)]
    a.read(None, None).wait()
    assert heap == pattern(30)
    heap[:] = bytes(30)
    assert [read.wait().length for read in reads] == [10] * 3 and heap == bytes(30)


@pytest.mark.parametrize("page, count", [(1, 1000), (1 << 14, 300)], ids=["short", "in parts"])
def test_a_cancelled_staged_read_changes_just_the_bytes_that_it_reports(client, page, count):
    a, b = stalled_pair(client)
    size = page * count
    far, heap = filled(client, 2 * size, access="r"), bytearray(only(size))
    places = range(0, 2 * size, 2 * page)
    lease = client.register(heap)
    read = a.read_pages(Pages(lease, far.remote(), range(0, size, page), places, page))
    a.receive(None)  # Returns once the daemon has had a turn at the read too.
    read.cancel()
    b.receive(None)
    (done,) = a.queue.wait()
    assert done.error.reason == "cancelled" and 0 < done.length < size
    wanted = b"".join(far.memory[at:at + page] for at in places)
    assert heap == only(size, (0, wanted[:done.length]))


def test_overlapping_staged_slices_are_filled_in_order_and_no_further(client):
    a, b = pair(client)
    heap = bytearray(b"." * 12)
    whole, part = client.register(heap), client.register(memoryview(heap)[4:])
    receive = b.receive([(whole, 1, 5), (part, 0, 3), (whole, 0, 2), (whole, 8, 4)])
    a.send(client.register(b"abcdeFGHi")).wait()
    assert receive.wait().length == 9 and heap == b"iabcFGH....."
