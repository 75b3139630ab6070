"""Starting, stopping, and what happens when a device or the driver fails."""

import os
import re
import resource
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from tests.daemon.service import wire as w
from tests.daemon.service.wire import Refused, pb
from tests.support import DEADLINE, OUT, PAGE, memfd, wait_until

GIB = 1 << 30
TWO_TENANTS = "[tenants.red]\ndirectory = true\n[tenants.blue]\ndirectory = true\n"


def run_daemon(*args):
    return subprocess.run([OUT / "bin/rdmaregd", *args], capture_output=True, text=True,
                          timeout=DEADLINE)


def test_a_second_daemon_is_refused_and_disturbs_nothing(daemon, connect, buffer):
    second = run_daemon("--runtime-dir", daemon.runtime_dir, "--device", "soft")
    assert second.returncode == 1 and "another rdmaregd is running" in second.stderr
    assert connect(daemon).register(buffer, 0, PAGE).length == PAGE


def test_stale_sockets_are_replaced_and_the_epoch_changes(daemon, connect):
    before = connect(daemon)
    before.close()
    daemon.restart()
    assert connect(daemon).epoch != before.epoch


def test_sigterm_tells_clients_and_removes_the_sockets(daemon, wire, buffer):
    wire.register(buffer, 0, PAGE)
    assert daemon.stop(signal.SIGTERM) == 0
    assert w.read_refusal(wire.frames)[0] == "unavailable"
    assert not list(daemon.runtime_dir.rglob("*.sock"))


def test_modes_do_not_depend_on_the_umask(start_daemon):
    daemon = start_daemon(TWO_TENANTS, umask=0o077)
    modes = {path: stat.S_IMODE((daemon.runtime_dir / path).stat().st_mode) for path in (
        ".", "client", "client/fd.sock", "client/rpc.sock", "admin.sock", "tenants")}
    assert list(modes.values()) == [0o755, 0o755, 0o666, 0o666, 0o600, 0o700], modes


@pytest.mark.skipif(os.path.exists("/dev/infiniband"), reason="this host has an RDMA device")
def test_with_no_nic_it_says_what_to_do(tmp_path):
    done = run_daemon("--runtime-dir", tmp_path / "run")
    assert done.returncode == 1 and "--device soft" in done.stderr


@pytest.mark.parametrize("folder, cause", [("x" * 120, "shorter"), ("file/run", "can write")])
def test_an_unusable_runtime_directory_is_explained(tmp_path, folder, cause):
    (tmp_path / "file").touch()
    done = run_daemon("--runtime-dir", tmp_path / folder, "--device", "soft")
    assert done.returncode == 1 and cause in done.stderr


def test_a_large_range_gets_several_segments(start_daemon, connect, own):
    daemon = start_daemon('[host]\nlimits.host_bytes = "1TiB"\n'
                          '[defaults]\nlimits.host_bytes = "1TiB"\n',
                          devices=[f"soft:max_region={2 * GIB}"])
    lease = connect(daemon).register(own(memfd(10 * GIB)), 4 * GIB + 100, 5 * GIB)
    segments = lease.placements[0].segments
    assert [s.length for s in segments] == [2 * GIB - 100, 2 * GIB, GIB + 100]
    assert segments[0].address % GIB == 100
    assert all(a.address + a.length == b.address for a, b in zip(segments, segments[1:]))


@pytest.mark.parametrize("call", ["register", "deregister"])
def test_a_hang_in_the_driver_holds_up_one_call(start_daemon, connect, buffer, tmp_path, call):
    daemon = start_daemon(TWO_TENANTS, devices=[f"soft:faults={tmp_path}"])
    red, blue = connect(daemon, "red"), connect(daemon, "blue")
    lease = red.register(buffer, 0, PAGE)

    (tmp_path / f"hang_{call}").write_text("times=1")
    hung = (red.start_register(buffer, PAGE, PAGE) if call == "register"
            else red.start("Release", leases=[lease.id]))
    wait_until(lambda: blue.call("Describe").devices[0].health == "degraded", "degraded")

    for client in (blue, red):
        client.release(client.register(buffer, 2 * PAGE, PAGE).id)
    assert blue.channel.unary_unary("/grpc.health.v1.Health/Check")(b"", DEADLINE) == b"\x08\x01"
    assert daemon.totals()["clients"] == 2 and not hung.done()

    (tmp_path / f"hang_{call}").unlink()
    hung.result()
    assert blue.call("Describe").devices[0].health == "healthy"


