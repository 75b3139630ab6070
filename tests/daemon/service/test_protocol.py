"""The daemon keeps to docs/protocol.md, as a stock gRPC client sees it."""

import contextlib
import fcntl
import mmap
import os
import re
import select
import signal
import struct

import grpc
import pytest

from tests.daemon.service import wire as w
from tests.daemon.service.wire import Refused, pb
from tests.support import DEADLINE, PAGE, ROOT, memfd, wait_until


def test_the_example_in_the_manual_registers_a_buffer(daemon, buffer):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/protocol.md").read_text(), re.S)
    names = {}
    exec(example, names)
    frames, result = names["register"](daemon.client_dir, buffer, PAGE)
    with frames:
        (segment,) = result.lease.placements[0].segments
        assert segment.length == PAGE
        assert daemon.totals() == {"clients": 1, "regions": 1, "leases": 1, "bytes": PAGE}
    daemon.wait_for(clients=0, regions=0)


def reopen(fd, flags):
    return os.open(f"/proc/self/fd/{fd}", flags)


def pipe_end():
    reader, writer = os.pipe()
    os.close(writer)
    return reader


@pytest.mark.parametrize("make, offset, length, access, reason, cause", [
    (lambda _: pipe_end(), 0, 1, w.READ, "descriptor", "a pipe"),
    (lambda _: os.open(__file__, os.O_RDONLY), 0, 1, w.READ, "descriptor", "ordinary file"),
    (lambda _: os.open("/dev/zero", os.O_RDWR), 0, 1, w.READ, "descriptor", "device node"),
    (lambda _: memfd(PAGE, seals=0), 0, 1, w.READ, "descriptor", "not sealed"),
    (lambda fd: reopen(fd, os.O_PATH), 0, 1, w.READ, "descriptor", "send a dma-buf"),
    (lambda fd: reopen(fd, os.O_WRONLY), 0, 1, w.READ, "denied", "not open for reading"),
    (os.dup, 0, 0, w.READ, "range", "length is 0"),
    (os.dup, 4 * PAGE - 1, 2, w.READ, "range", "past the end"),
    (os.dup, 2**64 - 1, 2, w.READ, "range", "overflows"),
    (os.dup, 0, 1, 16, "invalid", "unknown bits"),
    # The same range is in the cache with write access, which must not answer for this descriptor.
    (lambda fd: reopen(fd, os.O_RDONLY), 0, PAGE, w.WRITE, "denied", "read-only"),
    (lambda fd: reopen(fd, os.O_RDONLY), 0, PAGE, w.LOCAL_WRITE, "denied", "read-only"),
    (lambda _: memfd(PAGE, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE), 0, 1, w.ATOMIC,
     "denied", "sealed against writing"),
])
def test_a_bad_range_is_explained_and_costs_nothing(
        daemon, wire, buffer, own, make, offset, length, access, reason, cause):
    kept = wire.register(buffer, 0, PAGE, w.WRITE)
    descriptors, usage = daemon.descriptors(), wire.usage()

    with pytest.raises(Refused, match=cause) as refusal:
        wire.register(own(make(buffer)), offset, length, access)

    assert refusal.value.reason == reason
    assert (daemon.descriptors(), wire.usage()) == (descriptors, usage)
    wire.release(kept.id)


def test_read_only_memory_registers_for_reading(wire, buffer, own):
    sealed = own(memfd(PAGE, seals=fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE))
    for fd in (sealed, own(reopen(buffer, os.O_RDONLY))):
        assert wire.register(fd, 0, PAGE, local_write_if_possible=True).access == w.READ
    lease = wire.register(buffer, 0, PAGE, local_write_if_possible=True)
    assert lease.access == w.READ | w.LOCAL_WRITE


