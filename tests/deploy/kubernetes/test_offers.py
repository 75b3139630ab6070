"""What the plugin offers to the kubelet: capacity, health, topology and classes."""

import subprocess

import pytest

from tests.support import DEADLINE, OUT, wait_until

TWO_SLOTS = "classes.default.slots_per_nic = 2"


def nics_of(slots):
    return sorted(slot.rpartition("-")[0] for slot in slots)


def test_with_no_configuration_there_is_a_default_class(plugin, kubelet):
    kubelet.wait_for_capacity(64)
    assert kubelet.endpoints["rdmareg.io/default"].options.get_preferred_allocation_available


def test_slots_carry_their_nics_numa_node(start_daemon, start_plugin, kubelet):
    start_plugin(start_daemon(devices=["soft:numa=0", "soft:numa=1", "soft"]), TWO_SLOTS)
    kubelet.wait_for_capacity(6)
    hints = {device.id: [node.id for node in device.topology.nodes] for device in kubelet.devices()}
    assert hints == {"soft0-0": [0], "soft0-1": [0], "soft1-0": [1], "soft1-1": [1],
                     "soft2-0": [], "soft2-1": []}


def test_preference_spreads_over_nics_and_stays_on_a_numa_node(start_daemon, start_plugin, kubelet):
    start_plugin(start_daemon(devices=[f"soft:numa={node}" for node in (0, 1, 0, 1)]), TWO_SLOTS)
    kubelet.wait_for_capacity(8)
    every = kubelet.healthy()

    assert nics_of(kubelet.prefer(2, every)) == ["soft0", "soft2"]
    assert nics_of(kubelet.prefer(4, every)) == ["soft0", "soft1", "soft2", "soft3"]
    assert nics_of(kubelet.prefer(1, every - {"soft0-0", "soft1-0"})) == ["soft2"]
    assert kubelet.prefer(2, every, required=["soft3-1"]) == ["soft1-0", "soft3-1"]
    assert set(kubelet.prefer(9, every)) == every


def test_health_follows_the_port_and_a_new_nic_is_picked_up(
        start_daemon, start_plugin, kubelet, tmp_path):
    (tmp_path / "removed").touch()
    start_plugin(start_daemon(devices=["soft", f"soft:faults={tmp_path}"]), TWO_SLOTS)
    kubelet.wait_for_capacity(2)

    (tmp_path / "removed").unlink()
    kubelet.wait_for_capacity(4)
    (tmp_path / "link_down").touch()
    kubelet.wait_for_capacity(2)
    assert {device.id for device in kubelet.devices() if device.health == "Unhealthy"} == {
        "soft1-0", "soft1-1"}
    (tmp_path / "link_down").unlink()
    kubelet.wait_for_capacity(4)
    (tmp_path / "removed").touch()
    wait_until(lambda: len(kubelet.devices()) == 2, "the NIC's slots to go")


def test_health_follows_the_daemon_and_a_drain(daemon, plugin, kubelet):
    kubelet.wait_for_capacity(64)
    daemon.kill()
    kubelet.wait_for_capacity(0)
    assert len(kubelet.devices()) == 64
    daemon.start()
    kubelet.wait_for_capacity(64)

    for target in (["device", "soft0"], ["host"]):
        daemon.ctl("drain", *target)
        kubelet.wait_for_capacity(0)
        daemon.ctl("undrain", *target)
        kubelet.wait_for_capacity(64)


def test_slots_stay_healthy_through_a_short_absence_of_the_daemon(daemon, start_plugin, kubelet):
    plugin = start_plugin(daemon, 'classes.default.devices = "mlx5_*,soft*"', health_grace="1h")
    kubelet.wait_for_capacity(64)
    daemon.kill()
    plugin.wait_for_log("cannot serve pods")
    kubelet.let_plugin_look(rounds=3)
    assert len(kubelet.healthy()) == 64
    daemon.start()


def test_it_waits_for_a_daemon_and_a_kubelet_that_start_later(daemon, start_plugin, kubelet):
    daemon.stop()
    kubelet.stop()
    plugin = start_plugin(daemon)
    plugin.wait_for_log(f"no daemon listens on {daemon.runtime_dir}/admin.sock")
    plugin.wait_for_log(f"no kubelet listens on {kubelet.root}/device-plugins/kubelet.sock")
    kubelet.start()
    daemon.start()
    kubelet.wait_for_capacity(64)


def test_it_registers_again_when_the_kubelet_stops_watching(plugin, kubelet):
    kubelet.wait_for_capacity(64)
    kubelet.endpoints["rdmareg.io/default"].watch.cancel()
    wait_until(lambda: kubelet.registrations == 2, "a second registration")
    kubelet.wait_for_capacity(64)


def test_classes_follow_the_file_and_a_bad_one_changes_nothing(
        daemon, start_plugin, kubelet, enter):
    plugin = start_plugin(daemon, 'classes.old = {slots_per_nic = 2, limits.bytes = "1Mi"}')
    client = enter(kubelet.run("red", "worker", resource="rdmareg.io/old"))

    plugin.configure('classes.old = {slots_per_nic = 3, limits.bytes = "2Mi"}')
    kubelet.wait_for_capacity(3, "rdmareg.io/old")
    assert client.quota()["bytes"].limit == 2 << 20

    plugin.configure("classes.old.slots = 1")
    plugin.wait_for_log("classes.toml:1: classes.old.slots: unknown key")
    kubelet.let_plugin_look()
    assert len(kubelet.healthy("rdmareg.io/old")) == 3

    plugin.configure('domain = "example.com"\nclasses.new.slots_per_nic = 1')
    kubelet.wait_for_capacity(1, "example.com/new")
    kubelet.wait_for_capacity(0, "rdmareg.io/old")
    assert client.quota()["bytes"].limit == 2 << 20  # Its pod runs on, as it was.


@pytest.mark.parametrize("text, message", [
    ("version = 2", "expected 1, the only version"),
    ('domain = "Example.com"', "expected a domain of your own"),
    ('domain = "kubernetes.io"', "expected a domain of your own"),
    ('[classes."a/b"]', "expected a name of at most 40"),
    ('classes.a.scope = "node"', 'expected "container", "pod" or "namespace"'),
    ("classes.a.slots_per_nic = 0", "from 1 to 1024"),
    ("classes.a.devices = []", "expected at least one NIC"),
    ("classes.a.limits.byte = 1", "did you mean `bytes`?"),
    ('classes.a.limits.bytes = "lots"', "classes.a.limits.bytes"),
    ("classes.a.keep_gpu_names = true", 'needs scope = "namespace"'),
])
def test_a_bad_file_is_refused_at_the_start(tmp_path, text, message):
    (tmp_path / "classes.toml").write_text(text)
    done = subprocess.run(
        [OUT / "bin/rdmareg-device-plugin", f"--config={tmp_path}/classes.toml",
         *(f"--{name}-dir={tmp_path}" for name in ("runtime", "kubelet", "state"))],
        capture_output=True, text=True, timeout=DEADLINE)
    assert done.returncode == 1
    assert "classes.toml:1: " in done.stderr and message in done.stderr
