"""The figures about traffic, and who may see them."""

import datetime
import json
import subprocess

import pytest

from tests.daemon.admin.helpers import RED_AND_BLUE
from tests.support import DEADLINE, OUT, public_out, run_as, wait_until
from tests.transfer.support import pair, stalled_pair

MIB = 1 << 20


def figures(daemon):
    return daemon.json("top", "--count", 1)


@pytest.mark.host
@pytest.mark.guest
def test_what_a_peer_reads_shows_on_the_port_and_under_the_tenant(start_daemon, connect):
    daemon = start_daemon(RED_AND_BLUE)
    red, blue = connect(daemon, "red"), connect(daemon, "blue")
    (before,) = figures(daemon)["ports"]
    reader, owner = pair(blue, red, mtu=1024)
    offered, inbox = red.allocate(MIB, "r"), blue.allocate(MIB)
    reader.read(inbox, offered.remote()).wait()

    def port():
        (found,) = figures(daemon)["ports"]
        return found if found["tenants"][1]["peer_packets"] else None

    after = wait_until(port)
    assert after["tenants"] == [
        {"tenant": "blue", "posted_bytes": MIB, "peer_packets": 0, "peer_bytes": 0},
        {"tenant": "red", "posted_bytes": 0, "peer_packets": 1024, "peer_bytes": MIB}]
    assert after["counters"]["sent_packets"] - before["counters"]["sent_packets"] >= 1024

    reader.read(inbox, offered.remote()).wait()
    owner.close()  # Its last packets are counted as it goes.
    wait_until(lambda: port()["tenants"][1]["peer_bytes"] == 2 * MIB)


@pytest.mark.guest
def test_a_plain_verbs_programs_traffic_shows_and_is_nobodys(daemon, rxe1):
    (before,) = figures(daemon)["ports"]
    command = ["ib_write_bw", "-x", "1", "-s", "65536", "-n", "8", "-F"]
    with subprocess.Popen([*command, "-d", rxe1]) as server:
        wait_until(lambda: not subprocess.call([*command, "-d", "rxe0", "127.0.0.1"])
                   or server.poll() is not None)
    (after,) = figures(daemon)["ports"]
    assert after["counters"]["sent_packets"] - before["counters"]["sent_packets"] >= 128
    assert after["tenants"] == []


def test_each_client_has_its_own_figures_and_the_tenant_their_sum(start_daemon, connect):
    daemon = start_daemon(RED_AND_BLUE + 'weight = 4\nlimits.bandwidth = "1GB/s"')
    first, second = connect(daemon, "red"), connect(daemon, "red")
    (a, _), target = pair(first), first.allocate(MIB, "w")
    with first.register(bytearray(300)) as staged:
        a.write(staged, target.remote()).wait()
    a.write((target, 0, 1000), target.remote(), 1000).wait()
    stuck, _peer = stalled_pair(second)
    stuck.send(None)
    wait_until(lambda: figures(daemon)["tenants"][0]["queue_depth"] == 2)

    now = figures(daemon)
    red = now["tenants"][0]
    assert [(each["counters"]["operations"], each["counters"]["transferred_bytes"],
             each["counters"]["staged_bytes"], each["queue_depth"])
            for each in (*now["clients"], red)] == [(2, 1300, 300, 0), (0, 0, 0, 2),
                                                    (2, 1300, 300, 2)]
    assert (red["weight"], red["bandwidth_limit"], sum(red["latency"]["counts"])) == (4, 10**9, 2)
    rows = daemon.ctl("top", "--clients", "--count", 1).stdout.splitlines()[3:5]
    assert [row.split()[-4] for row in rows] == ["0", "2"]


