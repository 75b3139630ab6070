"""The .deb and its service, in a guest with systemd as PID 1."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.deploy.packages import VERSION, package, run
from tests.support import Process, RemoteError, Status, pattern, run_as, wait_until

pytestmark = [pytest.mark.systemd, pytest.mark.packaged]

SIZE = 1 << 16
UNITS = ("rdmaregd.service", "rdmaregd.socket", "rdmaregd-admin.socket")
CONFIGURATION = Path("/etc/rdmareg/rdmareg.toml")


def show(name):
    return run("systemctl", "show", "--value", "--property", name, "rdmaregd").strip()


def status():
    return json.loads(run("/usr/bin/rdmaregctl", "status", "--json"))


def dpkg(*arguments):
    # Emulated, rebuilding the index of all manual pages would take minutes.
    Path("/var/lib/man-db/auto-update").unlink(missing_ok=True)
    return run("dpkg", *arguments)


@pytest.fixture(autouse=True)
def installed():
    if not Path("/usr/bin/rdmaregd").exists():
        dpkg("--install", package("deb"))
    original = CONFIGURATION.read_text()
    yield
    print(run("journalctl", "--unit=rdmaregd", "--lines=40"))  # Shown if the test fails.
    if CONFIGURATION.exists() and CONFIGURATION.read_text() != original:
        CONFIGURATION.write_text(original)
        run("systemctl", "reload", "rdmaregd")


class Workload(Process):
    """An unprivileged client at the default directory, with a dma-buf that a peer writes to."""

    def __init__(self, peer):
        super().__init__(uid=1000, nics=False)
        self._peer = peer
        self._writes = 0
        self.run("""
            client = rdmareg.connect()
            fd, memory = udmabuf(size)
            lease = client.register_fd(fd, access="w")""", size=SIZE)
        peer.pair_with(self)

    def check_that_bytes_arrive(self):
        self._writes += 1
        data = pattern(SIZE, self._writes)
        assert self._peer.write(*self.run("lease.address, lease.rkey"), data) == Status.SUCCESS
        assert self.run("memory[:]") == data

    def recover(self):
        with pytest.raises(RemoteError) as failure:
            self.run("lease.rkey")
        assert failure.value.reason == "stale"
        self.run("client.reconnect()")
        self._peer.pair_with(self)
        self.check_that_bytes_arrive()


@pytest.fixture
def workload(peer):
    with Workload(peer) as workload:
        workload.check_that_bytes_arrive()
        yield workload


def test_installing_starts_a_daemon_with_no_privilege_that_moves_bytes(workload):
    assert run("systemctl", "is-enabled", *UNITS).split() == ["enabled"] * 3
    process = Path(f"/proc/{show('MainPID')}")
    assert process.owner() == "rdmareg"
    for line in ("CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"):
        assert line in (process / "status").read_text()
    assert status()["regions"] == 1
    assert run_as(1000, "/usr/bin/rdmaregctl", "status").returncode == 1
    run("systemd-analyze", "security", "--threshold=25", "rdmaregd")
    assert "librdmareg.so.1" in run("ldconfig", "-p")


def test_a_reload_applies_a_good_file_refuses_a_bad_one_and_keeps_the_keys(workload):
    CONFIGURATION.write_text('[defaults]\nlimits.bytes = "1MiB"\n')
    run("systemctl", "reload", "rdmaregd")
    CONFIGURATION.write_text("[defaults]\nlimits.bites = 1\n")
    assert subprocess.call(["systemctl", "reload", "rdmaregd"]) != 0
    assert workload.run("client.quota()['bytes'].limit") == 1 << 20
    workload.check_that_bytes_arrive()


def test_after_a_restart_the_workload_learns_of_it_and_recovers(workload):
    directory = os.stat("/run/rdmareg/client").st_ino
    run("systemctl", "restart", "rdmaregd")
    workload.recover()
    assert os.stat("/run/rdmareg/client").st_ino == directory  # Containers have it mounted.


@pytest.mark.slow
def test_names_outlast_failed_starts_an_unknown_user_and_a_late_nic():
    def doctor():
        done = subprocess.run(["/usr/bin/rdmaregctl", "doctor", "--json", "--timeout=1s"],
                              capture_output=True)
        checks = json.loads(done.stdout)["checks"]
        return {each["id"] for each in checks if each["status"] == "fail"}

    with Process(uid=1000) as client:
        client.run("""
            client = rdmareg.connect()
            made = client.create("weights", 4)
            made.memory[:] = b"kept"; made.commit()""")
        CONFIGURATION.write_text("junk")
        subprocess.call(["systemctl", "restart", "rdmaregd"])
        wait_until(lambda: int(show("NRestarts")) > 31, "more starts than systemd used to allow")
        assert "config" in doctor()

        run("rdma", "link", "delete", "rxe0")
        try:
            CONFIGURATION.write_text('tenants.red.users = "deleted-user"')
            wait_until(lambda: show("SubState") == "running", "the daemon to start")
            assert {"service", "config"} <= doctor()
        finally:
            run("rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "rdma0")
        wait_until(lambda: status()["names"] == 1, "the name to be restored")
        assert client.run("""
            client = rdmareg.connect()
            data = bytes(client.open("weights", wait=60).memory)
            client.remove("weights"); data""") == b"kept"


@pytest.mark.slow
def test_a_client_starts_a_stopped_daemon(peer):
    run("systemctl", "stop", "rdmaregd.service")
    assert (show("ActiveState"), show("Result")) == ("inactive", "success")
    with Workload(peer) as workload:
        workload.check_that_bytes_arrive()


@pytest.mark.slow
def test_the_watchdog_is_fed_and_replaces_a_daemon_that_hangs(workload):
    pid, fed = show("MainPID"), show("WatchdogTimestampMonotonic")
    wait_until(lambda: show("WatchdogTimestampMonotonic") != fed, "the watchdog to be fed")
    os.kill(int(pid), signal.SIGSTOP)
    wait_until(lambda: show("MainPID") not in (pid, "0"), "a new daemon")
    workload.recover()


@pytest.mark.slow
def test_an_upgrade_leaves_the_daemon_and_its_configuration_alone(workload, tmp_path):
    run("dpkg-deb", "--raw-extract", package("deb"), tmp_path / "next")
    control = tmp_path / "next/DEBIAN/control"
    control.write_text(control.read_text().replace(f"Version: {VERSION}", f"Version: {VERSION}.1"))
    run("dpkg-deb", "-Znone", "--build", tmp_path / "next", tmp_path / "next.deb")
    CONFIGURATION.write_text("# The operator's own.\n")
    pid = show("MainPID")

    assert "systemctl restart rdmaregd" in dpkg("--install", tmp_path / "next.deb")
    assert show("MainPID") == pid
    assert CONFIGURATION.read_text() == "# The operator's own.\n"
    workload.check_that_bytes_arrive()
    assert os.readlink(f"/proc/{pid}/exe").endswith("(deleted)") and status()["binary_replaced"]

    run("systemctl", "restart", "rdmaregd")
    assert os.readlink(f"/proc/{show('MainPID')}/exe") == "/usr/bin/rdmaregd"
    workload.recover()


def test_a_purge_stops_the_daemon_and_leaves_nothing():
    process = Path(f"/proc/{status()['pid']}")
    dpkg("--purge", "rdmareg")
    assert not process.exists()
    # By the start of the name, since the units of the guest's own mounts may have the word too.
    assert run("systemctl", "list-units", "--all", "--no-legend", "rdmaregd*") == ""
    assert run("find", "/etc", "/run", "/lib/systemd/system", "-name", "rdmareg*") == ""