def test_a_failed_deregistration_stays_charged_until_revoked(start_daemon, connect, buffer,
                                                             tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    wire = connect(daemon)
    lease = wire.register(buffer, 0, PAGE)
    region = lease.placements[0].region

    (tmp_path / "fail_deregister").touch()
    with pytest.raises(Refused, match="stays registered and charged"):
        wire.release(lease.id)
    assert daemon.totals() == {"clients": 1, "regions": 1, "leases": 0, "bytes": PAGE}
    assert "stuck" in daemon.ctl("regions").stdout
    assert daemon.ctl("revoke", "region", region, check=False).returncode != 0

    (tmp_path / "fail_deregister").unlink()
    daemon.ctl("revoke", "region", region)
    assert daemon.totals()["bytes"] == 0


def test_a_lost_device_revokes_only_its_leases(start_daemon, connect, buffer, tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}", "soft"])
    wire = connect(daemon)
    lost, kept = (wire.register(buffer, 0, PAGE, devices=[name]) for name in ("soft0", "soft1"))

    (tmp_path / "fatal").touch()
    daemon.wait_for(regions=1)

    events = [(event.kind, event.id) for event in wire.call("TakeEvents").events]
    assert (pb.Event.KIND_DEVICE_FAILED, 0) in events
    assert [i for kind, i in events if kind == pb.Event.KIND_LEASE_REVOKED] == [lost.id]
    assert wire.register(buffer, 0, PAGE).placements == kept.placements


def test_a_client_that_knows_no_placement_loss_loses_the_whole_lease(start_daemon, connect, buffer,
                                                                     tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}", "soft"])
    old, new = connect(daemon), connect(daemon, features=1 << 2)
    leases = [wire.register(buffer, 0, PAGE, devices=["soft0", "soft1"]) for wire in (old, new)]

    (tmp_path / "fatal").touch()
    daemon.wait_for(regions=1, leases=1)

    kinds = (pb.Event.KIND_LEASE_REVOKED, pb.Event.KIND_PLACEMENT_LOST)
    for wire, lease, kind in zip((old, new), leases, kinds):
        taken = wire.call("TakeEvents")
        assert [(e.kind, e.id, e.device) for e in taken.events if e.id] == [
            (kind, lease.id, "soft0")]
        assert taken.generation == 1


def test_told_to_wait_it_starts_with_no_nic(start_daemon, connect, buffer, tmp_path):
    (tmp_path / "removed").touch()
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"], args=["--wait-for-devices"])
    assert "waiting for a NIC" in daemon.ctl("doctor", check=False).stdout
    (tmp_path / "removed").unlink()
    daemon.wait_for(devices=1)
    assert connect(daemon).register(buffer, 0, PAGE).length == PAGE
    daemon.restart()  # So that the NIC's descriptors do not look like a leak.


@pytest.mark.native("the program is a script that starts it")
def test_status_says_when_the_program_has_been_replaced(daemon, tmp_path):
    daemon.stop()
    program = daemon._command[0] = shutil.copy(daemon._command[0], tmp_path)
    daemon.start()
    assert not daemon.status()["binary_replaced"]
    os.replace(shutil.copy(program, tmp_path / "new"), program)
    assert "waiting for a restart" in daemon.ctl("status").stdout


@pytest.mark.skipif(os.geteuid() != 0, reason="only root has capabilities to drop")
@pytest.mark.native("it has a thread of its own")
def test_root_keeps_only_the_capabilities_that_it_needs(start_daemon):
    def capabilities():
        return {int(mask, 16) for status in Path(f"/proc/{daemon.pid}/task").glob("*/status")
                for mask in re.findall(r"Cap(?:Prm|Eff):\t(\w+)", status.read_text())}

    dac_override, ipc_lock = 1 << 1, 1 << 14
    daemon = start_daemon(
        "", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0)))
    assert capabilities() == {ipc_lock}
    os.chown(daemon.config_path, 1001, 1001)
    daemon.config_path.chmod(0o600)
    daemon.restart()
    assert capabilities() == {ipc_lock | dac_override}
    daemon.ctl("reload")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can label a file without SELinux")
def test_the_tenants_directory_gets_its_selinux_context(start_daemon):
    context = "system_u:object_r:container_file_t:s0"
    daemon = start_daemon(args=["--tenant-label", context])
    label = os.getxattr(daemon.runtime_dir / "tenants", "security.selinux")
    assert label == f"{context}\0".encode()
