"""Whatever tenant red does, it meets a limit, and tenant blue is served throughout."""

import contextlib
import ctypes
import os
import random
import resource
import socket
import struct
import time

import grpc
import pytest

from tests.client.helpers import stopped
from tests.daemon.service import wire as w
from tests.daemon.service.wire import Refused, pb
from tests.support import PAGE, memfd, wait_until

POLICY = """
[tenants.red]
directory = true
limits = { clients = 8, connections = 8, requests = 4, descriptors = 300 }

[tenants.blue]
directory = true
"""


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(POLICY)


@pytest.fixture
def red_dir(daemon):
    return daemon.runtime_dir / "tenants/red"


@pytest.fixture
def red(daemon, connect):
    return connect(daemon, "red")


@pytest.fixture(autouse=True)
def check_blue(daemon, connect, buffer):
    """Checks that blue can connect and register. Its first lease must last the whole test."""
    blue = connect(daemon, "blue")
    kept = blue.register(buffer, 0, PAGE, w.WRITE)

    def check():
        with contextlib.closing(w.WireClient(daemon.runtime_dir / "tenants/blue")) as newcomer:
            newcomer.release(newcomer.register(buffer, PAGE, PAGE).id)

    yield check
    check()
    assert blue.generation() == 0
    blue.release(kept.id)


@pytest.fixture
def lingering(cleanup):
    """Makes sockets whose last close blocks, until lingering.free() or the end of the test."""
    server = cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=64))
    server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)

    def make():
        sender = socket.create_connection(server.getsockname())
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
        with contextlib.suppress(BlockingIOError):
            while True:
                sender.send(bytes(65536), socket.MSG_DONTWAIT)
        return sender

    make.free = server.close
    return make


@pytest.fixture
def unanswered(cleanup, tmp_path):
    """A descriptor in a FUSE file system whose server says nothing, and that server."""
    libc = ctypes.CDLL(None, use_errno=True)
    try:
        server = cleanup.enter_context(open("/dev/fuse", "r+b", buffering=0))
        options = f"fd={server.fileno()},rootmode=40000,user_id=0,group_id=0,allow_other"
        if libc.mount(b"silent", bytes(tmp_path), b"fuse", 0, options.encode()) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    except OSError as error:
        pytest.skip(f"cannot mount a FUSE file system: {error}")
    fd = os.open(tmp_path, os.O_PATH)
    cleanup.callback(os.close, fd)
    detach = 2
    assert libc.umount2(bytes(tmp_path), detach) == 0
    return fd, server


def test_a_flood_of_connections_is_refused_at_the_quota(red_dir, cleanup, check_blue):
    silent = [cleanup.enter_context(w.dial(red_dir)) for _ in range(200)]
    for frames in silent[8:]:
        reason, text = w.read_refusal(frames)
        assert reason == "quota" and "`clients` limit of 8" in text

    streams = [cleanup.enter_context(w.dial(red_dir, "rpc.sock")) for _ in range(200)]
    assert [bool(stream.recv(4096)) for stream in streams] == [True] * 8 + [False] * 192
    check_blue()


def test_silence_ends_the_connection(red_dir):
    with w.dial(red_dir) as frames:
        assert w.read_refusal(frames)[0] == "timeout"


def test_a_flood_of_calls_is_refused_at_the_quota(red, check_blue, buffer):
    # Each waits for a descriptor that never comes.
    calls = [red.start_register(None, 0, 1, descriptor_id=1000 + i) for i in range(30)]
    check_blue()
    refused = [call.exception() for call in calls if call.exception()]
    assert refused and len(refused) <= 26
    assert {w.call_reason(error) for error in refused} == {"quota"}


def test_the_quota_on_calls_never_refuses_a_sequence(start_daemon, connect, buffer):
    wire = connect(start_daemon("[defaults]\nlimits = { requests = 1, descriptors = 1 }"))
    for _ in range(300):
        wire.release(wire.register(buffer, 0, PAGE).id)
    assert wire.usage()["leases"] == 0


