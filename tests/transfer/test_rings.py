"""A client that writes the rings itself, from docs/ring.md, and gets them wrong."""

import contextlib
import ctypes
import mmap
import os
import random
import select
import socket
import struct

import grpc
import pytest

from tests.daemon.service.wire import CREDIT, DESCRIPTORS, WireClient, call_reason, reason_name
from tests.support import DEADLINE, PAGE, memfd, pattern, wait_until
from tests.transfer.support import CANARY, canaries, fails, filled, only, pair

from proto import endpoints_pb2 as pb, endpoints_pb2_grpc  # Made by the import of `wire`.

WRITE, READ, RECEIVE, FETCH_ADD = 1, 3, 6, 8
SIGNALLED, GATHER = 1, 8
SEND_TAIL, SEND_SLOTS, ENTRIES = 128, 640, 64
WAITING, QUEUE_TAIL, QUEUE_HEAD, QUEUE_SLOTS = 8, 128, 256, 384


def word(memory, offset):
    return ctypes.c_uint64.from_buffer(memory, offset)


class RawEndpoint:
    """Connected to one of the library's, whose `target` it writes to."""

    def __init__(self, daemon, client, cleanup):
        self.wire = cleanup.enter_context(contextlib.closing(WireClient(daemon.client_dir)))
        self._cleanup = cleanup
        self._stub = endpoints_pb2_grpc.EndpointsStub(self.wire.channel)
        queue = self.call("CreateQueue", pb.CreateQueueRequest(entries=ENTRIES))
        self.queue_fd, self.queue, self.wakeup = self._take_ring()
        self.id = self.call("CreateEndpoint", pb.CreateEndpointRequest(
            queue=queue.id, send_entries=ENTRIES)).endpoint.id
        self.ring_fd, self.ring, self.doorbell = self._take_ring()

        self.peer, self.target = client.endpoint(), canaries(client, PAGE, "rwa")
        theirs = self.peer.address
        ours = self.call("ConnectEndpoint", pb.ConnectEndpointRequest(id=self.id, peer=pb.Address(
            gid=theirs.gid.packed, qp_number=theirs.qp_number, psn=theirs.psn))).address
        self.peer.connect(type(theirs)(ours.gid, ours.qp_number, ours.psn))

        source = memfd(PAGE, pattern(PAGE))
        cleanup.callback(os.close, source)
        self.lease = self.wire.register(source, 0, 100).id

    def call(self, method, request):
        return getattr(self._stub, method)(request, metadata=self.wire.metadata, timeout=DEADLINE)

    def entry(self, opcode=WRITE, flags=SIGNALLED, length=8, lease=None, offset=0, at=0):
        return struct.pack("=BxHIQQQQIIQQ", opcode, flags, length, 0, lease or self.lease, offset,
                           self.target.address + at, self.target.rkey, 0, 0, 0)

    def post(self, *entries):
        tail = word(self.ring, SEND_TAIL).value
        for position, entry in enumerate(entries, tail):
            start = SEND_SLOTS + position % ENTRIES * 64
            self.ring[start:start + 64] = entry
        self.set_tail(tail + len(entries))

    def set_tail(self, tail):
        word(self.ring, SEND_TAIL).value = tail
        os.eventfd_write(self.doorbell, 1)

    def result(self):
        """The reason of the next completion."""
        head = word(self.queue, QUEUE_HEAD).value
        wait_until(lambda: word(self.queue, QUEUE_TAIL).value > head)
        (reason,) = struct.unpack_from("=I", self.queue, QUEUE_SLOTS + head % ENTRIES * 64 + 36)
        word(self.queue, QUEUE_HEAD).value = head + 1
        return reason_name(reason)

    def _take_ring(self):
        frame, (memory, signal), _, _ = socket.recv_fds(self.wire.frames, 4096, 2)
        assert struct.unpack_from("=II", frame) == (DESCRIPTORS, 2)
        self.wire.frames.send(struct.pack("=II", CREDIT, 2))
        self._cleanup.callback(os.close, memory)
        self._cleanup.callback(os.close, signal)
        return memory, mmap.mmap(memory, 0), signal


