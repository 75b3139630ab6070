"""The image and the chart's pod under a real kubelet and containerd, with real RDMA."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.deploy.kubernetes.plugin import tenants
from tests.deploy.packages import run
from tests.support import OUT, PAGE, RemoteError, Status, pattern

pytestmark = [pytest.mark.guest, pytest.mark.slow, pytest.mark.packaged, pytest.mark.kubelet]

RESOURCE = "rdmareg.io/small"
CLASSES = {"small": {"slotsPerNic": 4, "limits": {"bytes": "1Mi"}}}
RUNTIME_DIR = Path("/run/rdmareg")


@pytest.fixture(scope="module")
def running_node():
    from tests.deploy.kubernetes.node import Node

    node = Node()
    try:
        node.start()
        yield node
    finally:
        node.stop()


@pytest.fixture
def node(running_node):
    yield running_node
    print(running_node.logs())  # Shown if the test fails.


def ctl(*args):
    """Asks the daemon in the chart's pod. Returns None while it is away."""
    done = subprocess.run([OUT / "bin/rdmaregctl", "--json", *args], capture_output=True)
    return json.loads(done.stdout) if done.returncode == 0 else None


def register(pod):
    pod.run("client = rdmareg.connect(); lease = client.allocate(PAGE, 'rw')")


def assert_receives(pod, peer):
    """Returns the address and key, which the peer's connection has just used."""
    data = os.urandom(PAGE)
    keys = pod.run("lease.address, lease.rkey")
    assert peer.write(*keys, data) == Status.SUCCESS
    assert pod.run("bytes(lease.memory)") == data
    return keys


def test_a_pods_life_beside_the_daemon_in_a_sidecar(node, peer):
    node.install(classes=CLASSES)
    node.wait_for_capacity(4)
    red = node.run("red", "worker", RESOURCE)
    blue = node.run("blue", "intruder", RESOURCE)

    assert red.run("os.getuid(), os.path.exists('/dev/infiniband')") == (1000, False)
    assert "CapBnd:\t0000000000000000" in red.run("open('/proc/self/status').read()")
    for pod in (red, blue):
        register(pod)
    assert red.run("client.quota()['bytes'].limit") == 1 << 20
    assert sorted((each["labels"]["namespace"], each["labels"]["pod"])
                  for each in ctl("tenants")["tenants"]) == [
        ("blue", "intruder-guest"), ("red", "worker-guest")]
    peer.pair_with(red)
    keys = assert_receives(red, peer)

    # Through the second pod's endpoint, its own key works and the first pod's does not.
    before = red.run("bytes(lease.memory)")
    peer.pair_with(blue)
    assert_receives(blue, peer)
    assert peer.write(*keys, pattern(PAGE)) == Status.REMOTE_ACCESS_ERROR
    assert red.run("bytes(lease.memory)") == before

    # One connection and one key last through restarts of the kubelet and the plugin.
    peer.pair_with(red)
    for _ in range(10):
        node.restart_kubelet()
        node.wait_for_capacity(4)
        node.wait_for_admitted(2)
        assert assert_receives(red, peer) == keys
    node.kill_container("plugin")
    node.wait_for_capacity(0)
    node.wait_for_capacity(4)
    assert assert_receives(red, peer) == keys
    assert red.run("client.process_events()") == []

    run("ip", "link", "set", "rdma0", "down")
    try:
        node.wait_for_capacity(0)
    finally:
        run("ip", "link", "set", "rdma0", "up")
    node.wait_for_capacity(4)

    epoch = ctl("status")["epoch"]
    node.kill_container("daemon")
    node.wait_until(lambda: (ctl("status") or {}).get("epoch", epoch) != epoch, "a new daemon")
    with pytest.raises(RemoteError) as stale:
        red.run("lease.rkey")
    assert stale.value.reason == "stale"
    red.run("client.reconnect()")
    peer.pair_with(red)
    assert assert_receives(red, peer) != keys

    node.delete("worker")
    node.delete("intruder")
    node.wait_until(lambda: not ctl("tenants")["tenants"], "the tenants to go")
    status = ctl("status")
    assert [status[total] for total in ("clients", "regions", "endpoints", "bytes")] == [0] * 4
    assert not list(RUNTIME_DIR.glob("tenants/*"))

    node.delete("rdmareg")
    node.wait_for_capacity(0)
    node.wait_until(lambda: not ctl("status"), "the daemon to stop")


def test_the_plugin_alone_serves_the_hosts_daemon(node, daemon, peer):
    os.chown(daemon.runtime_dir / "admin.sock", 999, 999)  # As under systemd, it is not root's.
    node.install(mode="host", classes=CLASSES,
                 paths={"runtime": str(daemon.runtime_dir), "state": str(daemon.folder / "state")})
    node.wait_for_capacity(4)
    pod = node.run("red", "guest", RESOURCE, init=True)
    register(pod)
    peer.pair_with(pod)
    assert_receives(pod, peer)

    node.delete("guest")
    node.wait_until(lambda: not tenants(daemon), "the tenant to go")
    node.delete("rdmareg")
    node.wait_for_capacity(0)


def test_a_pod_that_arrives_while_the_daemon_is_away_waits_for_it(node, daemon):
    node.install(mode="host", classes=CLASSES,
                 paths={"runtime": str(daemon.runtime_dir), "state": str(daemon.folder / "state")})
    node.wait_for_capacity(4)
    daemon.kill()
    node.wait_until(lambda: f"no daemon listens on {daemon.runtime_dir}" in node.logs(),
                    "the plugin to miss the daemon")

    def start_daemon_once_admitted():
        node.wait_for_admitted(1)
        daemon.start()

    register(node.run("red", "patient", RESOURCE, meanwhile=start_daemon_once_admitted))
    node.delete("patient")
    node.wait_until(lambda: not tenants(daemon), "the tenant to go")
    node.delete("rdmareg")
    node.wait_for_capacity(0)
