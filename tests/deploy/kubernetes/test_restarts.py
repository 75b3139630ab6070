"""The kubelet, the plugin and the daemon each restart under running pods."""

import json
import shutil
import signal
import subprocess

import grpc
import pytest

import rdmareg
from tests.deploy.kubernetes.plugin import tenants
from tests.support import DEADLINE, PAGE, wait_until

SIGNALS = pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])


def test_the_kubelet_restarts_ten_times(daemon, plugin, kubelet, enter):
    lease = enter(kubelet.run("red", "worker")).allocate(PAGE, "rw")
    before = lease.rkey, [region["id"] for region in daemon.json("regions")["regions"]]
    for _ in range(10):
        kubelet.restart()
        kubelet.wait_for_capacity(64)
    assert (lease.rkey, [region["id"] for region in daemon.json("regions")["regions"]]) == before
    enter(kubelet.run("red", "later")).allocate(PAGE).release()


def test_a_kubelet_that_has_not_heard_of_its_pods_ends_none(daemon, start_plugin, kubelet, enter):
    start_plugin(daemon, args=["--grace=1ms", "--own-pod=kube-system/rdmareg-x"])
    kubelet.add("kube-system", "rdmareg-x")
    idle, deleted = kubelet.run("red", "idle"), kubelet.run("red", "deleted")

    kubelet.restart(informed=False)
    kubelet.delete(deleted)
    kubelet.let_plugin_look(rounds=5)
    assert idle.directory.exists() and deleted.directory.exists()

    kubelet.informed = True
    wait_until(lambda: not deleted.directory.exists(), "the deleted pod's directory to go")
    enter(idle).allocate(PAGE).release()


def test_a_pod_with_a_client_outlasts_an_uninformed_kubelet(daemon, start_plugin, kubelet, enter):
    start_plugin(daemon, args=["--grace=1ms"])
    lease = enter(kubelet.run("red", "worker")).allocate(PAGE)
    kubelet.let_plugin_look()
    kubelet.restart(informed=False)
    kubelet.let_plugin_look(rounds=5)
    assert lease.rkey is not None
    kubelet.informed = True


@SIGNALS
def test_the_plugins_restart_disturbs_no_pod(daemon, plugin, kubelet, enter, signum):
    pod = kubelet.run("red", "worker")
    client = enter(pod)
    lease = client.allocate(PAGE, "rw")
    before = lease.rkey, pod.directory.stat().st_ino, set(tenants(daemon))

    plugin.stop(signum)
    kubelet.wait_for_capacity(0)
    enter(pod).allocate(PAGE).release()
    plugin.start()
    kubelet.wait_for_capacity(64)
    kubelet.prepare(pod.containers["main"])

    assert (lease.rkey, pod.directory.stat().st_ino, set(tenants(daemon))) == before
    assert client.process_events() == []


@SIGNALS
def test_a_pod_reconnects_to_a_restarted_daemon_even_with_no_plugin(
        daemon, start_plugin, kubelet, enter, signum):
    plugin = start_plugin(daemon, 'classes.default.limits.bytes = "1Mi"')
    pod = kubelet.run("red", "worker")
    client = enter(pod)
    lease = client.allocate(PAGE, "rw")
    epoch, tenant = client.epoch, client.describe().tenant
    pod.directory.joinpath("witness").touch()  # A directory that was made anew would lack it.

    plugin.stop()
    daemon.restart(signum)
    with pytest.raises(rdmareg.Error) as stale:
        lease.rkey
    assert stale.value.reason == "stale"
    client.reconnect()

    assert client.epoch != epoch and lease.rkey is not None
    assert (client.describe().tenant, client.quota()["bytes"].limit) == (tenant, 1 << 20)
    pod.directory.joinpath("witness").unlink()
    plugin.start()


def test_after_a_reboot_a_container_gets_the_same_directory(daemon, plugin, kubelet, enter):
    pod = kubelet.run("red", "worker")
    plugin.stop(signal.SIGKILL)
    daemon.kill()
    shutil.rmtree(daemon.runtime_dir)
    kubelet.restart()

    daemon.start()
    plugin.start()
    kubelet.prepare(pod.containers["main"])
    assert enter(pod).describe().tenant.startswith("k8s:default/red/worker:")


def test_a_damaged_declaration_is_reported_and_replaced(daemon, plugin, kubelet, enter):
    pod = kubelet.run("red", "worker")
    daemon.kill()
    kubelet.wait_for_capacity(0)
    (daemon.runtime_dir / "declaration").write_bytes(b"\xff" * 9)
    daemon.start()
    wait_until(lambda: "it is damaged" in daemon.log())
    kubelet.wait_for_capacity(64)
    enter(pod).allocate(PAGE).release()


def test_a_pod_that_is_admitted_with_no_daemon_waits_for_it(daemon, plugin, kubelet, enter):
    kubelet.wait_for_capacity(64)
    daemon.kill()
    container = kubelet.allocate(kubelet.add("red", "worker"), slots=["soft0-0"])
    with pytest.raises(grpc.RpcError, match="no daemon listens"):
        kubelet.prepare(container)

    daemon.start()
    kubelet.prepare(container)
    enter(container).allocate(PAGE).release()


def test_state_that_cannot_be_used_stops_the_plugin_and_no_pod(plugin, kubelet, enter):
    def refusal():
        done = subprocess.run(plugin.command, capture_output=True, text=True, timeout=DEADLINE)
        assert done.returncode == 1
        return done.stderr

    lease = enter(kubelet.run("red", "worker")).allocate(PAGE)
    assert "another plugin is running" in refusal()
    plugin.stop()
    saved = plugin.state_path.read_text()
    for text, message in [
        (saved[:-20], "is damaged; drain this node"),
        (json.dumps({**json.loads(saved), "classes": []}), "is damaged"),
        (json.dumps({**json.loads(saved), "version": 2}), "has version 2 and this release reads 1"),
    ]:
        plugin.state_path.write_text(text)
        assert message in refusal()

    assert lease.rkey is not None
    plugin.state_path.write_text(saved)
    plugin.start()
