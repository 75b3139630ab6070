"""Ctrl-C loses nothing, and every waiter wakes, whoever ends an operation or takes its result."""

import asyncio
import contextlib
import gc
import os
import select
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import rdmareg
from tests.client.helpers import stopped
from tests.support import DEADLINE, pattern, wait_until
from tests.transfer.support import canaries, fails, filled, pair, stalled_pair, take


@contextlib.contextmanager
def alarm(handler):
    before = signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def interrupt(call, first=lambda: None):
    """Sends Ctrl-C to a call. The signal's handler runs `first`."""
    def handler():
        first()
        raise KeyboardInterrupt

    deadline = time.monotonic() + DEADLINE
    with contextlib.suppress(KeyboardInterrupt), alarm(handler):
        call()
        signal.pause()
    assert time.monotonic() < deadline, "the call ran to its timeout"


def test_ctrl_c_ends_each_kind_of_wait(daemon):
    with rdmareg.connect(daemon.client_dir, timeout=DEADLINE) as client:
        a, b = stalled_pair(client, send_entries=4)
        lease, target = filled(client, 8), canaries(client, 8, "w")
        writes = [a.write(lease, target.remote(), tag=tag) for tag in range(3)]
        for call in (writes[0].wait, a.queue.wait, lambda: a.send(lease),
                     lambda: client.open("nobody", DEADLINE)):
            interrupt(call)
        with stopped(daemon):
            interrupt(client.devices)
        b.receive(None)
        assert [(done.tag, done.ok) for done in take(a.queue, 3)] == [(i, True) for i in range(3)]
        assert target.memory == pattern(8)
        lease.release()


@pytest.mark.parametrize("way", ["operation", "queue"])
def test_a_completion_that_comes_with_ctrl_c_is_kept(client, way):
    a, b = pair(client)
    receive = b.receive(None, tag=7)
    wait = (receive if way == "operation" else b.queue).wait
    interrupt(wait, first=lambda: a.send(None, immediate=3).wait())
    assert [(done.tag, done.immediate) for done in b.queue.wait()] == [(7, 3)]
    assert receive.wait().immediate == 3


@pytest.mark.parametrize("way", ["operation", "queue"])
def test_ctrl_c_after_the_library_has_given_a_completion_loses_nothing(client, monkeypatch, way):
    def interrupted(*fields):
        raise KeyboardInterrupt

    _a, b = pair(client)
    receive = b.receive(None, tag=7)
    b.reset()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(rdmareg.Error, "__init__", interrupted)
        (receive if way == "operation" else b.queue).wait()
    assert select.select([b.queue], [], [], 0)[0]
    assert [done.tag for done in b.queue.poll()] == [7]
    with fails("flushed"):
        receive.wait()


def test_a_handler_that_returns_leaves_the_wait_running_and_may_call_the_library(client):
    a, b = pair(client)
    receive = b.receive(None)
    with alarm(lambda: a.send(None, immediate=5).wait()):
        assert receive.wait(DEADLINE).immediate == 5
    with alarm(b.close), fails("flushed"):
        b.receive(None).wait(DEADLINE)


def test_ctrl_c_while_memory_is_made_leaves_neither_a_charge_nor_a_locked_name(daemon, client):
    for call in (lambda: client.create("weights", 1 << 20), lambda: client.allocate(1 << 20)):
        with stopped(daemon):
            resume = threading.Timer(0.3, os.kill, [daemon.pid, signal.SIGCONT])
            resume.start()
            interrupt(call)
            resume.join()
        wait_until(lambda: client.quota()["bytes"].used == 0)
    with rdmareg.connect(daemon.client_dir) as other:
        other.create("weights", 8)


