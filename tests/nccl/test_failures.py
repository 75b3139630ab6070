"""Each failure reaches NCCL as an error with its cause, and none leaves a rank waiting."""

import contextlib
import signal
import subprocess
import time

import pytest

from tests.nccl.support import (
    IMPATIENT, INVALID_USAGE, MIB, REMOTE_ERROR, SYSTEM_ERROR, check_transfer, contents,
    each_memory, fails, join, on_rxe_too, rxe_too, stopped)
from tests.support import MACHINE, pattern, wait_until

PEER_LEFT = "the peer has exited, failed or .* that rank's log"


@pytest.mark.parametrize("version", [8, rxe_too(10)])
def test_without_a_daemon_it_says_so_and_starts_once_there_is_one(daemon, rank, version):
    daemon.stop()
    process = rank(daemon, version, init=False)
    # NCCL 2.28 crashes if `init` itself fails.
    process.run("net._call('init', net._logger, *net._new(None))")
    with fails(SYSTEM_ERROR, r"rdmaregd.*\[unavailable\]"):
        process.run("net.devices()")
    daemon.start()
    assert len(process.run("net.init(); net.devices()")) == 1


@pytest.mark.parametrize("short", ["sender", rxe_too("receiver")])
def test_a_full_endpoint_quota_fails_both_sides(start_daemon, rank, short):
    full = start_daemon("[defaults]\nlimits.endpoints = 1")
    limited, other = rank(full), rank(start_daemon())
    limited.run("import rdmareg; held = rdmareg.connect().endpoint()")
    sender, receiver = (limited, other) if short == "sender" else (other, limited)
    handle = receiver.run("listener, handle = net.listen(); handle")
    sender.start("until(lambda: net.connect(handle))", handle=handle)
    receiver.start("until(lambda: net.accept(listener))")
    with fails(SYSTEM_ERROR, r"endpoints.*\[quota\]"):
        limited.result()
    with fails(REMOTE_ERROR, PEER_LEFT):
        other.result()


@each_memory
def test_a_full_byte_quota_fails_only_that_registration(start_daemon, rank, on_gpu):
    daemon = start_daemon('[defaults]\nlimits.bytes = "4MiB"')
    sender, receiver = rank(daemon), rank(daemon)
    join(sender, receiver, on_gpu=on_gpu)
    with fails(SYSTEM_ERROR, r"cannot register 8388608 bytes.*\[quota\]"):
        receiver.run("net.register(comm, Memory(8 << 20, on_gpu))")
    check_transfer(sender, receiver)


def revoke(daemon, process, label):
    (region,) = (each for each in daemon.json("regions")["regions"] if any(
        (holder["pid"], holder["label"]) == (process.pid, label) for holder in each["holders"]))
    daemon.ctl("revoke", "region", region["id"])


@pytest.mark.parametrize("on_gpu", [False, rxe_too(True)])
def test_a_revoked_receive_buffer_takes_no_more_bytes(ranks, daemons, on_gpu):
    sender, receiver = ranks()
    join(sender, receiver, on_gpu=on_gpu)
    check_transfer(sender, receiver)
    receiver.run("request = end.receive((4096, 100))")
    revoke(daemons[1], receiver, "NCCL GPU buffer" if on_gpu else "NCCL staging")
    with fails(REMOTE_ERROR, r"\[remote_access\]"):
        sender.run("end.wait(until(lambda: end.send(0, 100)))")
    with fails(SYSTEM_ERROR, r"\[revoked\]"):
        receiver.run("end.wait(request)")
    assert contents(receiver)[4096:4196] == bytes(100)


@pytest.mark.parametrize("label", ["NCCL staging", rxe_too("NCCL offers")])
def test_a_revocation_at_the_sender_fails_both_sides(ranks, daemons, label):
    sender, receiver = ranks()
    join(sender, receiver)
    check_transfer(sender, receiver)
    revoke(daemons[0], sender, label)
    receiver.run("request = end.receive((0, 100))")
    with fails(SYSTEM_ERROR, r"\[revoked\]"):
        sender.run("end.wait(until(lambda: end.send(0, 100)))")
    with fails(REMOTE_ERROR, r"\[peer\]"):
        receiver.run("end.wait(request)")


def test_a_sender_that_waits_for_a_dead_receiver_fails(ranks):
    sender, receiver = ranks()
    join(sender, receiver)
    sender.start("until(lambda: end.send(0, 8))")
    receiver.kill()
    with fails(REMOTE_ERROR, f"cannot send to 127.0.0.1 on .*{PEER_LEFT}"):
        sender.result()


@on_rxe_too
def test_a_peer_that_vanishes_without_closing_its_socket_is_noticed(ranks, daemons):
    sender, receiver = ranks(**IMPATIENT)
    join(sender, receiver)
    receiver.run("request = end.receive((0, 8)); unanswered = end.receive((8, 8))")
    sender.run("end.run(end.send, [(0, 8)], 1)")
    (client,) = (each for each in daemons[0].json("clients")["clients"]
                 if each["pid"] == sender.pid)
    with stopped(sender):
        daemons[0].ctl("revoke", "client", client["id"])
        with fails(REMOTE_ERROR, "did not answer"):
            receiver.run("end.wait(unanswered)")