@pytest.mark.parametrize("frame", [
    b"", b"\x04", bytes(5000), struct.pack("=II", 99, 0), w.hello(),
    struct.pack("=IIQ", w.DESCRIPTORS, 3, 1), struct.pack("=II", w.CREDIT, 1),
    random.Random(0).randbytes(64),
], ids=["empty", "short", "oversized", "unknown", "hello again", "count", "credit", "noise"])
def test_a_bad_frame_ends_that_client(daemon, red, buffer, frame):
    red.register(buffer, 0, PAGE)
    red.frames.send(frame)
    assert w.read_refusal(red.frames)[0] == "protocol"
    daemon.wait_for(clients=1, regions=1)


@pytest.mark.parametrize("frame", [w.hello(), b"", struct.pack("=IIQ", w.DESCRIPTORS, 1, 1)])
def test_253_unasked_descriptors_are_all_closed(daemon, red, buffer, frame):
    before = daemon.descriptors()
    socket.send_fds(red.frames, [frame], [buffer] * 253)
    assert w.read_refusal(red.frames)[0] == "protocol"
    wait_until(lambda: daemon.descriptors() <= before, "the descriptors to close")


def test_an_id_that_is_in_use_ends_that_client(red, buffer):
    red.send(buffer, first_id=3)
    red.send(buffer, buffer, first_id=2)
    assert w.read_refusal(red.frames)[0] == "protocol"


def test_unclaimed_descriptors_are_bounded(daemon, connect, red, buffer):
    for _ in range(80):
        red.send(*[buffer] * 5)
        red.register(buffer, 0, PAGE)
    wait_until(lambda: red.usage()["descriptors"] <= red.window, "the oldest to be dropped")

    # The tenant's quota is nearly gone, and its second client is told so.
    second = connect(daemon, "red")
    last = second.send(*[buffer] * 100) + 99
    with pytest.raises(Refused, match="`descriptors` limit of 300"):
        second.register(None, 0, PAGE, descriptor_id=last)


def test_a_client_that_never_reads_stays_charged_and_stalls_nobody(daemon, red_dir, red, cleanup):
    deaf = cleanup.enter_context(w.dial(red_dir))
    deaf.send(w.hello())
    daemon.wait_for(clients=3)
    deaf.shutdown(socket.SHUT_RDWR)  # Welcome's descriptors are still in flight.
    daemon.wait_for(clients=2)
    assert red.usage()["clients"] == 2
    deaf.close()
    wait_until(lambda: red.usage()["clients"] == 1, "the connection to be refunded")


def http2_frame(kind, flags, stream, payload=b""):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


def http2_call(stream):
    fields = {b":method": b"POST", b":scheme": b"http", b":authority": b"localhost",
              b":path": b"/rdmareg.v1.Registry/GetVersion", b"te": b"trailers",
              b"content-type": b"application/grpc"}
    return http2_frame(1, 4, stream, b"".join(
        bytes([0, len(name)]) + name + bytes([len(value)]) + value
        for name, value in fields.items()))


PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + http2_frame(4, 0, 0)
ACKNOWLEDGE = http2_frame(4, 1, 0)


