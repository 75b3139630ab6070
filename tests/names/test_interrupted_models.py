"""Ctrl-C in publish, attach and pull leaks nothing, locks no name and costs no connection."""

import inspect
import itertools
import signal
import sys

import numpy as np
import pytest

from tests.client.helpers import stopped
from tests.names.helpers import assert_equal, link, put, refused

STATE = {"w": np.arange(100)}


def interrupted(call, moment):
    """Raises KeyboardInterrupt at the Nth point where Python would, and returns the exception."""
    moments = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_globals["__name__"].startswith(("rdmareg._names", "rdmareg._objects"))
        generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # Closing one swallows it.
        if ours and not generator and event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        result = call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(None)
    return result.release()


@pytest.mark.parametrize("name", ["publish", "attach", "pull"])
def test_an_interrupt_at_any_point_gives_everything_back(client, name):
    client.publish("source", STATE).release()
    manifest = client.manifest("source")
    endpoint, _other = link(client, client)
    idle = client.quota()
    call = {
        "publish": lambda: client.publish("copy", STATE),
        "attach": lambda: client.attach("source"),
        "pull": lambda: client.pull(manifest, endpoint, "copy"),
    }[name]

    # An interactive session keeps the exception, and with it every interrupted frame.
    for moment in itertools.count():
        if not (kept := interrupted(call, moment)):
            break
        if "copy" in [info.name for info in client.names()]:
            assert_equal(client.attach("copy"), STATE)
            client.remove("copy")
        client.flush()
        for resource in ("names", "leases", "bytes"):
            assert client.quota()[resource] == idle[resource], (moment, resource, kept)
    assert moment > 10
    assert endpoint.query().state == "connected" and endpoint.queue.poll() == []


def test_an_interrupt_during_a_read_keeps_the_connection(daemon, client):
    put(client, "source", b"weights!")
    manifest = client.manifest("source")
    endpoint, _other = link(client, client)

    def interrupt(*_):
        pause.__exit__(None, None, None)
        raise KeyboardInterrupt

    def stall(done, total):
        pause.__enter__()
        signal.setitimer(signal.ITIMER_REAL, 0.2)

    pause, before = stopped(daemon), signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            client.pull(manifest, endpoint, "copy", chunk_bytes=4, progress=stall)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert endpoint.queue.poll() == []
    assert client.pull(manifest, endpoint, "copy").memory == b"weights!"


@pytest.mark.parametrize("moment", [0, 4])
def test_a_pull_stops_at_a_changed_stamp_and_keeps_the_connection(client, moment):
    held = put(client, "source", b"old weights!")
    outdated, seen = client.manifest("source"), []
    endpoint, _other = link(client, client)

    def replace(done, total=None):
        seen.append(done)
        if done == moment:
            put(client, "source", b"new", replace=True)

    replace(0)
    with refused("stale", "replaced or removed"):
        client.pull(outdated, endpoint, "copy", chunk_bytes=4, progress=replace)
    assert seen[-1] == moment
    held.release()
    assert client.pull(client.manifest("source"), endpoint, "copy").memory == b"new"
