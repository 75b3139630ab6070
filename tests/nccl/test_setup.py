"""What the plugin tells NCCL about the NICs, and how two ranks find each other."""

import contextlib
import os
import re
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from tests.nccl.support import (
    INVALID_USAGE, MIB, PLUGIN, REMOTE_ERROR, SYSTEM_ERROR, check_transfer, contents, each_version,
    fails, join, on_rxe_too)
from tests.support import DEADLINE, OUT, ROOT, pattern, wait_until

HOST_ONLY, GPU_TOO = 1, 7


@pytest.mark.uninstrumented
def test_it_is_one_file_that_exports_only_its_tables():
    def output(*command):
        return subprocess.check_output(command, text=True)

    for path, versions in (PLUGIN, [10, 8]), ("test/libnccl-net-rdmareg-v8.so", [8]):
        symbols = output("nm", "-D", "--defined-only", "--format=just-symbols", OUT / path).split()
        assert symbols == [f"ncclNetPlugin_v{version}" for version in versions]
    needed = set(re.findall(r"NEEDED.*\[(lib[^.]+)", output("readelf", "-d", OUT / PLUGIN)))
    assert needed <= {"libc", "libm", "libstdc++", "libgcc_s"}
    assert (OUT / "lib/librccl-net-rdmareg.so").samefile(OUT / PLUGIN)


def test_it_includes_nothing_of_the_library_but_the_public_headers():
    sources = "".join(path.read_text() for path in ROOT.glob("client/nccl/*.[ch]*"))
    folders = {os.path.dirname(each) for each in re.findall('#include "(.*)"', sources)}
    assert folders == {"base", "client/nccl", "rdmareg"}


@each_version
def test_each_nic_that_the_tenant_may_use_is_described(start_daemon, rank, version):
    daemon = start_daemon(
        '[defaults]\ndevices = ["soft0", "soft2", "soft3"]\nlimits.endpoints = 77',
        devices=["soft:speed_mbps=400000", "soft", "soft:gpudirect=1", "soft:gpudirect=1,dmabuf=0"])
    process = rank(daemon, version)
    assert process.run("net.name") == "rdmareg"
    nics = process.run("net.devices()")
    assert [(nic["name"], nic["speed"], nic["pointers"]) for nic in nics] == [
        (b"soft0", 400_000, HOST_ONLY), (b"soft2", 100_000, GPU_TOO),
        (b"soft3", 100_000, HOST_ONLY)]
    guids = {each["name"].encode(): each["guid"] for each in daemon.json("devices")["devices"]}
    assert len(set(guids.values())) == 4
    for index, nic in enumerate(nics):
        assert nic["guid"] == int(guids[nic["name"]], 16)
        assert (nic["port"], nic["max_comms"], nic["max_receives"]) == (1, 77, 8)
        assert (nic["pci_path"], nic["offload"]) == (None, 0)
        if version == 10:
            assert (nic["merged"], nic["first"], nic["max_p2p"]) == (1, index, 1 << 40)


@on_rxe_too
def test_the_pci_path_is_the_real_one(start_daemon, rank):
    function = max(Path("/sys/bus/pci/devices").glob("*"), default=None)
    if function is None:
        pytest.skip("this machine shows no PCI device for soft to play")
    (nic,) = rank(start_daemon(devices=[f"soft:pci={function.name}"])).run("net.devices()")
    assert nic["pci_path"] == bytes(function.resolve()) != bytes(function)


@pytest.mark.guest
def test_soft_roce_has_the_kernels_guid_and_speed_and_claims_no_gpu_memory(daemon, rank):
    (nic,) = rank(daemon).run("net.devices()")
    sysfs = Path("/sys/class/infiniband/rxe0")
    assert nic["guid"] == int((sysfs / "sys_image_guid").read_text().replace(":", ""), 16) != 0
    assert nic["speed"] == 1000 * float((sysfs / "ports/1/rate").read_text().split()[0]) != 0
    assert nic["pointers"] == HOST_ONLY


