"""A tenant for each cgroup, with cgroups that the test makes in the guest."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.daemon.admin.helpers import audit
from tests.daemon.service import wire
from tests.names.helpers import listed, refused, remove_all
from tests.names.test_store import Managed
from tests.support import PAGE, Status, pattern, wait_until

pytestmark = [pytest.mark.guest, pytest.mark.stock]

ROOT = Path("/sys/fs/cgroup")
POLICY = f"""
[tenants.batch]
cgroups = "/jobs/job_*"
limits.bytes = {256 * PAGE}
[tenants.service]
cgroups = "/jobs/kept"
keep_names = true
[tenants.own]
cgroups = "/jobs/delegated/*"
"""
PUBLISH = """
    client = rdmareg.connect()
    lease = client.create("weights", PAGE, "rw")
    lease.commit()
    client.describe().tenant"""


def move(pid, cgroup):
    (ROOT / cgroup).mkdir(parents=True, exist_ok=True)
    (ROOT / cgroup / "cgroup.procs").write_text(str(pid))


def remove(cgroup):
    for folder, _, _ in os.walk(ROOT / cgroup, topdown=False):
        os.rmdir(folder)


@pytest.fixture
def enter(spawn):
    """enter(daemon, cgroup) is a process of one user in that cgroup."""
    with contextlib.ExitStack() as stack:
        stack.callback(remove, "jobs")

        def start(daemon, cgroup):
            process = stack.enter_context(spawn(daemon, uid=1000))
            move(process.pid, cgroup)
            return process

        yield start


def tenants(daemon):
    return [tenant["name"] for tenant in daemon.json("tenants")["tenants"]]


def metrics(daemon):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{daemon.status()['metrics_address']}/metrics") as answer:
        return answer.read().decode()


def test_two_jobs_of_a_user_share_nothing_and_each_ends_with_its_cgroup(start_daemon, enter, peer):
    daemon = start_daemon(POLICY, args=["--metrics", "0"])
    first, second = enter(daemon, "jobs/job_1/step_0"), enter(daemon, "jobs/job_2")
    tenant = first.run(PUBLISH)
    assert tenant == f"batch/job_1#{(ROOT / 'jobs/job_1').stat().st_ino}"
    assert first.run("client.quota()['bytes'].limit") == 256 * PAGE
    with refused("not_found"):
        second.run("client = rdmareg.connect(); client.open('weights')")
    assert daemon.json("policy", "--pid", first.pid)["tenant"] == tenant
    assert tenant in daemon.ctl("clients").stdout and f'tenant="{tenant}"' in metrics(daemon)

    keys = first.run("lease.address, lease.rkey")
    peer.pair_with(first)
    assert peer.write(*keys, pattern(PAGE)) == Status.SUCCESS
    assert first.run("bytes(lease.memory)") == pattern(PAGE)

    # A process that gets out of the job cannot take the job's memory along.
    move(first.pid, "jobs/outside")
    remove("jobs/job_1")
    daemon.wait_for(names=0, regions=0, clients=1)
    assert peer.write(*keys, pattern(PAGE, 1)) != Status.SUCCESS
    assert first.run("bytes(lease.memory)") == pattern(PAGE)
    assert first.run("lease.valid") is False and listed(daemon) == {}
    first.kill()  # Its sockets stay charged to the tenant until it closes them.
    wait_until(lambda: tenant not in tenants(daemon), "the job's tenant to go")
    assert audit(daemon, event="job", action="end", tenant=tenant, cgroup="/jobs/job_1")
    assert "job_1" not in metrics(daemon) and "job_2" in metrics(daemon)


@pytest.mark.slow
def test_cgroups_that_a_user_can_make_bring_no_new_quota(start_daemon, enter):
    daemon = start_daemon(POLICY)
    process = enter(daemon, "jobs/job_1")
    (ROOT / "jobs/delegated").mkdir()
    for cgroup in ("jobs/job_1", "jobs/delegated"):
        os.chown(ROOT / cgroup, 1000, 1000)

    def tenant_in(cgroup):
        process.run("os.makedirs(path, exist_ok=True)", path=str(ROOT / cgroup))
        move(process.pid, cgroup)
        return process.run("rdmareg.connect().describe().tenant")

    assert tenant_in("jobs/job_1") == tenant_in("jobs/job_1/job_2") != "uid:1000"
    assert tenant_in("jobs/delegated/a") == "uid:1000"
    assert "a user could have made it" in daemon.json("policy", "--pid", process.pid)["why"]
    daemon.ctl("drain", "tenant", "uid:1000")
    with refused("draining"):
        tenant_in("jobs/job_1")


@pytest.mark.slow
def test_a_rule_can_be_for_some_users_jobs_only(start_daemon, enter):
    daemon = start_daemon("""
        tenants.theirs = { cgroups = "/jobs/*", users = 1001 }
        tenants.unknown = { cgroups = "/jobs/*", users = "no-such-user" }
        tenants.ours = { cgroups = "/jobs/*", groups = 1000 }
        tenants.outside.users = 1000
    """)
    assert enter(daemon, "jobs/a:b").run(
        "rdmareg.connect().describe().tenant").startswith("ours/a%3Ab#")


@pytest.mark.slow
def test_a_cgroup_at_the_same_path_gets_the_old_names_only_if_they_are_kept(start_daemon, enter):
    daemon = start_daemon(POLICY)
    for cgroup, expected in [("jobs/kept", ["weights"]), ("jobs/job_1", [])]:
        with enter(daemon, cgroup) as process:
            tenant = process.run(PUBLISH)
        remove(cgroup)
        if expected:
            audit(daemon, event="job", action="end", tenant=tenant)
        successor = enter(daemon, cgroup)
        assert successor.run("[info.name for info in rdmareg.connect().names()]") == expected
    remove_all(daemon)


@pytest.mark.slow
def test_a_restart_keeps_a_running_jobs_names_and_ends_those_of_a_job_that_has_gone(enter):
    with Managed() as daemon:
        daemon.config_path.write_text(POLICY)
        daemon.ctl("reload")
        running, ending = enter(daemon, "jobs/job_1"), enter(daemon, "jobs/job_2")
        tenant = running.run(PUBLISH)
        ending.run(PUBLISH)
        daemon.kill()
        ending.kill()
        remove("jobs/job_2")
        daemon.start()
        wait_until(lambda: tenants(daemon) == [tenant], "one job to be left")
        assert running.run("client.reconnect(); [info.name for info in client.names()]") == [
            "weights"]
        running.kill()
        remove("jobs/job_1")
        wait_until(lambda: not daemon.settle(), "the store to empty")


@pytest.mark.slow
@pytest.mark.parametrize("heir", [1001, 1000])
def test_a_connection_does_not_get_the_job_of_whoever_inherits_its_pid(start_daemon, enter, heir):
    if heir == 1000 and tuple(map(int, os.uname().release.split(".")[:2])) < (6, 5):
        pytest.skip("this kernel has no SO_PEERPIDFD, so only another user's process is ruled out")
    daemon = start_daemon(POLICY)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        daemon.process.send_signal(signal.SIGSTOP)
        path = str(daemon.client_dir / "fd.sock")
        connector = subprocess.Popen(
            [sys.executable, "-c", f"import socket; socket.socket(fileno=0).connect({path!r})"],
            stdin=connection, user=1000)
        assert connector.wait() == 0
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(connector.pid - 1))
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=heir) as other:
            move(other.pid, "jobs/job_1")
            daemon.process.send_signal(signal.SIGCONT)
            assert other.pid == connector.pid
            assert wire.read_refusal(connection)[0] == "denied"
    assert tenants(daemon) == ["(unlisted)"]