@pytest.fixture
def raw(daemon, client):
    """Its first write has landed, and at the end a bystander's still does."""
    with contextlib.ExitStack() as cleanup:
        bystander, _peer = pair(client)
        raw = RawEndpoint(daemon, client, cleanup)
        raw.post(raw.entry(offset=92))
        assert raw.result() == "ok"
        assert raw.target.memory == only(PAGE, (0, pattern(PAGE)[92:100]))
        raw.target.memory[:8] = bytes([CANARY]) * 8
        yield raw
        target = canaries(client, 8, "w")
        bystander.write(filled(client, 8), target.remote()).wait()
        assert target.memory == pattern(8)


@pytest.mark.parametrize("fields, reason", [
    ({"offset": 93}, "range"), ({"offset": 2**64 - 4}, "range"), ({"length": 2**32 - 1}, "range"),
    ({"lease": 2**40}, "not_found"), ({"opcode": READ}, "denied"),
    ({"opcode": FETCH_ADD, "at": 4}, "invalid"), ({"opcode": 99}, "protocol"),
    ({"opcode": RECEIVE}, "protocol"), ({"flags": 1 << 15}, "protocol"),
    ({"flags": GATHER}, "protocol"),
], ids=str)
def test_a_bad_entry_moves_nothing_and_says_why(raw, fields, reason):
    raw.post(raw.entry(**fields))
    assert raw.result() == reason
    state = raw.call("QueryEndpoint", pb.EndpointRequest(id=raw.id))
    assert (state.state, reason_name(state.failure_reason)) == (state.STATE_FAILED, reason)
    assert [event.id for event in raw.wire.call("TakeEvents").events] == [raw.id]
    assert raw.target.memory == only(PAGE)


def test_another_clients_lease_and_endpoint_are_unknown(raw, client):
    secret = filled(client, 8)
    raw.post(raw.entry(lease=secret.id), raw.entry())
    assert [raw.result(), raw.result()] == ["not_found", "flushed"]
    assert raw.target.memory == only(PAGE)
    for method in ("QueryEndpoint", "ResetEndpoint", "CloseEndpoint"):
        with pytest.raises(grpc.RpcError) as caught:
            raw.call(method, pb.EndpointRequest(id=raw.peer.id))
        assert call_reason(caught.value) == "not_found"


@pytest.mark.parametrize("tail", [0, ENTRIES + 2, 2**64 - 1])
def test_a_tail_that_makes_no_sense_ends_the_ring(raw, tail):
    raw.set_tail(tail)
    assert raw.result() == "protocol"


def test_noise_in_both_rings_and_abused_descriptors_harm_nobody(raw):
    for fd in (raw.ring_fd, raw.queue_fd):
        with pytest.raises(PermissionError):
            os.ftruncate(fd, 0)
    with pytest.raises(BrokenPipeError):
        os.write(raw.wakeup, b"x")
    os.set_blocking(raw.doorbell, True)
    # A client that always says that it waits, and never reads, fills the socket.
    for _ in range(400):
        raw.queue[WAITING] = 1
        raw.post(raw.entry())
        assert raw.result() == "ok"
    assert select.select([raw.wakeup], [], [], 0)[0]
    for memory in (raw.queue, raw.ring):
        memory[:] = random.Random(1).randbytes(len(memory))
    os.eventfd_write(raw.doorbell, 1)
    wait_until(lambda: raw.call("QueryEndpoint", pb.EndpointRequest(id=raw.id)).failure)


def test_the_library_reports_a_ring_that_its_program_has_overwritten(client):
    def rings():
        with open("/proc/thread-self/maps") as maps:
            return {int(line.split("-")[0], 16) for line in maps if "rdmareg-ring" in line}

    queue = client.queue()
    before = rings()
    victim = client.endpoint(queue=queue)
    (start,) = rings() - before
    lease = filled(client, 8)
    receive = victim.receive(lease)
    ctypes.c_uint64.from_address(start + SEND_TAIL).value = 2**40
    victim.receive(None, tag=1)

    with fails("flushed", "garbled"):
        receive.wait()
    # It is flushed if the NIC got it before the daemon looked at the other ring.
    assert [(c.tag, c.error.reason) for c in queue.wait()] in ([(1, "protocol")], [(1, "flushed")])
    lease.release()
    a, _b = pair(client, queue=queue)
    a.write(None, None).wait()
