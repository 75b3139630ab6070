"""Choosing, limiting and describing endpoints, on soft devices of several shapes."""

import dataclasses
import pickle
from os import getpid

import pytest

from rdmareg import Address, Pages, Remote
from tests.support import PAGE, pattern, wait_until
from tests.transfer.support import canaries, connect, fails, filled, only, pair, rejoin

TWO_NICS = ["soft:address=10.1.0.1", "soft:address=10.2.0.1,mtu=1024"]


def test_the_device_goes_by_name_address_subnet_or_lease(start_daemon):
    with connect(start_daemon(devices=TWO_NICS)) as client:
        first, second = (device.name for device in client.devices())
        lease = filled(client, 8, devices=second)
        assert client.endpoint().device == first
        for choice in ({"device": second}, {"device": "10.2.0.1"}, {"subnet": "10.2.0.0/16"},
                       {"near": lease}):
            endpoint = client.endpoint(**choice)
            assert (endpoint.device, str(endpoint.address.ip)) == (second, "10.2.0.1")

        a, b = client.endpoint(first), client.endpoint(second)
        rejoin(a, b)
        assert a.address.mtu > a.query().path_mtu == b.query().path_mtu == 1024
        both = f"keys on {second} and the endpoint is on {first}"
        with fails("mismatch", both):
            a.send(lease)
        with fails("mismatch", both):
            client.endpoint(first, near=lease)
        with fails("not_found", "eth9"):
            client.endpoint("eth9")


def test_bad_settings_are_refused_by_name(daemon, client):
    for name, value, words in [
        ("mtu", 1500, "MTU is 1500"), ("psn", 1 << 24, "PSN"), ("service_level", 16, "service"),
        ("traffic_class", 256, "traffic"), ("hop_limit", 256, "hop"), ("retries", 8, "retries"),
        ("rnr_retries", 8, "rnr_retries"), ("send_entries", 1 << 20, "send_entries"),
        ("subnet", "ten", "subnet"), ("label", "x" * 129, "label"), ("transport", "ud", "'ud'"),
        ("port", -1, "port"),
    ]:
        with fails("invalid", words):
            client.endpoint(**{name: value})
    for setting in ({"port": 9}, {"gid_index": 99}, {"pkey": 0x1234}):
        with fails("not_found"):
            client.endpoint(**setting)
    with pytest.raises(TypeError, match="colour"):
        client.endpoint(colour=1)
    with fails("mismatch", "is RC and the peer is UC"):
        client.endpoint().connect(client.endpoint(transport="uc").address)
    with fails("mismatch", "different families"):
        client.endpoint().connect(Address.from_ip("fd00::1", 17))
    with connect(daemon) as other, fails("mismatch", "another client's"):
        client.endpoint(queue=other.queue())
    daemon.wait_for(endpoints=0)


def test_policy_limits_peers_sources_settings_and_count(start_daemon):
    daemon = start_daemon(devices=TWO_NICS, config="""
        [defaults]
        limits.endpoints = 2
        peers = ["10.2.0.0/16"]
        sources = ["10.2.0.0/16"]
        traffic_class = { default = 96, allowed = [104] }
        service_level = { allowed = [3] }
        pkey = { allowed = [0xffff] }""")
    with connect(daemon) as client:
        for setting, words in [({"device": "10.1.0.1"}, "may not send from 10.1.0.1"),
                               ({"traffic_class": 0}, "traffic class 0 .* 104"),
                               ({"service_level": 0}, "service level 0"), ({"pkey": 2}, "P_Key")]:
            with fails("denied", words):
                client.endpoint(**setting)
        a, b = client.endpoint(traffic_class=96), client.endpoint(traffic_class=104)
        assert str(a.address.ip) == "10.2.0.1"
        with fails("denied", "may not connect to 10.1.0.1"):
            a.connect(Address.from_ip("10.1.0.1", 17))
        rejoin(a, b)
        with fails("quota", "endpoints"):
            client.endpoint()
        b.close()
        client.endpoint()


def test_the_operator_sees_who_is_connected_to_whom(daemon, client):
    a, b = pair(client, label="kv cache")
    listed = {row["id"]: row for row in daemon.json("endpoints")["endpoints"]}[a.id]
    assert [listed[key] for key in ("label", "state", "pid")] == ["kv cache", "connected", getpid()]
    assert (listed["peer"], listed["peer_qp_number"]) == (str(b.address.ip), b.address.qp_number)


def test_rings_are_charged_to_the_tenant(daemon, client):
    daemon.wait_for(clients=1, endpoints=0)
    before = client.quota()["host_bytes"].used
    endpoint = client.endpoint(send_entries=60_000)
    assert endpoint.query().send_entries == 65_536
    assert client.quota()["host_bytes"].used > before + 65_536 * 64
    del endpoint
    assert client.quota()["host_bytes"].used == before


