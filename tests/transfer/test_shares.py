"""Weights, limits and ring threads.

No test here waits for a rate. Work is queued while the daemon is stopped, and each operation is
followed by an atomic addition to a word that all tenants share. The old values then give the order
in which the NIC served them.
"""

import contextlib
import os
import signal
import sys
import time

import pytest

import rdmareg
from tests.support import PAGE, memfd, pattern, wait_until
from tests.transfer.support import canaries, fails, filled, only, pair, ring_threads, take

MIB = 1 << 20


def tenants(red="", blue=""):
    return f"[tenants.red]\ndirectory = true\n{red}\n[tenants.blue]\ndirectory = true\n{blue}\n"


@pytest.fixture
def join(start_daemon):
    with contextlib.ExitStack() as stack:
        yield lambda daemon, tenant: stack.enter_context(
            rdmareg.connect(daemon.runtime_dir / "tenants" / tenant, timeout=120))


@pytest.fixture
def counter():
    fd = memfd(PAGE)
    yield fd
    os.close(fd)


@contextlib.contextmanager
def stopped(daemon):
    os.kill(daemon.pid, signal.SIGSTOP)
    os.waitpid(daemon.pid, os.WUNTRACED)
    try:
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


class Writer:
    """Writes `size` bytes in messages of `message` bytes, then takes a ticket, `count` times."""

    def __init__(self, client, counter, size, count, message=None):
        self.size, self.count, self.message = size, count, message or size
        self.endpoint, self._peer = pair(client, send_entries=16384)
        self.source, self.target = filled(client, size), canaries(client, size, "w")
        self._counter = client.register_fd(counter, 0, 8, "a")
        self._tickets = client.allocate(8 * count)

    def post(self):
        remote, counter = self.target.remote(), self._counter.remote()
        for i in range(self.count):
            for at in range(0, self.size, self.message):
                self.endpoint.write((self.source, at, self.message), remote, at, signalled=False)
            self._last = self.endpoint.fetch_add((self._tickets, 8 * i, 8), counter, 0, 1)

    def tickets(self):
        self._last.wait()
        assert self.target.memory == pattern(self.size)
        return self._tickets.memory.cast("Q").tolist()


def race(daemon, *teams):
    """Each team's tickets, in order."""
    with stopped(daemon):
        for writer in sum(teams, []):
            writer.post()
    return [sorted(ticket for writer in team for ticket in writer.tickets()) for team in teams]


def tickets_taken(counter):
    return int.from_bytes(os.pread(counter, 8, 0), sys.byteorder)


def served_meanwhile(others, tickets):
    return sum(ticket < tickets[-1] for ticket in others)


