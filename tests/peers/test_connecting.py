"""Addresses, secrets, strangers, and peers that die or restart."""

import contextlib
import os
import random
import signal
import socket

import pytest

from tests.peers.support import MIB, SECRET, connect, joined, refused, wait_for_event
from tests.support import DEADLINE, pattern, wait_until

SERVE = """
    client = rdmareg.connect()
    pool = client.allocate(4 << 20, "rw")
    server = client.listen(address, secret=secret)
    server.offer("pool", pool)
    server.address
"""


@pytest.fixture
def client(daemons, monkeypatch):
    monkeypatch.delenv("RDMAREG_SECRET_FILE", raising=False)
    with connect(daemons[0]) as client:
        yield client


def port_of(server):
    return int(server.address.rpartition(":")[2])


def stranger(server):
    return socket.create_connection(("127.0.0.1", port_of(server)), DEADLINE)


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while more := connection.recv(4096):
            received += more
    return received


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_by_name_and_by_either_family(client, host):
    if host == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this host has no IPv6 loopback")
    server = client.listen(f"{host}:0")
    for address in server.address, f"{host}:{port_of(server)}":
        client.dial(address).notify(address.encode())
        assert server.next_notice().data == address.encode()


@pytest.mark.parametrize("address", [
    "127.0.0.1", "127.0.0.1:", "127.0.0.1:70000", "127.0.0.1:http", "::1:7000", "[::1]",
    "tcp://127.0.0.1:7000", ""])
def test_a_bad_address_is_told_the_right_form(client, address):
    for call in client.listen, client.dial:
        with refused("invalid", "host:7000"):
            call(address, secret=SECRET)


def test_a_port_in_use_and_one_with_no_server(client):
    with client.listen("127.0.0.1:0") as server, refused("exists", "in use"):
        client.listen(server.address)
    with refused("peer", "check that a server listens"):
        client.dial(server.address)


def test_a_dial_can_wait_for_its_server(daemons, client, spawn):
    with client.listen("127.0.0.1:0") as unused:
        address = unused.address
    spawn(daemons[0]).start(SERVE, address=address, secret=SECRET)
    client.dial(address, secret=SECRET, retry=DEADLINE).notify(b"found")


def test_beyond_loopback_it_needs_a_secret(client):
    with refused("denied", "RDMAREG_SECRET_FILE.*insecure"):
        client.listen("0.0.0.0:0")


@pytest.mark.parametrize("ours, theirs", [(SECRET, b"another"), (SECRET, None), (None, SECRET)])
def test_a_wrong_secret_is_denied(client, ours, theirs):
    server = client.listen("127.0.0.1:0", secret=ours)
    with refused("denied", "same secret"):
        client.dial(server.address, secret=theirs)
    client.dial(server.address, secret=ours).notify(b"still serving")


def test_a_secret_file_as_people_save_it(client, tmp_path, monkeypatch):
    server = client.listen("127.0.0.1:0", secret=SECRET.decode())
    monkeypatch.setenv("RDMAREG_SECRET_FILE", str(tmp_path / "secret"))
    with refused("invalid", "RDMAREG_SECRET_FILE names: No such file"):
        client.dial(server.address)
    for saved in SECRET, SECRET + b"\n", b"\xef\xbb\xbf" + SECRET + b" \r\n":
        (tmp_path / "secret").write_bytes(saved)
        client.dial(server.address).close()
    (tmp_path / "secret").write_bytes(b"\n")
    with refused("invalid", "empty"):
        client.listen("127.0.0.1:0")


def test_strangers_learn_nothing_and_hold_little(client):
    server = client.listen("127.0.0.1:0", secret=SECRET)
    hello = b"rdmapeer\1\0\0\0" + random.Random(1).randbytes(32)
    for sent, answer in [(b"GET / HTTP/1.1\r\n\r\n", 0), (hello.replace(b"\1", b"\0", 1), 44),
                         (hello + b"\xff" * 4, 48), (hello + b"\x20\0\0\0" + bytes(32), 48)]:
        with stranger(server) as connection:
            connection.sendall(sent)
            assert len(read_to_end(connection)) == answer  # At most a public key and a refusal.

    before = len(os.listdir("/proc/self/fd"))
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(stranger(server)) for _ in range(300)]
        for index, connection in enumerate(crowd):
            connection.sendall(hello if index < 100 else hello[:20])
        with client.dial(server.address, secret=SECRET, retry=DEADLINE) as peer:
            peer.notify(b"through the crowd")
        assert len(os.listdir("/proc/self/fd")) - before - len(crowd) <= 64 + 10
        read_to_end(crowd[-1])  # Its time for the handshake runs out.


def test_a_dial_to_another_kind_of_server(client):
    with socket.create_server(("127.0.0.1", 0)) as other, refused("protocol", "peer protocol"):
        if os.fork() == 0:
            connection = other.accept()[0]
            connection.sendall(b"SSH-2.0-OpenSSH\r\n")
            read_to_end(connection)
            os._exit(0)
        try:
            client.dial(f"127.0.0.1:{other.getsockname()[1]}")
        finally:
            os.wait()