def test_operations_are_cut_at_segment_and_message_limits(start_daemon):
    size = 10 * PAGE
    daemon = start_daemon(devices=[f"soft:max_region={2 * PAGE},max_message=3000,max_sges=2"])
    with connect(daemon) as client:
        a, b = pair(client)
        source, data = filled(client, size), pattern(size)
        target, back = canaries(client, size, "rw"), canaries(client, size)
        remote = Remote.parse(bytes(target.remote()))
        assert len(remote.segments) == len(source.segments()) == 5

        arrival = b.receive(None)
        b.receive(None)
        a.write((source, 7, size - 1000), remote, 501, immediate=4).wait()
        assert arrival.wait().immediate == 4 and b.queue.poll() == []
        assert target.memory == only(size, (501, data[7:size - 993]))
        a.read_pages(Pages(back, remote, [3], [501], size - 1000)).wait()
        assert back.memory == only(size, (3, data[7:size - 993]))
        with fails("range", "at most 3000 bytes"):
            a.send((source, 0, 3001))


@pytest.mark.parametrize("fault", ["create", "connect"])
def test_a_driver_call_that_fails_or_hangs_stops_no_traffic(start_daemon, spawn, tmp_path, fault):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    with connect(daemon) as client:
        a, _b = pair(client)
        (tmp_path / f"fail_{fault}").touch()
        with fails("device"):
            pair(client)
        (tmp_path / f"fail_{fault}").rename(tmp_path / f"hang_{fault}")
        stuck = spawn(daemon)
        stuck.start("c = rdmareg.connect(); e = c.endpoint(); e.connect(e.address)")
        wait_until(lambda: client.devices()[0].health == "degraded")
        a.write(None, None).wait()
        (tmp_path / f"hang_{fault}").unlink()
        stuck.result()


def test_a_device_that_fails_takes_its_endpoints_with_it(start_daemon, tmp_path):
    with connect(start_daemon(devices=[f"soft:faults={tmp_path}"])) as client:
        endpoint = client.endpoint()
        receive = endpoint.receive(None)
        (tmp_path / "removed").touch()
        with fails("flushed"):
            receive.wait()
        assert endpoint.query().failure.reason == "device"
        with fails("device"):
            endpoint.connect(endpoint.address)


ADDRESS = Address.from_ip("192.0.2.7", 0x1234, 0x56789A, mtu=1024, lid=5, transport="uc",
                          read_depth=16, epoch=0x0102030405060708)
REMOTE = Remote.from_segments([(0x1122334455667788, 4096, 0xAABBCCDD), (16, 1, 2)], "ra")


def test_the_serial_forms_are_as_documented():
    address = bytes.fromhex("52524101 34000000 01 10 0500 34120000 9a785600 00040000 00000000"
                            "0807060504030201 00000000000000000000ffffc0000207")
    remote = bytes.fromhex("52524d01 40000000 0000000000000000 0c00 0000 02000000"
                           "8877665544332211 0010000000000000 ddccbbaa"
                           "1000000000000000 0100000000000000 02000000")
    assert bytes(ADDRESS) == address and Address.parse(address) == ADDRESS
    assert bytes(REMOTE) == remote and Remote.parse(remote).segments == REMOTE.segments
    assert pickle.loads(pickle.dumps(REMOTE)).length == 4097
    with fails("invalid", "LID"):
        bytes(dataclasses.replace(ADDRESS, lid=1 << 16))


@pytest.mark.parametrize("value, other", [(ADDRESS, REMOTE), (REMOTE, ADDRESS)])
def test_truncated_newer_and_foreign_forms_are_told_apart(value, other):
    parse, data = type(value).parse, bytes(value)
    for length in range(len(data)):
        with fails("invalid", "truncated"):
            parse(data[:length])
    with fails("version", "version 2.*upgrade"):
        parse(data[:3] + b"\2" + data[4:])
    with fails("invalid", "something else"):
        parse(bytes(other))
    with fails("invalid", "damaged"):
        parse(data[:4] + bytes([len(data) - 1]) + data[5:])
    assert bytes(parse(data[:4] + bytes([len(data) + 3]) + data[5:] + b"new")) == data


def test_a_remote_descriptor_describes_its_lease(client):
    lease = client.allocate(100, "rw")
    remote = Remote.parse(bytes(lease.remote()))
    assert (remote.length, remote.access, remote.path) == (100, "rw", "memfd")
    assert remote.epoch == client.epoch == client.endpoint().address.epoch
    assert remote.segments == [(lease.address, 100, 0, lease.rkey)]
    with fails("range", "wrap"):
        Remote.from_segments([(2**64 - 1, 2, 0)])