@pytest.mark.parametrize("opening, repeated, limit", [
    (b"", lambda i: http2_call(i) + http2_frame(0, 1, i, bytes(5)), "before the settings"),
    (ACKNOWLEDGE, lambda i: http2_call(i) + http2_frame(3, 0, i, bytes(4)), "cancelled at once"),
    (ACKNOWLEDGE + http2_call(1) + http2_frame(0, 0, 1, b"\0\x7f\xff\xff\xff"),
     lambda _: http2_frame(0, 0, 1, bytes(16384)), "unfinished requests"),
    (ACKNOWLEDGE + http2_frame(1, 0, 1, b"\0\1x\x7f\xff\xff\xff\x7f"),
     lambda _: http2_frame(9, 0, 1, bytes(1000)), "headers are over"),
], ids=["calls never read", "calls cancelled", "an endless request", "endless headers"])
def test_a_flood_without_a_token_ends_its_connection(daemon, red_dir, opening, repeated, limit):
    def flood():
        with w.dial(red_dir, "rpc.sock") as stream, pytest.raises(ConnectionError):
            stream.sendall(PREFACE + opening)
            for i in range(1, 20000, 2):
                stream.sendall(repeated(i))
                time.sleep(0.0001)
        return limit in daemon.log()

    # A flood that outruns HTTP/2's flow control is ended by gRPC, before it meets our limit.
    wait_until(flood, "the refusal to be audited")


@pytest.mark.parametrize("repeats", [100, 200])
@pytest.mark.parametrize("flags, prefix", [(4, b""), (0x24, bytes(5)), (0xc, b"\0")],
                         ids=["plain", "priority", "padded"])
def test_a_bad_header_in_a_large_set_is_survived(daemon, red_dir, repeats, flags, prefix):
    """gRPC aborts if it finds such a set over its limit, which lies between these two sizes."""
    stored = b"\x40\1x\x7e" + b"y" * 126  # Each byte 0xbe repeats it.
    headers = prefix + b"\0\2te\1x" + stored + b"\xbe" * repeats
    ping = b"any text"
    with w.dial(red_dir, "rpc.sock") as stream:
        stream.sendall(PREFACE + ACKNOWLEDGE + http2_frame(1, flags, 1, headers)
                       + http2_frame(6, 0, 0, ping))
        answer = b""
        while ping not in answer and (more := stream.recv(4096)):
            answer += more
    refused = repeats == 200 or flags == 0xc
    assert (ping not in answer) == refused
    if refused:
        wait_until(lambda: "headers are over" in daemon.log(), "the refusal to be audited")


def test_messages_larger_than_a_sockets_buffer_arrive_whole(red, buffer):
    names = [f"{i:04}" * 150 for i in range(1024)]
    calls = [red.start("Register", ranges=[
        pb.Range(descriptor_id=sent, length=1, devices=[name]) for name in names])
        for sent in [red.send(buffer) for _ in range(3)]]
    for call in calls:
        for name, result in zip(names, call.result().results, strict=True):
            assert name in result.error.message


def test_descriptors_that_block_on_close_hold_up_only_their_tenant(daemon, red, lingering, buffer,
                                                                   check_blue):
    region = red.register(buffer, 0, PAGE).placements[0].region
    with stopped(daemon):
        for sent in range(10, 14):
            with lingering() as trap:
                red.send(trap.fileno(), first_id=sent)
    calls = [red.start_register(None, 0, 1, descriptor_id=sent) for sent in range(10, 14)]
    check_blue()
    daemon.ctl("revoke", "region", region)
    assert not any(call.done() for call in calls)

    lingering.free()
    for call in calls:
        assert "a socket" in call.result().results[0].error.message


def test_descriptors_that_block_on_fstat_hold_up_only_their_tenant(daemon, red, unanswered, buffer,
                                                                   check_blue):
    trap, server = unanswered
    region = red.register(buffer, 0, PAGE).placements[0].region
    calls = [red.start_register(trap, 0, 1) for _ in range(4)]
    for _ in range(5):
        check_blue()
    daemon.ctl("revoke", "region", region)
    assert not any(call.done() for call in calls)

    server.close()
    for call in calls:
        assert "cannot examine the descriptor" in call.result().results[0].error.message


