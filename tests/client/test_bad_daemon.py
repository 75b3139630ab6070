"""The library against a stand-in daemon that says things which the real one never would."""

import concurrent.futures
import contextlib
import os
import socket
import struct

import pytest

import rdmareg
from tests.client.helpers import MIB, closing, refused
from tests.support import DEADLINE, PAGE, memfd, pattern, public_folder

WELCOME, REFUSAL = 2, 3
DATA, HEADERS, RST_STREAM, SETTINGS, GOAWAY = 0, 1, 3, 4, 7
END_STREAM, END_HEADERS = 1, 4


def welcome(protocol=1, window=64):
    return struct.pack("=IIQQQII32s", WELCOME, protocol, 0, 7, 1, window, 0, b"t" * 32)


def frame(kind, payload=b"", flags=0, stream=1):
    return len(payload).to_bytes(3, "big") + struct.pack("!BBI", kind, flags, stream) + payload


def headers(fields, flags=0):
    block = b"".join(bytes([0, len(name)]) + name + bytes([len(value)]) + value
                     for name, value in fields.items())
    return frame(HEADERS, block, END_HEADERS | flags)


def reply(message, claimed_length=None):
    body = struct.pack("!BI", 0, claimed_length or len(message)) + message
    return (headers({b":status": b"200"}) + frame(DATA, body)
            + headers({b"grpc-status": b"0"}, END_STREAM))


def failure(code, more=None):
    return headers({b":status": b"200", b"grpc-status": code, **(more or {})}, END_STREAM)


def nested(field, body):
    return bytes([field << 3 | 2, len(body)]) + body


def granted(length, segment_length):
    placement = nested(1, b"nic") + nested(2, bytes([2 << 3, segment_length]))
    return nested(1, nested(2, bytes([1 << 3, 5, 2 << 3, length]) + nested(6, placement)))


class StandIn:
    def __init__(self, stack):
        self._stack = stack
        self.directory = public_folder()
        self._frames = self._listen("fd.sock", socket.SOCK_SEQPACKET)
        self._calls = self._listen("rpc.sock", socket.SOCK_STREAM)
        self._pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor())

    def connect(self, greeting=welcome(), pages=(PAGE, PAGE), version=1):
        connecting = self._pool.submit(rdmareg.connect, self.directory)
        self.frames = self._accept(self._frames)
        fds = [self._stack.enter_context(closing(memfd(size, struct.pack("=I", version)[:size])))
               for size in pages]
        socket.send_fds(self.frames, [greeting], fds)
        if greeting[:4] != welcome()[:4]:
            self.frames.close()  # With Hello unread.
        return self._stack.enter_context(connecting.result(DEADLINE))

    def answer(self, call, response):
        """Runs `call`, and sends `response` once its request has come."""
        calls = self._accept(self._calls)
        running = self._pool.submit(call)
        received = b""
        while struct.pack("!BBI", DATA, END_STREAM, 1) not in received:
            received += calls.recv(65536)
        calls.sendall(frame(SETTINGS, stream=0) + response)
        return running.result(DEADLINE)

    def _listen(self, name, kind):
        listener = self._stack.enter_context(socket.socket(socket.AF_UNIX, kind))
        listener.bind(str(self.directory / name))
        listener.listen()
        listener.settimeout(DEADLINE)
        return listener

    def _accept(self, listener):
        connection = self._stack.enter_context(listener.accept()[0])
        connection.settimeout(DEADLINE)
        return connection


@pytest.fixture
def stand_in():
    with contextlib.ExitStack() as stack:
        yield StandIn(stack)


@pytest.mark.parametrize("greeting, reason, words", [
    ({"greeting": struct.pack("=II", REFUSAL, 8) + b"too old\x1b"}, "version", r"too old\\x1b"),
    ({"greeting": b"\xff"}, "unavailable", "fd.sock"),
    ({"greeting": welcome(protocol=99)}, "version", "99"),
    ({"greeting": welcome(window=0)}, "protocol", "incomplete"),
    ({"pages": [PAGE]}, "protocol", "incomplete"),
    ({"pages": [PAGE, 0]}, "protocol", "too short"),
    ({"version": 2}, "version", "status page"),
])
def test_a_bad_greeting(stand_in, greeting, reason, words):
    with refused(reason, words):
        stand_in.connect(**greeting)


def test_a_refusal_after_the_greeting_explains_the_end(stand_in):
    client = stand_in.connect()
    stand_in.frames.send(struct.pack("=I", 999) + b"a frame from the future")
    stand_in.frames.send(struct.pack("=II", REFUSAL, 27) + b"you broke a rule")
    stand_in.frames.close()
    with refused("protocol", "you broke a rule"):
        client.allocate(100)


def test_a_well_formed_grant_is_accepted_and_its_pages_were_allocated_here(stand_in):
    client = stand_in.connect()
    with closing(memfd(16 * MIB)) as fd:
        lease = stand_in.answer(lambda: client.register_fd(fd, 0, 100), reply(granted(100, 100)))
        assert (lease.id, lease.devices) == (5, ["nic"]) and os.fstat(fd).st_blocks > 0
    stand_in.frames.close()
    assert [event.kind for event in client.process_events()] == ["disconnected"]


BAD_REPLIES = {
    "no results": (reply(b""), "protocol"),
    "empty result": (reply(nested(1, b"")), "protocol"),
    "short segments": (reply(granted(100, 99)), "protocol"),
    "other length": (reply(granted(99, 99)), "protocol"),
    "not protobuf": (reply(b"\x0a\xff"), "protocol"),
    "wrong prefix": (reply(granted(100, 100), 2**31), "protocol"),
    "no body": (failure(b"0"), "protocol"),
    "newer reason": (reply(nested(1, nested(1, bytes([1 << 3, 99])))), "unknown"),
    "named reason": (failure(b"8", {b"rdmareg-reason": b"quota", b"grpc-message": b"%"}), "quota"),
    "older daemon": (failure(b"12"), "unsupported"),
    "bad status": (failure(b"x"), "internal"),
    "reset": (frame(RST_STREAM, bytes(4)), "unavailable"),
    "goaway": (frame(GOAWAY, bytes(8), stream=0), "unavailable"),
    "noise": (pattern(1000), "unavailable"),
}


@pytest.mark.parametrize("case", BAD_REPLIES)
def test_a_bad_reply(stand_in, case):
    response, reason = BAD_REPLIES[case]
    client = stand_in.connect()
    with refused(reason):
        stand_in.answer(lambda: client.allocate(100), response)
