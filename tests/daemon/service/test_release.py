"""Giving something back is never refused or forgotten."""

import struct

import pytest

from tests.daemon.service import wire as w
from tests.support import PAGE, wait_until


@pytest.fixture
def wire(daemon, connect):
    return connect(daemon, features=w.RELEASE_FRAMES)


def test_release_frames_are_carried_out_and_counted(daemon, connect, wire, buffer):
    assert wire.features == w.RELEASE_FRAMES
    ids = [wire.register(buffer, i * PAGE, PAGE, w.WRITE).id for i in range(4)]
    foreign = connect(daemon).register(buffer, 0, 1, w.WRITE).id
    wire.send_release(ids[0], ids[0], 0, foreign, ids[1])
    wire.send_release()
    wire.send_release(ids[2])
    wait_until(lambda: wire.released() == 3)
    assert wire.usage()["regions"] == 2
    wire.release(ids[3])


def test_a_flood_of_release_frames_loses_none(wire, buffer):
    last = wire.register(buffer, 0, PAGE).id
    for i in range(1000):
        wire.send_release(*range(last + 1 + i * 511, last + 1 + (i + 1) * 511))
    wire.send_release(last)
    wait_until(lambda: wire.released() == 1001)
    assert wire.usage()["regions"] == 0


@pytest.mark.parametrize("features, count", [(0, 1), (w.RELEASE_FRAMES, 2)])
def test_a_release_frame_must_be_agreed_and_whole(daemon, connect, features, count):
    wire = connect(daemon, features=features)
    wire.frames.send(struct.pack("=IIQ", w.RELEASE, count, 1))
    assert w.read_refusal(wire.frames)[0] == "protocol"