@pytest.mark.host
@pytest.mark.guest
def test_sixteen_clients_get_no_more_than_one(start_daemon, join, counter):
    daemon = start_daemon(tenants())
    one = [Writer(join(daemon, "red"), counter, MIB // 4, 64)]
    many = [Writer(join(daemon, "blue"), counter, MIB // 4, 8) for _ in range(16)]
    one, many = race(daemon, one, many)
    # Each of the 16 can be part of the way through a write.
    assert 40 <= served_meanwhile(many, one) <= 72


@pytest.mark.parametrize("weight", [1, 3])
def test_bytes_follow_weights_whatever_the_message_size(start_daemon, join, counter, weight):
    daemon = start_daemon(tenants(red=f"weight = {weight}"))
    small = [Writer(join(daemon, "red"), counter, MIB, 48, message=4096)]
    large = [Writer(join(daemon, "blue"), counter, MIB, 64)]
    small, large = race(daemon, small, large)
    assert served_meanwhile(large, small) == pytest.approx(48 / weight, abs=2)


@pytest.mark.host
@pytest.mark.guest
def test_small_writes_pass_a_large_one(start_daemon, join, counter):
    daemon = start_daemon(tenants())
    large = [Writer(join(daemon, "red"), counter, 16 * MIB, 1)]
    small = [Writer(join(daemon, "blue"), counter, 8, 100)]
    assert race(daemon, large, small) == [[100], list(range(100))]


@pytest.mark.host
@pytest.mark.guest
def test_cutting_changes_nothing_that_either_side_sees(start_daemon, join):
    # With this limit, reads and writes go in parts of 128 KiB.
    client = join(start_daemon(tenants(red='limits.bandwidth = "16MB/s"')), "red")
    a, b = pair(client)
    size = MIB + 77
    source, target = filled(client, size, 1), canaries(client, size, "rw")
    back = canaries(client, size)
    pieces = [(900_001, size - 900_001), (0, 3), (3, 131_069), (131_072, 768_929)]
    shuffled = b"".join(pattern(size, 1)[at:at + length] for at, length in pieces)

    write = a.write([(source, *piece) for piece in pieces], target.remote(), tag=1)
    read = a.read([(back, *piece) for piece in pieces], target.remote(), tag=2, fence=True)
    assert [(c.tag, c.length) for c in (write.wait(), read.wait())] == [(1, size), (2, size)]
    assert target.memory == shuffled and back.memory == source.memory

    arrival = b.receive(None)
    a.write(source, target.remote(), immediate=7).wait()
    assert arrival.wait().length == size
    inbox = canaries(client, size)
    arrival = b.receive(inbox)
    a.send(source).wait()
    assert arrival.wait().length == size and inbox.memory == source.memory
    assert a.queue.poll() == []


def test_a_limit_covers_all_nics_and_clients(start_daemon, join):
    daemon = start_daemon(tenants(red='limits.bandwidth = "80Mbit/s"'), devices=["soft"] * 2)
    jobs = []
    for device in ("soft0", "soft1"):
        client = join(daemon, "red")
        jobs.append((pair(client, device=device), filled(client, 2_000_000, devices=[device]),
                     canaries(client, 2_000_000, "w", devices=[device])))
    start = time.monotonic()
    for write in [a.write(source, target.remote()) for (a, _), source, target in jobs]:
        write.wait()
    assert time.monotonic() - start > 0.3  # 0.4 s, less the burst. Load can only lengthen it.
    assert all(target.memory == source.memory for _, source, target in jobs)


class Crawl:
    """A write of which a limit has let through the first part, and holds the rest for hours."""

    def __init__(self, start_daemon, join):
        self.daemon = start_daemon(tenants(red="limits.bandwidth = 1000"))
        client = join(self.daemon, "red")
        self.a, self.b = pair(client)
        self.source, self.target = filled(client, 8 * MIB), canaries(client, 8 * MIB, "w")
        self.write = self.a.write(self.source, self.target.remote(), tag=5)
        wait_until(lambda: self.target.memory[:4096] == self.source.memory[:4096])

    def lift_limit(self):
        self.daemon.config_path.write_text(tenants())
        self.daemon.ctl("reload")


@pytest.fixture
def crawl(start_daemon, join):
    return Crawl(start_daemon, join)


def test_a_reload_lifts_a_limit_in_the_middle_of_a_write(crawl):
    crawl.lift_limit()
    assert crawl.write.wait().length == 8 * MIB and crawl.target.memory == crawl.source.memory


def test_a_write_is_cancelled_between_its_parts(crawl):
    crawl.a.cancel(5)
    crawl.lift_limit()
    (done,) = take(crawl.a.queue, 1)
    assert done.error.reason == "cancelled" and 0 < done.length < MIB
    assert crawl.target.memory == only(8 * MIB, (0, crawl.source.memory[:done.length]))


def test_a_revocation_ends_a_write_between_its_parts(crawl):
    crawl.daemon.ctl("revoke", "region", crawl.source.regions["soft0"])
    moved = bytes(crawl.target.memory)
    crawl.lift_limit()
    with fails("revoked"):
        crawl.write.wait()
    assert crawl.target.memory == moved


def test_connecting_again_flushes_the_rest_of_a_write(crawl):
    crawl.a.connect(crawl.b.address)
    crawl.b.connect(crawl.a.address)
    with fails("flushed"):
        crawl.write.wait()
    crawl.lift_limit()
    crawl.a.write((crawl.source, 0, 9), crawl.target.remote(), 2 * MIB).wait()
    assert crawl.target.memory[MIB:] == only(7 * MIB, (MIB, crawl.source.memory[:9]))


@pytest.mark.host
@pytest.mark.guest
def test_a_silent_peer_stops_neither_its_tenant_nor_another(start_daemon, join):
    daemon = start_daemon(tenants())
    red, blue = join(daemon, "red"), join(daemon, "blue")
    stuck, silent = pair(red, rnr_retries=7, rnr_delay_us=20_000)
    backlog = filled(red, 2 * MIB)
    blocked = stuck.send(backlog)
    for client in (blue, red):
        a, b = pair(client)
        source, target = filled(client, 2 * MIB), canaries(client, 2 * MIB, "w")
        a.write(source, target.remote()).wait()
        assert target.memory == source.memory
    silent.receive(red.allocate(2 * MIB))
    blocked.wait()


@pytest.mark.parametrize("setting, threads", [('"auto"', 8), (3, 3)])
def test_one_queue_takes_the_completions_of_eight_nics(start_daemon, join, setting, threads):
    daemon = start_daemon(f"daemon.ring_threads = {setting}\n{tenants()}", devices=["soft"] * 8)
    client, names = join(daemon, "red"), [f"soft{i}" for i in range(8)]
    queue = client.queue(entries=16)
    pairs = [pair(client, device=name, queue=queue) for name in names]
    assert len(ring_threads(daemon)) == threads

    source, target = filled(client, 8000, devices=names), canaries(client, 8000, "w", devices=names)
    remotes = [target.remote(name) for name in names]
    with stopped(daemon):
        for at in range(8000):
            pairs[at % 8][0].write((source, at, 1), remotes[at % 8], at, tag=at)
    completions = take(queue, 8000)
    assert target.memory == source.memory
    for i, (endpoint, _) in enumerate(pairs):
        assert [c.tag for c in completions if c.endpoint == endpoint.id] == list(range(i, 8000, 8))


def test_a_sleeping_endpoint_is_noticed_while_another_tenant_keeps_the_thread_busy(
        start_daemon, join, counter):
    daemon = start_daemon(tenants())
    bulk, small = (Writer(join(daemon, "red"), counter, MIB, 1000),
                   Writer(join(daemon, "blue"), counter, 8, 1))
    with stopped(daemon):
        bulk.post()
    for _ in range(10):
        start = tickets_taken(counter)
        wait_until(lambda: tickets_taken(counter) >= min(start + 50, bulk.count))
        small.post()
        posted = tickets_taken(counter)
        assert small.tickets()[0] <= posted + 2
