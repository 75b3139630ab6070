"""1,000 client processes in 50 tenants, holding 100,000 regions through kills and restarts."""

import contextlib
import os
import random
import re
import select
import signal
import struct
import time
import traceback
from pathlib import Path

import pytest
import rdmareg

from tests.support import DEADLINE, PAGE, memfd, wait_until

pytestmark = pytest.mark.slow

TENANTS, CLIENTS, REGIONS_EACH = 50, 1000, 100
POLICY = "".join(f"[tenants.t{i}]\ndirectory = true\n" for i in range(TENANTS))
FULL = {"clients": CLIENTS, "regions": CLIENTS * REGIONS_EACH, "leases": CLIENTS * REGIONS_EACH,
        "bytes": CLIENTS * PAGE}
REPORT = struct.Struct("=QQ")  # A pid, and the epoch in which all of its leases are live.


def hold_regions(directory, reports):
    """A client's whole life: it registers, and registers again whenever the daemon comes back."""
    client, fd = rdmareg.connect(directory, timeout=4 * DEADLINE), memfd(PAGE)
    leases = client.register([rdmareg.FdRange(fd, 8 * i, 8) for i in range(REGIONS_EACH)], "w")
    waiting = select.poll()
    waiting.register(client.fileno(), select.POLLIN)
    while True:
        (epoch,) = {lease.epoch for lease in leases if lease.valid}
        assert len({lease.rkey for lease in leases}) == REGIONS_EACH
        os.write(reports, REPORT.pack(os.getpid(), epoch))
        while not any(event.kind == "disconnected" for event in client.process_events()):
            waiting.poll()
        assert not any(lease.valid for lease in leases)
        while True:
            try:
                client.reconnect()
                break
            except rdmareg.Error as error:
                assert error.reason == "unavailable", error
                time.sleep(1)


class Crowd:
    def __init__(self, daemon):
        self._daemon = daemon
        reader, self._writer = os.pipe()
        self._reader = os.fdopen(reader, "rb", buffering=0)
        self.tenants = {}  # By pid.

    def add(self, tenant):
        pid = os.fork()
        if pid == 0:
            try:
                hold_regions(self._daemon.runtime_dir / f"tenants/t{tenant}", self._writer)
            finally:
                traceback.print_exc()
                os.write(self._writer, REPORT.pack(os.getpid(), 0))
                os._exit(1)
        self.tenants[pid] = tenant
        return pid

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        return self.tenants.pop(pid)

    def await_epoch(self, pids):
        """Waits for a report from each, and returns the epoch on which they agree."""
        epochs, silent = set(), set(pids)
        while silent:
            assert select.select([self._reader], [], [], 4 * DEADLINE)[0], f"{len(silent)} silent"
            pid, epoch = REPORT.unpack(self._reader.read(REPORT.size))
            assert epoch, f"client {pid} failed"
            if pid in silent:
                silent.remove(pid)
                epochs.add(epoch)
        (epoch,) = epochs
        return epoch

    def close(self):
        for pid in list(self.tenants):
            self.kill(pid)
        self._reader.close()
        os.close(self._writer)


@contextlib.contextmanager
def full_house(daemon):
    with contextlib.closing(Crowd(daemon)) as crowd:
        crowd.epoch = crowd.await_epoch([crowd.add(i % TENANTS) for i in range(CLIENTS)])
        assert daemon.totals() == FULL
        yield crowd


def resident_mib(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) / 1024


def threads_of(daemon):
    """The names of our threads, and the number in gRPC's pools, which grow a little and stay."""
    names = []
    for task in Path(f"/proc/{daemon.pid}/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text().strip())
    pools = r"grpc|event_engine|timer_manager|nexting_thread|\w+-execut"
    ours = sorted(name for name in names if not re.match(pools, name))
    return ours, len(names) - len(ours)


def buffer_mappings(daemon):
    return Path(f"/proc/{daemon.pid}/maps").read_text().count("/memfd:test")


def test_everything_returns_to_the_start_after_random_kills(start_daemon):
    daemon, chance = start_daemon(POLICY), random.Random(0)
    wait_until(lambda: "worker" not in threads_of(daemon)[0], "the first worker to end")
    (threads, pooled), memory = threads_of(daemon), []
    with full_house(daemon) as crowd:
        for _ in range(20):
            newcomers = [crowd.add(crowd.kill(pid))
                         for pid in chance.sample(sorted(crowd.tenants), 150)]
            # Some of those die in turn, wherever they have got to.
            for pid in chance.sample(newcomers, 50):
                newcomers[newcomers.index(pid)] = crowd.add(crowd.kill(pid))
            crowd.await_epoch(newcomers)
            daemon.wait_for(**FULL)
            memory.append(round(resident_mib(daemon)))
        assert buffer_mappings(daemon) == CLIENTS

    daemon.wait_until_idle()
    assert buffer_mappings(daemon) == 0
    wait_until(lambda: threads_of(daemon)[0] == threads, lambda: f"{threads_of(daemon)}")
    assert threads_of(daemon)[1] <= pooled + 4
    with rdmareg.connect(daemon.runtime_dir / "tenants/t0") as client:
        used = {name for name, usage in client.quota().items() if usage.used}
        assert used == {"clients", "connections", "requests"}
    # The second half replaces every region twice over, so a leak of them would double the memory.
    print(f"MiB resident after each round: {memory}")
    assert memory[-1] < 1.15 * memory[9], memory


def test_every_client_recovers_from_twenty_restarts(start_daemon):
    daemon = start_daemon(POLICY)
    with full_house(daemon) as crowd:
        epochs = {crowd.epoch}
        for turn in range(20):
            daemon.stop(signal.SIGKILL if turn % 2 else signal.SIGTERM)
            daemon.start()
            epochs.add(crowd.await_epoch(crowd.tenants))
            assert daemon.totals() == FULL
        assert len(epochs) == 21
        assert daemon.stop() == 0
