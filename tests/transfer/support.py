"""What the tests of the data path share."""

import contextlib
import re
from pathlib import Path

import pytest

import rdmareg
from tests.support import DEADLINE, pattern

CANARY = 0xA5
# Patient enough for an emulated guest on a busy machine.
PATIENT = {"ack_timeout_us": 4_000_000}


def connect(daemon, **options):
    return rdmareg.connect(daemon.client_dir, timeout=DEADLINE, **options)


def pair(client, other=None, **settings):
    """Two endpoints, connected to each other."""
    a, b = (owner.endpoint(**{**PATIENT, **settings}) for owner in (client, other or client))
    rejoin(a, b)
    return a, b


def rejoin(a, b):
    a.connect(bytes(b.address))
    b.connect(bytes(a.address))


def filled(client, size, seed=0, access="", **options):
    lease = client.allocate(size, access, **options)
    lease.memory[:] = pattern(size, seed)
    return lease


def canaries(client, size, access="", **options):
    lease = client.allocate(size, access, **options)
    lease.memory[:] = bytes([CANARY]) * size
    return lease


def only(size, *parts):
    """What `canaries` memory holds once each (offset, data) has been put in it."""
    expected = bytearray([CANARY]) * size
    for offset, data in parts:
        expected[offset:offset + len(data)] = data
    return bytes(expected)


def stalled_pair(client, **settings):
    """A pair whose first endpoint gets nothing through until the second posts a receive."""
    a, b = pair(client, rnr_retries=7, rnr_delay_us=20_000, **settings)
    a.send(None, signalled=False)
    return a, b


def ring_threads(daemon):
    tasks = Path(f"/proc/{daemon.pid}/task").iterdir()
    try:
        return [task for task in tasks if (task / "comm").read_text() == "rdmareg-ring\n"]
    except OSError:  # A thread has just ended.
        return ring_threads(daemon)


def take(queue, count):
    completions = []
    while len(completions) < count:
        completions += queue.wait()
    return completions


@contextlib.contextmanager
def fails(reason, match=""):
    """Unlike pytest.raises, it keeps no traceback, and so no endpoint or lease, alive."""
    try:
        yield
    except rdmareg.Error as error:
        assert error.reason == reason and re.search(match, error.message), error
    else:
        pytest.fail(f"nothing failed as {reason}")


def send_past_half_of_the_psns(client, endpoint):
    """For an MTU of 256."""
    source, target = client.allocate(1 << 20), client.allocate(1 << 20, "w")
    for write in [endpoint.write(source, target.remote()) for _ in range(2049)]:
        write.wait()
