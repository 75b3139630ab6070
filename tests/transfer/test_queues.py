"""Ways to wait for completions."""

import asyncio
import os
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import DEADLINE, pattern, wait_until
from tests.transfer.support import canaries, fails, filled, pair, ring_threads, take


def test_a_wait_ends_at_its_deadline_and_loses_nothing(client):
    a, b = pair(client)
    receive = b.receive(None)
    assert b.queue.poll() == []
    with fails("timeout"):
        b.queue.wait(0.01)
    with fails("timeout"):
        receive.wait(0)
    a.send(None, immediate=3)
    assert receive.wait().immediate == 3


def test_endpoints_share_a_queue_that_cannot_overflow(client):
    queue = client.queue(entries=2)
    pairs = [pair(client, queue=queue) for _ in range(3)]
    source, target = filled(client, 60), canaries(client, 60, "w")
    for tag in range(60):
        pairs[tag % 3][0].write((source, tag, 1), target.remote(), tag, tag=tag)
    wait_until(lambda: target.memory == pattern(60))

    completions = take(queue, 60)
    for i, (endpoint, _) in enumerate(pairs):
        assert [c.tag for c in completions if c.endpoint == endpoint.id] == list(range(i, 60, 3))


@pytest.mark.host
@pytest.mark.guest
def test_the_descriptor_is_readable_when_there_is_something_to_poll(client):
    a, b = pair(client)
    with select.epoll() as epoll:
        epoll.register(b.queue, select.EPOLLIN)
        for tag in range(20):
            b.receive(None, tag=tag)
            wait_until(lambda: b.queue.poll() == [] and not epoll.poll(0))
            a.send(None)
            completions = []
            while not completions:
                assert epoll.poll(DEADLINE)
                completions = b.queue.poll()
            assert [c.tag for c in completions] == [tag]

        # A wait for one operation collects the others' completions, and must not hide them.
        b.receive(None, tag=50)
        last = b.receive(None)
        threading.Timer(0.1, lambda: (a.send(None), a.send(None))).start()
        last.wait()
        assert epoll.poll(0)
        assert [c.tag for c in b.queue.poll()] == [50]


def test_asyncio_awaits_operations_and_queues(client):
    a, b = pair(client)

    async def receive():
        return (await b.receive_notice()).notice

    async def main():
        receivers = [asyncio.create_task(receive()) for _ in range(5)]
        await asyncio.sleep(0)
        for i in range(5):
            await a.write_pages([], notice=bytes([i]))
        assert await asyncio.gather(*receivers) == [bytes([i]) for i in range(5)]

        b.receive(None, tag=9)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(b.queue.wait_async(), 0.01)
        asyncio.get_running_loop().call_later(0.01, a.send, None)
        assert [c.tag for c in await b.queue.wait_async()] == [9]

    asyncio.run(asyncio.wait_for(main(), DEADLINE))


def test_threads_wait_on_one_queue_without_the_gil(client):
    a, b = pair(client, send_entries=4)
    counter, old = client.allocate(8, "a"), client.allocate(8 * 800)
    remote = counter.remote()

    def count(first):
        for i in range(first, first + 200):
            a.fetch_add((old, 8 * i, 8), remote, 0, 1).wait()

    with ThreadPoolExecutor() as pool:
        sleeper = pool.submit(a.receive(None).wait)
        list(pool.map(count, range(0, 800, 200)))
        assert not sleeper.done()
        b.send(None)
        assert sleeper.result().ok
    assert sorted(old.memory.cast("Q")) == list(range(800))


@pytest.mark.host
@pytest.mark.guest
def test_the_ring_thread_sleeps_when_idle_and_ends_with_the_endpoints(daemon, client):
    wait_until(lambda: not ring_threads(daemon))
    a, b = pair(client)
    receive = b.receive(None)
    (thread,) = ring_threads(daemon)

    def activity():
        status = (thread / "status").read_text().splitlines()
        return [line for line in status if "ctxt_switches" in line or line.startswith("State")]

    def slept_through_a_wait():
        before = activity()
        with fails("timeout"):
            receive.wait(0.2)
        return "sleeping" in before[0] and activity() == before

    wait_until(slept_through_a_wait)
    a.send(None).wait()
    receive.wait()
    a.close(), b.close()
    wait_until(lambda: not ring_threads(daemon))


@pytest.mark.native("it ignores MADV_DONTFORK")
def test_a_forked_child_can_neither_use_nor_disturb_an_endpoint(client):
    a, b = pair(client)
    receive = b.receive(None)
    if (child := os.fork()) == 0:
        status = 1
        try:
            for attempt in (lambda: a.send(None), b.queue.poll, receive.wait):
                with fails("forked"):
                    attempt()
            a.close()
            status = "rdmareg-ring" in Path("/proc/thread-self/maps").read_text()
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    a.send(None, immediate=1)
    assert receive.wait().immediate == 1