ENDINGS = {
    "a poll": (lambda client, a, b: (a.send(None), b.queue.wait()), None),
    "a close": (lambda client, a, b: b.close(), "flushed"),
    "a close and a poll": (lambda client, a, b: (b.close(), b.queue.poll()), "flushed"),
    "a reset": (lambda client, a, b: b.reset(), "flushed"),
    "the client's close": (lambda client, a, b: client.close(), "unavailable"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_coroutines_wake_though_another_thread_took_the_completion(client, ending):
    end, reason = ENDINGS[ending]
    a, b = pair(client)
    receive = b.receive(None)
    asleep, ended = threading.Barrier(3), threading.Event()

    async def outcome():
        try:
            await receive
        except rdmareg.Error as error:
            return error.reason

    async def main():
        tasks = [asyncio.create_task(outcome()) for _ in range(2)]
        await asyncio.sleep(0)
        asleep.wait()
        ended.wait()  # The loop stands still, so it cannot be the one to take the completion.
        return await asyncio.wait_for(asyncio.gather(*tasks), DEADLINE)

    with ThreadPoolExecutor() as pool:
        loops = [pool.submit(asyncio.run, main()) for _ in range(2)]
        asleep.wait()
        end(client, a, b)
        ended.set()
        assert [loop.result() for loop in loops] == [[reason] * 2] * 2


def test_what_a_coroutine_leaves_behind_wakes_every_other_kind_of_waiter(client):
    a, b = pair(client)

    async def leave_one(tag):
        b.receive(None, tag=tag)
        last = b.receive(None)
        a.send(None), a.send(None)
        await last

    async def main():
        waiter = asyncio.create_task(b.queue.wait_async())
        await leave_one(1)
        assert 1 in [done.tag for done in await waiter]
        await leave_one(2)
        assert select.select([b.queue], [], [], 0)[0]
        assert [done.tag for done in b.queue.poll()] == [2]
        waiter = asyncio.get_running_loop().run_in_executor(None, b.queue.wait)
        await leave_one(3)
        assert 3 in [done.tag for done in await waiter]

    asyncio.run(asyncio.wait_for(main(), DEADLINE))


def test_a_completion_wakes_only_the_coroutine_that_awaits_it(client):
    a, b = pair(client)
    resumed = []

    class Counted:
        def __init__(self, operation):
            self.operation = operation

        def __await__(self):
            for future in self.operation.__await__():
                yield future
                resumed.append(self)

    async def main():
        tasks = [asyncio.ensure_future(Counted(b.receive(None))) for _ in range(50)]
        await asyncio.sleep(0)
        for task in tasks:
            a.send(None)
            await task

    asyncio.run(asyncio.wait_for(main(), DEADLINE))
    assert len(resumed) == 50


def test_a_cancelled_unsignalled_operation_is_not_taken_for_a_success(client):
    a, b = pair(client, rnr_retries=7, rnr_delay_us=20_000, send_entries=4096)
    source, target = filled(client, 8), canaries(client, 8, "w")
    remote = target.remote()
    # The NIC takes fewer than these, so the write is still ours to withdraw.
    blockers = [a.send(None, signalled=False), *(a.write(None, remote, signalled=False)
                                                 for _ in range(3000))]
    write = a.write(source, remote, signalled=False, tag=9)
    write.cancel()
    b.receive(None)
    a.write(None, remote).wait()
    with fails("cancelled"):
        write.wait()
    assert blockers[-1].wait().ok and target.memory != pattern(8)


@pytest.mark.parametrize("way", ["operation", "queue"])
def test_a_signalled_completion_lets_go_of_the_unsignalled_operations_before_it(client, way):
    a, _b = pair(client)
    source, target = filled(client, 8), canaries(client, 8, "w")
    a.write(source, target.remote(), signalled=False)
    source = weakref.ref(source)
    gc.collect()
    assert source() is not None
    last = a.write(None, target.remote())
    (last if way == "operation" else a.queue).wait()
    assert source() is None and target.memory == pattern(8)


def test_threads_mix_signalled_and_unsignalled_writes_while_another_polls(client):
    a, _b = pair(client)
    source, target = filled(client, 800), canaries(client, 800, "w")
    remote = target.remote()

    def work(first):
        for at in range(first, first + 100, 2):
            quiet = a.write((source, at, 1), remote, at, signalled=False)
            assert a.write((source, at + 1, 1), remote, at + 1, tag=at).wait().tag == at
            assert quiet.wait().ok

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            workers = [pool.submit(work, first) for first in range(0, 800, 100)]
            while not all(worker.done() for worker in workers):
                with contextlib.suppress(rdmareg.Error):
                    a.queue.wait(0.01)
    finally:
        sys.setswitchinterval(interval)
    assert [worker.result() for worker in workers] and target.memory == pattern(800)
