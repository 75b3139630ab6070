"""The verbs device on the kernel's stack: its conformance suite, and NICs that change."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import DEADLINE, OUT, wait_until

NEEDS_DMABUF = "Regions.ASliceOfADmaBufOutlivesItsDescriptor"
NEEDS_NO_DMABUF = "Regions.ANicWithoutDmaBufSupportSaysSo"


@pytest.mark.parametrize("device, tests, skipped", [
    pytest.param("rxe0", "*", NEEDS_NO_DMABUF, marks=pytest.mark.guest),
    pytest.param("soft", "Regions.*", NEEDS_NO_DMABUF, marks=pytest.mark.guest),
    pytest.param("rxe0", "Regions.*", NEEDS_DMABUF, marks=pytest.mark.stock),
])
def test_conformance(device, tests, skipped):
    done = subprocess.run(
        [OUT / "test/conformance_test", f"--gtest_filter={tests}"],
        env={**os.environ, "RDMAREG_TEST_DEVICE": device},
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    assert done.returncode == 0, done.stdout
    assert set(re.findall(r"SKIPPED \] (\w+\.\w+)", done.stdout)) == {skipped}


def ip(*args):
    subprocess.run(["ip", *args], check=True)


def devices(client):
    return {device.name: device for device in client.describe().devices}


def test_the_daemon_follows_a_ports_state_addresses_and_mtu(client):
    def port():
        return devices(client)["rxe0"].ports[0]

    ip("link", "set", "rdma0", "down")
    try:
        wait_until(lambda: devices(client)["rxe0"].health == "down", "rxe0 to be down")
        assert port().interface == "rdma0"
    finally:
        ip("link", "set", "rdma0", "up")
    wait_until(lambda: port().active and "192.0.2.1" in port().addresses, "rxe0 to be up")

    ip("address", "add", "198.51.100.7/32", "dev", "rdma0")
    try:
        wait_until(lambda: "198.51.100.7" in port().addresses, "the new address")
    finally:
        ip("address", "delete", "198.51.100.7/32", "dev", "rdma0")

    mtu = Path("/sys/class/net/rdma0/mtu").read_text().strip()
    was = port().mtu
    ip("link", "set", "rdma0", "mtu", "1280" if was != 1024 else "4200")
    try:
        wait_until(lambda: port().mtu != was, "the new MTU")
    finally:
        ip("link", "set", "rdma0", "mtu", mtu)


def test_a_nic_that_appears_is_picked_up_and_can_go_while_in_use(start_daemon):
    import rdmareg

    with rdmareg.connect(str(start_daemon(devices=()).client_dir)) as client:
        subprocess.run("rdma link add rxe1 type rxe netdev rdma1".split(), check=True)
        try:
            wait_until(lambda: "rxe1" in devices(client), "rxe1 to be picked up")
            lease = client.allocate(4096, devices=["rxe1"])
        finally:
            # The kernel finishes this only once the daemon has closed the device.
            subprocess.run("rdma link delete rxe1".split(), check=True, timeout=DEADLINE)
        wait_until(lambda: devices(client).keys() == {"rxe0"}, "rxe1 to go")
        with pytest.raises(rdmareg.Error) as failure:
            lease.segments()
        assert failure.value.reason == "revoked"


def test_a_lease_and_a_name_on_two_nics_are_charged_once_and_outlive_one(start_daemon, peer):
    import rdmareg

    size, both = 2 << 20, ["rxe0", "rxe1"]
    with rdmareg.connect(str(start_daemon(devices=()).client_dir)) as client:
        subprocess.run("rdma link add rxe1 type rxe netdev rdma1".split(), check=True)
        try:
            wait_until(lambda: "rxe1" in devices(client), "rxe1 to be picked up")
            leases = [client.allocate(size, "w", devices=both),
                      client.create("table", size, access="w", devices=both)]
            leases[1].commit()
            assert client.quota()["host_bytes"].used == 2 * size
        finally:
            subprocess.run("rdma link delete rxe1".split(), check=True, timeout=DEADLINE)
        with peer.pair(client.endpoint()):
            for lease in leases:
                (segment,) = lease.segments("rxe0")
                peer.write(segment.address, segment.rkey, b"still here")
                assert lease.memory[:10] == b"still here" and list(lease.regions) == ["rxe0"]
        client.remove("table")