def test_nics_that_are_down_drained_or_not_asked_for_are_left_out(start_daemon, rank, tmp_path):
    (tmp_path / "link_down").touch()
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}", "soft", "soft", "soft"])
    daemon.ctl("drain", "device", "soft1")
    wait_until(lambda: daemon.json("devices")["devices"][0]["health"] == "down")
    nics = rank(daemon, NCCL_IB_HCA="^=soft2").run("net.devices()")
    assert [nic["name"] for nic in nics] == [b"soft3"]
    with fails(SYSTEM_ERROR, "soft3:1 is not in NCCL_IB_HCA; soft1:1 is drained; soft0:1 is down"):
        rank(daemon, NCCL_IB_HCA="soft0,soft1")


@pytest.mark.parametrize("name, value", [
    ("NCCL_SOCKET_IFNAME", "absent0"), ("NCCL_IB_TC", "256"), ("NCCL_IB_TIMEOUT", "long")])
def test_a_bad_setting_is_named(daemon, rank, name, value):
    with fails(INVALID_USAGE, f"{name}.*{value}"):
        rank(daemon, **{name: value})


def test_the_traffic_class_is_the_communicators_unless_the_environment_has_one(start_daemon, rank):
    daemon = start_daemon("[defaults]\ntraffic_class = { allowed = [0, 96] }")
    sender, receiver = rank(daemon), rank(daemon)
    with fails(SYSTEM_ERROR, "traffic class 32 is not allowed"):
        join(sender, receiver, traffic_class=32)
    sender = rank(daemon, NCCL_IB_TC=96)
    with fails(REMOTE_ERROR, "refused"):
        join(sender, receiver, traffic_class=64)
    with fails(SYSTEM_ERROR, "traffic class 64 is not allowed"):
        receiver.run("until(lambda: net.accept(listener))")
    join(sender, receiver, traffic_class=96)
    check_transfer(sender, receiver)


def test_a_message_may_be_longer_than_the_nic_takes_at_once(start_daemon, rank):
    daemon = start_daemon(devices=["soft:max_message=1000"])
    sender, receiver = rank(daemon), rank(daemon)
    join(sender, receiver, 2 * MIB)
    # That is more writes than the rings hold, and more than there are posted receives.
    receiver.start("end.run(end.receive, [[(0, size)], [(size, 2000)]], 2)", size=MIB + 1)
    sender.run("end.run(end.send, [(0, size), (size, 2000)], 2)", size=MIB + 1)
    assert receiver.result() == [[MIB + 1], [2000]]
    assert contents(receiver) == pattern(2 * MIB)[:MIB + 2001].ljust(2 * MIB, b"\0")


@pytest.mark.slow
def test_version_10_takes_a_message_of_over_2_gib(ranks):
    sender, receiver = ranks()
    join(sender, receiver)
    size = (2 << 30) + 4096
    marks = [0, (1 << 30) - 4, size - 8]
    for process in sender, receiver:
        process.run("end = End(net, kind, comm, Memory(size, on_gpu=True))", size=size, marks=marks)
    receiver.run("request = end.receive((0, size))")
    sender.run("""
        for mark in marks:
            end.memory.bytes[mark:mark + 8] = b"%8x" % mark
        end.wait(until(lambda: end.send(0, size)))""")
    assert receiver.run("end.wait(request)") == [2**31 - 1]  # NCCL gives the size only an int.
    assert receiver.run("[int(end.memory.bytes[at:at + 8], 16) for at in marks]") == marks


def test_a_buffer_that_needs_several_keys_is_refused(start_daemon, rank):
    daemon = start_daemon(devices=[f"soft:max_region={MIB}"])
    with fails(SYSTEM_ERROR, "no regions that large"):
        join(rank(daemon), rank(daemon), 2 * MIB, on_gpu=True)


def address_in(handle):
    (family,), (port,) = struct.unpack_from("H", handle, 4), struct.unpack_from("!H", handle, 6)
    ip = handle[8:12] if family == socket.AF_INET else handle[12:28]
    return socket.inet_ntop(family, ip), port


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True


