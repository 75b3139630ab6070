"""What the tests of the client library share."""

import contextlib
import os
import select
import signal
from pathlib import Path

import pytest

import rdmareg
from tests.support import DEADLINE, memfd, wait_until

MIB = 1 << 20


@contextlib.contextmanager
def refused(reason, match=None):
    with pytest.raises(rdmareg.Error, match=match) as caught:
        yield
    assert caught.value.reason == reason, caught.value


@contextlib.contextmanager
def closing(fd):
    try:
        yield fd
    finally:
        os.close(fd)


def register_memfd(client, size, access="", **options):
    with closing(memfd(size)) as fd:
        return client.register_fd(fd, 0, size, access, **options)


@contextlib.contextmanager
def stopped(daemon):
    def all_threads_stopped():
        tasks = Path(f"/proc/{daemon.pid}/task").iterdir()
        return all((task / "stat").read_text().rpartition(") ")[2][0] == "T" for task in tasks)

    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        wait_until(all_threads_stopped)
        yield
    finally:
        os.kill(daemon.pid, signal.SIGCONT)


def readable(client, timeout=DEADLINE):
    poller = select.poll()
    poller.register(client, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


def next_events(client):
    """Sleeps on the event descriptor until there are some."""
    while True:
        assert readable(client), "the event descriptor stayed quiet"
        if events := client.process_events():
            return events


def revoke(daemon, lease):
    (region,) = lease.regions.values()
    daemon.ctl("revoke", "region", region)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))