@pytest.mark.parametrize("name", ["fd.sock", "rpc.sock"])
def test_blocking_descriptors_stall_no_shared_thread(daemon, red_dir, lingering, check_blue, name):
    # Eight connections are served, and so stick all of red's workers. The rest are refused.
    with stopped(daemon):
        for _ in range(12):
            with w.dial(red_dir, name) as connection:
                for _ in range(2):  # The daemon reads the first, and closes on the second.
                    with lingering() as trap:
                        socket.send_fds(connection, [b"PRI "], [trap.fileno()])
    for _ in range(20):
        check_blue()
    lingering.free()


def test_a_descriptor_sent_out_of_band_ends_the_connection(daemon, red_dir, buffer):
    with w.dial(red_dir, "rpc.sock") as stream:
        assert stream.recv(4096)
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", buffer))
        stream.sendmsg([b"P"], [rights], socket.MSG_OOB)
        wait_until(lambda: "descriptors came on rpc.sock" in daemon.log(), "the refusal")


def test_a_punched_memfd_harms_nothing(daemon, red, own):
    fd = own(memfd(4 * PAGE, b"x" * 4 * PAGE))
    lease = red.register(fd, 0, 4 * PAGE, w.WRITE)
    punch_hole_and_keep_size = 3
    assert ctypes.CDLL(None).fallocate(
        fd, punch_hole_and_keep_size, ctypes.c_int64(0), ctypes.c_int64(4 * PAGE)) == 0
    again = red.register(fd, 0, 4 * PAGE, w.WRITE, sharing=pb.Range.SHARING_EXCLUSIVE)
    assert red.usage()["host_bytes"] == 8 * PAGE  # The old pages, and the new ones.
    red.release(lease.id)
    red.release(again.id)
    assert red.usage()["host_bytes"] == 0


def test_a_huge_sparse_memfd_is_charged_for_what_is_asked(red, own):
    fd = own(memfd(1 << 60))
    with pytest.raises(Refused, match="limit of") as refusal:
        red.register(fd, 0, 1 << 60)
    assert refusal.value.reason == "quota"
    red.register(fd, (1 << 60) - PAGE, PAGE)
    assert red.usage()["bytes"] == PAGE


def test_death_at_any_point_of_a_call_leaves_nothing(daemon, red_dir, buffer):
    chance = random.Random(1)
    for _ in range(60):
        with contextlib.closing(w.WireClient(red_dir)) as doomed:
            doomed.usage()  # grpcio leaves a socket open if it is closed while it connects.
            sent = doomed.send(buffer)
            call = doomed.start("Register", ranges=[
                pb.Range(descriptor_id=sent, offset=i, length=1) for i in range(1000)])
            with contextlib.suppress(grpc.FutureTimeoutError):
                call.result(timeout=chance.random() * 0.02)
        daemon.wait_for(clients=1)
    daemon.wait_for(regions=1, leases=1, bytes=PAGE)


def test_a_killed_clients_thousand_regions_go_with_it(daemon, spawn, red_dir):
    victim = spawn(env={"RDMAREG_DIR": red_dir})
    victim.run("""
        client, fd = rdmareg.connect(), memfd(1000 * PAGE)
        leases = [client.register_fd(fd, i * PAGE, PAGE, access="w") for i in range(1000)]
    """)
    assert daemon.totals()["regions"] == 1001
    victim.kill()
    # A client is listed until all that it held is gone, so no sweep can be what frees them.
    daemon.wait_for(clients=1)
    assert daemon.totals()["regions"] == 1


@pytest.mark.uninstrumented  # Without a spare descriptor, UBSan takes every vptr for invalid.
def test_the_daemon_survives_running_out_of_descriptors(daemon, red, red_dir, buffer):
    red.usage()
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with pytest.raises(Refused, match="out of descriptors"):
        red.register(buffer, 0, PAGE)
    with w.dial(red_dir) as waiting:
        waiting.send(w.hello())
        wait_until(lambda: "cannot accept" in daemon.log(), "the shortage to be logged")
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
        assert struct.unpack_from("=I", waiting.recv(4096)) == (w.WELCOME,)
    assert red.register(buffer, 0, PAGE).length == PAGE