def test_the_handshake_works_over_ipv6(ranks):
    if not has_ipv6():
        pytest.skip("this machine has no IPv6")
    sender, receiver = ranks(NCCL_SOCKET_FAMILY="AF_INET6")
    assert address_in(receiver.run("net.listen()[1]"))[0] == "::1"
    join(sender, receiver)
    check_transfer(sender, receiver)


@pytest.mark.guest
def test_the_interface_is_the_one_that_nccl_would_use(daemon, rank):
    for choice, expected in [("=rdma1", {"192.0.2.2"}), ("^lo,rdma1", {"192.0.2.1"}),
                             ("", {"192.0.2.1", "192.0.2.2"})]:
        handle = rank(daemon, NCCL_SOCKET_IFNAME=choice).run("net.listen()[1]")
        assert address_in(handle)[0] in expected


def test_only_the_token_opens_a_listener_and_only_once(ranks, daemons):
    sender, receiver = ranks()
    handle = receiver.run("listener, handle = net.listen(); handle")
    assert handle[32:56] != receiver.run("net.listen()[1]")[32:56]
    for offset in 32, 40, 55:  # In the listener's id, and at both ends of the token.
        wrong = handle[:offset] + bytes([handle[offset] ^ 1]) + handle[offset + 1:]
        with fails(REMOTE_ERROR, "refused"):
            sender.run("until(lambda: net.connect(wrong))", wrong=wrong)
    assert receiver.run("net.accept(listener)") is None
    wait_until(lambda: not daemons[1].json("endpoints")["endpoints"], "no endpoints")

    sender.run("comm = until(lambda: net.connect(handle))", handle=handle)
    with fails(REMOTE_ERROR, "refused"):
        sender.run("until(lambda: net.connect(handle))")
    assert receiver.run("until(lambda: net.accept(listener)).value")


def test_stray_connections_hold_up_no_rank(ranks):
    sender, receiver = ranks()
    address = address_in(receiver.run("net.listen()[1]"))
    with contextlib.ExitStack() as stack:
        def dial(data):
            stray = stack.enter_context(socket.create_connection(address, DEADLINE))
            stray.sendall(data)
            return stray

        assert dial(pattern(256)).recv(1) == b""
        oldest = dial(b"R")
        for data in [b"", b"GET / HTTP/1.1\r\n\r\n"] * 300:
            dial(data)
        assert oldest.recv(1) == b""
        join(sender, receiver)
        check_transfer(sender, receiver)


def test_a_connection_that_nobody_takes_is_given_back(ranks, daemons):
    sender, receiver = ranks()
    handle = receiver.run("listener, handle = net.listen(); handle")
    assert sender.run("net.connect(handle)", handle=handle) is None
    wait_until(lambda: len(daemons[0].json("endpoints")["endpoints"]) == 2, "both endpoints")
    receiver.run("net.close('listen', listener)")
    wait_until(lambda: not daemons[0].json("endpoints")["endpoints"], "no endpoints")
    daemons[0].wait_for(regions=0)


def test_many_connections_are_made_at_once(ranks):
    sender, receiver = ranks()
    count = 200
    handles = receiver.run(f"made = [net.listen() for _ in range({count})]; [h for _, h in made]")
    sender.start("""
        early = [net.connect(each) for each in handles]
        ends = [End(net, "send", until(lambda: net.connect(each)), Memory(4096))
                for each in handles]
        for index, end in enumerate(ends):
            end.fill(index)
            end.run(end.send, [(0, 4096)], 1)""", handles=handles)
    assert receiver.run("""
        ends = [End(net, "recv", until(lambda: net.accept(each)), Memory(4096)) for each, _ in made]
        [end.run(end.receive, [[(0, 4096)]], 1) and end.memory.bytes[:] for end in ends]
        """) == [pattern(4096, index) for index in range(count)]
    sender.result()


def test_once_started_it_also_answers_to_the_name_of_nccls_default_plugin(daemon, rank):
    process = rank(daemon)
    for version in (8, 10):
        found = process.run("n = Net('libnccl-net.so', v); n.init(); n.devices()", v=version)
        assert [device["name"] for device in found] == [b"soft0"]