def test_a_batch_has_a_result_for_each_item(wire, buffer, own):
    first = wire.send(buffer, own(pipe_end()))
    results = wire.call("Register", ranges=[
        pb.Range(descriptor_id=first, length=PAGE),
        pb.Range(descriptor_id=first + 1, length=PAGE),
        pb.Range(descriptor_id=first, offset=PAGE, length=1, label="x" * 129),
        pb.Range(descriptor_id=first, offset=PAGE, length=1, devices=["mlx5_9"]),
        pb.Range(descriptor_id=first, offset=PAGE, length=1, sharing=9),
        pb.Range(descriptor_id=first, offset=PAGE, length=1),
    ]).results
    assert [w.reason_name(result.error.reason) for result in results] == [
        "ok", "descriptor", "invalid", "not_found", "unsupported", "ok"]

    ids = [results[0].lease.id, 2**40, results[0].lease.id]
    released = wire.call("Release", leases=ids).results
    assert [w.reason_name(result.reason) for result in released] == ["ok", "not_found", "not_found"]
    assert wire.usage()["leases"] == 1


def test_the_call_may_arrive_before_its_descriptor(daemon, connect, buffer):
    wire, observer = connect(daemon), connect(daemon)
    observer.usage()
    call = wire.start_register(None, 0, PAGE, descriptor_id=5)
    wait_until(lambda: observer.usage()["requests"] == 2, "the call to be waiting")
    wire.send(buffer, first_id=5)
    assert call.result().results[0].lease.length == PAGE


def test_a_descriptor_serves_one_call_of_one_client(daemon, connect, buffer):
    wire, other = connect(daemon), connect(daemon)
    sent = wire.send(buffer)
    with pytest.raises(Refused, match=f"no descriptor with id {sent}"):
        other.register(None, 0, PAGE, descriptor_id=sent)
    wire.register(None, 0, PAGE, descriptor_id=sent)
    with pytest.raises(Refused, match=f"no descriptor with id {sent}"):
        wire.register(None, 0, PAGE, descriptor_id=sent)


def test_a_client_cannot_release_the_lease_of_another(daemon, connect, buffer):
    wire, other = connect(daemon), connect(daemon)
    lease = wire.register(buffer, 0, PAGE)
    with pytest.raises(Refused, match="this client has no lease"):
        other.release(lease.id)
    assert daemon.totals()["leases"] == 1


@pytest.mark.parametrize("token, cause", [(None, "no rdmareg-token"), ("0" * 32, "token is wrong")])
def test_a_call_needs_the_right_token(wire, buffer, token, cause):
    lease = wire.register(buffer, 0, PAGE)
    right, wire.metadata = wire.metadata, [("rdmareg-token", token)] if token else []
    with pytest.raises(grpc.RpcError, match=cause) as refusal:
        wire.release(lease.id)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert w.call_reason(refusal.value) == "unauthenticated"
    wire.metadata = right
    wire.release(lease.id)


def test_a_token_ends_with_its_connection(daemon, wire):
    wire.frames.close()
    daemon.wait_for(clients=0)
    with pytest.raises(grpc.RpcError, match="has ended"):
        wire.usage()


