"""Giving something back is never refused or forgotten."""

import os
import struct

import grpc
import pytest

from tests.daemon.service import wire as w
from tests.support import DEADLINE, PAGE, memfd, wait_until

from proto import endpoints_pb2, names_pb2  # Made by importing `wire`.

WORKERS = 8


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


def create_name(wire, name):
    """Returns a function that commits it."""
    fd = memfd(PAGE)
    first = names_pb2.NewNamePart(part=names_pb2.NamePart(length=PAGE), buffer_id=wire.send(fd))
    os.close(fd)
    grant = wire.invoke("Names", "CreateName", names_pb2.CreateNameRequest(name=name, first=first))

    def commit():
        wire.invoke("Names", "CommitName",
                    names_pb2.CommitNameRequest(name=name, version=grant.name.version))
        wire.release(grant.lease.id)

    return commit


def start_open(wire, name, channel=None):
    request = names_pb2.OpenNameRequest(name=name, wait_ms=DEADLINE * 1000, keys_only=True)
    return wire.method("Names", "OpenName", channel).future(request, metadata=wire.metadata)


def test_all_can_be_given_back_with_no_quota_and_no_worker_left(start_daemon, connect, buffer,
                                                                tmp_path):
    daemon = start_daemon(f"[defaults]\nlimits.requests = {WORKERS}",
                          devices=[f"soft:faults={tmp_path}"])
    wire, leaving = connect(daemon, features=w.RELEASE_FRAMES), connect(daemon)
    by_call, by_frame = (wire.register(buffer, 0, size, w.WRITE).id for size in (1, 2))
    leaving.register(buffer, 0, 3, w.WRITE)
    create_name(wire, "weights")()
    queue = wire.invoke("Endpoints", "CreateQueue", endpoints_pb2.CreateQueueRequest()).id
    endpoint = wire.invoke("Endpoints", "CreateEndpoint",
                           endpoints_pb2.CreateEndpointRequest()).endpoint.id
    kept = names_pb2.KeptEndpointRequest(name="weights", endpoint=endpoint)
    wire.invoke("Names", "KeepEndpoint", kept)

    (tmp_path / "hang_register").touch()
    hung = [wire.start_register(buffer, PAGE, 1 + i, w.WRITE) for i in range(WORKERS)]
    daemon.wait_for(regions=4 + WORKERS)
    with pytest.raises(grpc.RpcError, match="`requests` limit"):
        wire.call("Describe")
    daemon.ctl("drain", "tenant", f"uid:{os.getuid()}")

    wire.release(by_call)
    wire.send_release(by_frame)
    wait_until(lambda: wire.released() == 1)
    wire.call("TakeEvents")
    wire.invoke("Names", "DropEndpoint", kept)
    for method in ("ResetEndpoint", "CloseEndpoint"):
        wire.invoke("Endpoints", method, endpoints_pb2.EndpointRequest(id=endpoint))
    wire.invoke("Endpoints", "CloseQueue", endpoints_pb2.CloseQueueRequest(id=queue))
    wire.invoke("Names", "RemoveName", names_pb2.NameRequest(name="weights"))
    leaving.close()
    daemon.wait_for(clients=1, regions=WORKERS, names=0, endpoints=0)
    assert not any(call.done() for call in hung)
    (tmp_path / "hang_register").unlink()


def test_releases_outside_the_quota_are_bounded(start_daemon, connect, cleanup, buffer, tmp_path):
    daemon = start_daemon("[defaults]\nlimits.requests = 2", devices=[f"soft:faults={tmp_path}"])
    wire = connect(daemon)
    ids = [wire.register(buffer, 0, 1 + i, w.WRITE).id for i in range(140)]
    channels = [cleanup.enter_context(w.channel(daemon.client_dir)) for _ in range(5)]
    (tmp_path / "hang_deregister").touch()
    calls = [wire.method("Registry", "Release", channels[i % 5]).future(
        w.pb.ReleaseRequest(leases=[lease]), metadata=wire.metadata) for i, lease in enumerate(ids)]
    wait_until(lambda: sum(call.done() for call in calls) == 140 - 128 - 2)
    (tmp_path / "hang_deregister").unlink()
    assert [w.call_reason(call.exception()) for call in calls if call.exception()] == ["quota"] * 10


def test_waiting_opens_keep_nothing_from_the_commit(start_daemon, connect):
    daemon = start_daemon("[defaults]\nlimits.requests = 1")
    writer, reader = connect(daemon), connect(daemon)
    commit = create_name(writer, "weights")
    waits = [start_open(reader, "weights") for _ in range(3 * WORKERS)]
    assert reader.usage()["requests"] == 1
    commit()
    assert {wait.result().lease.length for wait in waits} == {PAGE}
    writer.invoke("Names", "RemoveName", names_pb2.NameRequest(name="weights"))


def test_waiting_opens_are_bounded_and_a_cancelled_one_leaves_nothing(daemon, wire, cleanup):
    channels = [cleanup.enter_context(w.channel(daemon.client_dir)) for _ in range(5)]
    waits = [start_open(wire, "weights", channels[i % 5]) for i in range(130)]
    wait_until(lambda: sum(wait.done() for wait in waits) == 2)
    assert [w.call_reason(wait.exception()) for wait in waits if wait.done()] == ["busy"] * 2

    for wait in waits:
        wait.cancel()
    wait_until(lambda: "reason=cancelled" in daemon.log())
    for channel in channels:  # Each answers only once it has seen the cancellations.
        wire.method("Registry", "GetVersion", channel)(w.pb.GetVersionRequest())
    create_name(wire, "weights")()
    assert start_open(wire, "weights").result().name.leases == 1
    wire.invoke("Names", "RemoveName", names_pb2.NameRequest(name="weights"))