def test_hundreds_of_peers_share_one_thread(start_daemon):
    def threads():
        return len(os.listdir("/proc/self/task"))

    alone = threads()
    with connect(start_daemon()) as client:
        assert threads() <= alone
        pool, source = client.allocate(200, "w"), client.register(bytes(range(200)))
        server = client.listen("127.0.0.1:0", secret=SECRET)
        server.offer("pool", pool)
        peers = [client.dial(server.address, secret=SECRET) for _ in range(100)]
        for index, peer in enumerate(peers):
            peer.write((source, 2 * index, 2), peer.lookup("pool"), 2 * index, b"").wait()
        assert pool.memory == bytes(range(200))
        assert len({server.next_notice().peer for _ in peers}) == len(peers)
        wait_until(lambda: threads() <= alone + 1, "the workers to end")
    wait_until(lambda: threads() <= alone, "the service thread to end")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_server_is_reported_and_found_again(daemons, kind, client, spawn, signum):
    theirs = daemons[kind == "tcp"]
    first = spawn(theirs)
    address = first.run(SERVE, address="127.0.0.1:0", secret=SECRET)
    peer = client.dial(address, secret=SECRET)
    old, source = peer.lookup("pool"), client.register(pattern(4 * MIB))
    os.kill(first.pid, signum)
    with refused("peer", address):
        peer.write(source, old, notice=b"lost").wait()
    assert wait_for_event(client, "peer_lost").id == peer.id
    first.kill()

    second = spawn(theirs)
    second.run(SERVE, address=address, secret=SECRET)
    wait_for_event(client, "peer_connected")
    with refused("stale", "restarted"):
        peer.write(source, old)
    peer.write(source, peer.lookup("pool"), notice=b"found").wait()
    assert second.run("server.next_notice().data") == b"found"
    assert second.run("bytes(pool.memory)") == pattern(4 * MIB)


def test_a_server_that_was_stopped_drops_the_bytes_of_failed_writes(daemons, client, spawn):
    other = spawn(daemons[1])
    peer = client.dial(other.run(SERVE, address="127.0.0.1:0", secret=SECRET), secret=SECRET)
    remote = peer.lookup("pool")
    os.kill(other.pid, signal.SIGSTOP)
    os.waitpid(other.pid, os.WUNTRACED)
    with refused("peer"):
        peer.write(client.register(b"late"), remote).wait()
    os.kill(other.pid, signal.SIGCONT)
    wait_for_event(client, "peer_connected")
    assert other.run("bytes(pool.memory[:4])") == bytes(4)


def test_a_server_hears_of_a_dialler_that_dies_but_not_of_one_that_leaves(daemons, client, spawn):
    server, other = client.listen("127.0.0.1:0"), spawn(daemons[0])
    other.run("client = rdmareg.connect(); client.dial(address).close()", address=server.address)
    other.run("peer = client.dial(address); peer.notify(b'')")
    assert [event for event in client.process_events() if event.kind == "peer_lost"] == []
    other.kill()
    assert server.next_notice().peer in wait_for_event(client, "peer_lost").message


@pytest.mark.parametrize("side", [0, 1])
def test_transfers_and_remotes_outlast_a_daemons_restart(start_daemon, kind, side):
    near = start_daemon()
    both = near, start_daemon() if kind == "tcp" else near
    with joined(*both) as pair:
        pool, remote = pair.offer(8 * MIB)
        source = pair.source(pattern(8 * MIB))
        writes = [pair.peer.write(source, remote, notice=b"%d" % index) for index in range(20)]
        both[side].restart()
        for write in writes:
            write.wait()
        source.memory[:] = pattern(8 * MIB, 2)
        pair.peer.write(source, remote).wait()
        assert pool.memory == source.memory
        assert pair.notices() == [b"%d" % index for index in range(20)]
        assert pair.moved(kind) == 21 * 8 * MIB


def test_a_forked_child_disturbs_nothing(pair):
    pool, remote = pair.offer(100)
    if (child := os.fork()) == 0:
        try:
            with refused("forked"):
                pair.peer.notify(b"from the child")
            pair.peer.close()
            pair.server.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    pair.peer.write(pair.source(pattern(100)), remote, notice=b"from the parent").wait()
    assert (pair.notices(), pool.memory) == ([b"from the parent"], pattern(100))


def test_closing_a_client_with_live_peers_is_no_refusal_in_the_audit_log(start_daemon):
    daemon = start_daemon()
    for _ in range(10):
        with connect(daemon) as client:
            server = client.listen("127.0.0.1:0")
            server.offer("pool", client.allocate(8), "w")
            peer = client.dial(server.address)
            peer.write(client.allocate(8), peer.lookup("pool")).wait()
    daemon.wait_for(clients=0)
    assert "event=refusal" not in daemon.log()