def test_tops_json_has_the_time_and_rates_that_add_up(start_daemon, connect, tmp_path):
    daemon = start_daemon(RED_AND_BLUE, devices=[f"soft:faults={tmp_path}"])
    red = connect(daemon, "red")
    (a, _), memory = pair(red), red.allocate(2 * MIB, "w")
    command = [OUT / "bin/rdmaregctl", "--runtime-dir", daemon.runtime_dir, "top", "--json"]
    with subprocess.Popen([*command, "--interval=100ms"], stdout=subprocess.PIPE) as top:
        try:
            frames = [json.loads(top.stdout.readline())]
            a.write((memory, 0, MIB), memory.remote(), MIB).wait()
            (tmp_path / "new").mkdir()  # Another program sends 8 MiB.
            (tmp_path / "new/port_xmit_data").write_text(str(2 * MIB))
            (tmp_path / "new").rename(tmp_path / "counters")
            while frames[-1]["ports"][0]["counters"]["sent_bytes"] < 9 * MIB:
                frames.append(json.loads(top.stdout.readline()))
            frames.append(json.loads(top.stdout.readline()))
        finally:
            top.kill()

    def total(rate):
        return pytest.approx(sum(rate(f) * f["interval_seconds"] for f in frames), rel=0.01)

    assert MIB == total(lambda f: f["tenant_rates"][0]["per_second"]["transferred_bytes"])
    assert MIB == total(lambda f: f["client_rates"][0]["per_second"]["transferred_bytes"])
    assert 9 * MIB == total(lambda f: f["port_rates"][0]["per_second"]["sent_bytes"])
    # A sample may see the write on the port before it sees it under the tenant, or after.
    rest = sum(f["port_rates"][0]["unattributed_bytes"] * f["interval_seconds"] for f in frames)
    assert 5.9 * MIB < rest < 10.1 * MIB
    assert sum(f["tenant_rates"][0]["p99_microseconds"] != 0 for f in frames) == 1
    time = datetime.datetime.fromisoformat(frames[0]["time"].replace("Z", "+00:00"))
    assert abs(datetime.datetime.now(datetime.timezone.utc) - time).total_seconds() < DEADLINE


def test_the_first_frame_of_top_has_rates(start_daemon, connect):
    daemon = start_daemon(RED_AND_BLUE + 'limits.bandwidth = "1MB/s"')
    red = connect(daemon, "red")
    (a, _), memory = pair(red), red.allocate(512 * MIB, "w")
    a.write(memory, memory.remote())
    wait_until(lambda: figures(daemon)["tenant_rates"][0]["per_second"]["transferred_bytes"])


def ctl_as(daemon, uid, *args, **identity):
    return run_as(uid, public_out() / "bin/rdmaregctl", "--runtime-dir", daemon.runtime_dir, *args,
                  **identity)


@pytest.fixture
def two_users(start_daemon, spawn):
    daemon = start_daemon("daemon.reader_groups = [4000]")
    jobs = [spawn(daemon, uid=uid) for uid in (1000, 1001)]
    for job in jobs:
        job.run("client = rdmareg.connect(); held = client.allocate(1), client.endpoint()")
    return daemon, jobs


def test_a_user_sees_their_own_tenant_and_no_other(two_users):
    daemon, (own, other) = two_users
    for args in (["top", "--count=1"], ["top", "--count=1", "--json"], ["tenants"], ["clients"],
                 ["regions"], ["endpoints"], ["explain", str(own.pid), "--interval=1ms"]):
        done = ctl_as(daemon, 1000, *args)
        assert "uid:1000" in done.stdout and "uid:1001" not in done.stdout, done
    for args in (["clients", "--tenant=uid:1001"], ["explain", "uid:1001"],
                 ["explain", str(other.pid)], ["status"], ["policy", "--user=1001"]):
        done = ctl_as(daemon, 1000, *args)
        assert (done.returncode, done.stdout) == (1, "") and "not a valid" not in done.stderr, done


@pytest.mark.native("it has no SO_PEERGROUPS")
def test_a_reader_sees_everything_and_changes_nothing(two_users):
    daemon, _ = two_users
    for args in (["top", "--count=1"], ["tenants"], ["clients"], ["regions"], ["endpoints"]):
        done = ctl_as(daemon, 1002, *args, groups=[4000])
        assert "uid:1000" in done.stdout and "uid:1001" in done.stdout, done
    assert '"regions":2' in ctl_as(daemon, 1002, "status", "--json", groups=[4000]).stdout
    for args, words in (["status"], "shown only to root"), (["policy", "--user=1001"], "uid:1001"):
        shown = ctl_as(daemon, 1002, *args, groups=[4000]).stdout
        assert words in shown and "built-in" not in shown, shown
    for args in (["revoke", "tenant", "uid:1000"], ["drain", "device", "soft0"], ["reload"]):
        done = ctl_as(daemon, 1002, *args, groups=[4000])
        assert done.returncode == 1 and "for root and the daemon's own user" in done.stderr
    assert daemon.status()["regions"] == 2

    daemon.config_path.write_text("")
    daemon.ctl("reload")
    assert "uid:1000" not in ctl_as(daemon, 1002, "tenants", groups=[4000]).stdout