def test_a_peer_that_dies_before_the_handshake_fails_the_connect(ranks):
    sender, receiver = ranks()
    handle = receiver.run("net.listen()[1]")
    receiver.kill()
    with fails(REMOTE_ERROR, "cannot reach 127.0.0.1:.*NCCL_SOCKET_IFNAME"):
        sender.run("until(lambda: net.connect(handle))", handle=handle)


@pytest.mark.parametrize("signum", [rxe_too(signal.SIGKILL), signal.SIGTERM])
def test_a_restart_fails_the_old_connections_and_new_ones_work(ranks, daemons, signum):
    sender, receiver = ranks()
    join(sender, receiver)
    check_transfer(sender, receiver)
    receiver.run("request = end.receive((0, 8))")
    for daemon in set(daemons):
        daemon.restart(signum)
    for process, call in [(sender, "end.wait(until(lambda: end.send(0, 8)))"),
                          (receiver, "end.wait(until(lambda: end.receive((8, 8))))"),
                          (receiver, "end.wait(request)")]:
        with fails(SYSTEM_ERROR, r"restart the job.*\[unavailable\]"):
            process.run(call)
    for process in sender, receiver:
        process.run("end.deregister(); end.close()")
    join(sender, receiver)
    check_transfer(sender, receiver)


def test_a_message_that_outgrows_its_receive_is_refused(ranks):
    sender, receiver = ranks()
    join(sender, receiver, on_gpu=True)
    receiver.run("request = end.receive((0, 100))")
    with fails(INVALID_USAGE, "101 bytes met a receive of 100"):
        sender.run("until(lambda: end.send(0, 101))")
    with fails(REMOTE_ERROR, PEER_LEFT):
        receiver.run("end.wait(request)")
    assert contents(receiver) == bytes(MIB)


def test_bad_arguments_leave_the_connection_working(ranks):
    sender, receiver = ranks()
    join(sender, receiver)
    for process, call, text in [
            (sender, f"end.send({MIB - 4}, 5)", "outside its registered buffer"),
            (receiver, "end.receive((-1, 5))", "outside its registered buffer"),
            (receiver, "end.receive(*[(0, 8)] * 9)", "give 1 to 8"),
            (receiver, "net.listen(device=1)", "no device 1"),
            (sender, "net.connect(bytes(128))", "not from this version")]:
        with fails(INVALID_USAGE, text):
            process.run(call)
    check_transfer(sender, receiver)


@contextlib.contextmanager
def losing_packets():
    """Sends the guest's packets to a MAC address that nobody has, as if a switch had gone.

    Taking an interface down would not do, since rxe then ends a queue pair that sends.
    """
    ends = [("192.0.2.2", "dev", "rdma0"), ("192.0.2.1", "dev", "rdma1")]
    for end in ends:
        subprocess.run(["ip", "neigh", "replace", *end, "lladdr", "02:00:00:00:00:99"], check=True)
    try:
        yield
    finally:
        for end in ends:
            subprocess.run(["ip", "neigh", "delete", *end], check=True)


@pytest.fixture
def flapping(request, start_daemon, tmp_path):
    """The two sides' daemons, and a context in which no packet passes between them."""
    if MACHINE != "host":
        return request.getfixturevalue("rxe_daemons"), losing_packets
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])

    @contextlib.contextmanager
    def down():
        (tmp_path / "link_down").touch()
        wait_until(lambda: daemon.json("devices")["devices"][0]["health"] == "down", "no link")
        yield
        (tmp_path / "link_down").unlink()

    return [daemon] * 2, down


@pytest.mark.parametrize("seconds", [4, pytest.param(22, marks=pytest.mark.slow)])
@on_rxe_too
def test_a_link_flap_is_ridden_out(flapping, rank, seconds):
    daemons, link_down = flapping
    sender, receiver = map(rank, daemons)
    join(sender, receiver)
    receiver.run("request = end.receive((0, 5000))")
    sender.run("end.send(0, 8, tag=1)")
    with link_down():
        sender.start("end.wait(until(lambda: end.send(0, 5000)))")
        receiver.start("end.wait(request)")
        time.sleep(seconds)  # An endpoint's default would give up after two.
    assert sender.result() == receiver.result() == [5000]
    assert contents(receiver)[:5000] == pattern(MIB)[:5000]


@on_rxe_too
def test_a_link_that_stays_down_fails_both_sides(flapping, rank):
    daemons, link_down = flapping
    sender, receiver = (rank(daemon, **IMPATIENT) for daemon in daemons)
    join(sender, receiver)
    with link_down():
        sender.start("end.wait(until(lambda: end.send(0, 8)))")
        receiver.start("end.wait(until(lambda: end.receive((0, 8))))")
        for process in sender, receiver:
            with fails(f"[{SYSTEM_ERROR}{REMOTE_ERROR}]", r"\[(peer|device)\]"):
                process.result()