def test_version_health_and_reflection_need_no_token(wire):
    version = wire.stub.GetVersion(pb.GetVersionRequest(), timeout=DEADLINE)
    assert (version.min_protocol, version.epoch) == (1, wire.epoch)
    assert version.release == (ROOT / "VERSION").read_text().strip()

    serving = b"\x08\x01"
    assert wire.channel.unary_unary("/grpc.health.v1.Health/Check")(b"", DEADLINE) == serving

    list_services = b"\x3a\x00"
    reflect = wire.channel.stream_stream(
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    (services,) = reflect(iter([list_services]), DEADLINE)
    assert b"rdmareg.v1.Registry" in services and b"rdmareg.v1.Admin" not in services


@pytest.mark.parametrize("socket_name", ["client/rpc.sock", "admin.sock"])
def test_health_can_be_watched_and_knows_only_the_whole_server(daemon, socket_name):
    serving, service_unknown, other = b"\x08\x01", b"\x08\x03", b"\x0a\x01x"
    with grpc.insecure_channel(f"unix:{daemon.runtime_dir}/{socket_name}") as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        watches = [watch(b"", DEADLINE) for _ in range(20)]  # More than the server has threads.
        assert [next(each) for each in watches] == [serving] * 20
        assert check(b"", DEADLINE) == serving
        assert next(watch(other, DEADLINE)) == service_unknown
        with pytest.raises(grpc.RpcError) as failure:
            check(other, DEADLINE)
        assert failure.value.code() == grpc.StatusCode.NOT_FOUND

        watches.pop().cancel()
        assert not any(each.done() for each in watches)
        assert daemon.stop() == 0
        assert all(each.code() != grpc.StatusCode.OK for each in watches)


def test_a_health_request_costs_neither_memory_nor_a_line_of_log(daemon):
    unknown_fields, not_utf8, service_unknown = b"\x12\x00" * 500_000, b"\x0a\x01\xff", b"\x08\x03"
    with grpc.insecure_channel(f"unix:{daemon.client_dir}/rpc.sock") as channel:
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
        wait_until(lambda: "is ready" in daemon.log(), "the log to catch up")
        log = daemon.log()
        # Parsed, the first would ask about the whole server, and take 32 MiB while it is watched.
        assert next(watch(unknown_fields, DEADLINE)) == service_unknown
        assert next(watch(not_utf8, DEADLINE)) == service_unknown
        assert daemon.log() == log


def test_the_handshake_settles_on_a_common_version(daemon):
    with w.dial(daemon.client_dir) as frames:
        frames.send(w.hello(1, 9, features=1 << 40) + b"fields of a later version")
        assert struct.unpack_from("=IIQ", frames.recv(4096)) == (w.WELCOME, 1, 0)
    with w.dial(daemon.client_dir) as frames:
        frames.send(w.hello(7, 9))
        reason, text = w.read_refusal(frames)
    assert reason == "version" and "7 to 9" in text and "1 to 1" in text


@pytest.mark.parametrize("body, code", [
    (b"\xff\xff\xff", grpc.StatusCode.INVALID_ARGUMENT),
    (b"\x0a\x00" * 1025, grpc.StatusCode.INVALID_ARGUMENT),
    (bytes(2 << 20), grpc.StatusCode.RESOURCE_EXHAUSTED),
], ids=["garbled", "too many", "too large"])
def test_a_malformed_request_fails_alone(wire, buffer, body, code):
    register = wire.channel.unary_unary("/rdmareg.v1.Registry/Register")
    with pytest.raises(grpc.RpcError) as refusal:
        register(body, DEADLINE, wire.metadata)
    assert refusal.value.code() == code
    assert wire.register(buffer, 0, PAGE).length == PAGE


def test_a_client_cannot_write_or_shrink_the_pages(wire):
    for fd in wire.pages:
        for attempt in (lambda: mmap.mmap(fd, 16), lambda: os.pwrite(fd, b"x", 4),
                        lambda: os.ftruncate(fd, 0)):
            with pytest.raises(PermissionError):
                attempt()


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_the_liveness_page_shows_the_daemons_end(daemon, wire, signum):
    assert not wire.daemon_died()
    daemon.stop(signum)
    assert wire.daemon_died()


def test_a_revocation_is_announced_on_the_page_and_the_socket(daemon, connect, buffer):
    wire, sharer, bystander = connect(daemon), connect(daemon), connect(daemon)
    leases = [client.register(buffer, 0, PAGE) for client in (wire, sharer)]
    bystander.register(buffer, PAGE, PAGE)

    daemon.ctl("revoke", "region", leases[0].placements[0].region)

    for client, lease in zip((wire, sharer), leases):
        assert client.generation() == 1
        assert struct.unpack_from("=I", client.frames.recv(4096)) == (w.NOTIFY,)
        taken = client.call("TakeEvents")
        assert [(e.kind, e.id) for e in taken.events] == [(pb.Event.KIND_LEASE_REVOKED, lease.id)]
        assert (taken.more, taken.generation) == (False, 1)
    assert bystander.generation() == 0 and not select.select([bystander.frames], [], [], 0)[0]
    assert wire.usage()["leases"] == 1


def test_a_token_serves_several_connections_and_outlasts_them(daemon, wire, buffer):
    ids = [wire.register(buffer, 0, 1 + i, w.WRITE).id for i in range(6)]
    wire.channel.close()
    while ids:
        with contextlib.ExitStack() as stack:
            for channel in [stack.enter_context(w.channel(daemon.client_dir)) for _ in range(3)]:
                reply = wire.method("Registry", "Release", channel)(
                    pb.ReleaseRequest(leases=[ids.pop()]), DEADLINE, wire.metadata)
                assert reply.results[0].reason == 0
    assert daemon.totals() == {"clients": 1, "regions": 0, "leases": 0, "bytes": 0}
