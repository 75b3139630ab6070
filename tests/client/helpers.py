"""What the tests of the client library share."""

import contextlib
import os
import select
import signal

import pytest

import rdmareg
from tests.support import DEADLINE, memfd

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
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, daemon.pid, os.WSTOPPED)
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
