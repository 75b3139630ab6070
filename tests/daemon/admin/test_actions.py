"""revoke and drain."""

import subprocess

import pytest

from tests.daemon.admin.helpers import RED_AND_BLUE, audit, refused, table
from tests.support import OUT, PAGE, pattern


def client_holding(daemon, label):
    (region,) = daemon.json("regions", "--label", label)["regions"]
    return region["holders"][0]["client"]


def test_a_region_ends_for_all_who_share_it(daemon, connect, buffer):
    clients = [connect(daemon), connect(daemon)]
    shared = [client.register_fd(buffer, 0, PAGE, "rw") for client in clients]
    other = clients[0].register_fd(buffer, PAGE, PAGE, "rw")
    region = shared[0].regions["soft0"]

    assert daemon.json("revoke", "region", region) == {"format": 1, "regions": 1, "clients": 0}
    assert daemon.totals() == {"clients": 2, "regions": 1, "leases": 1, "bytes": PAGE}
    for lease in shared:
        with refused("revoked"):
            lease.check()
    other.check()
    assert audit(daemon, event="operator", action="revoke", region=str(region))
    assert audit(daemon, event="revocation", region=str(region))


@pytest.mark.host
@pytest.mark.guest
@pytest.mark.parametrize("target", ["region", "client", "tenant"])
def test_when_revoke_returns_a_peer_is_refused(start_daemon, connect, target):
    daemon = start_daemon(RED_AND_BLUE)
    red, blue = connect(daemon, "red"), connect(daemon, "blue")
    inbox = red.allocate(PAGE, "w", label="inbox")
    memory, remote = inbox.memory, inbox.remote()
    source = blue.allocate(PAGE)
    # Another client's endpoint, which outlives the revocation of the first.
    ours, theirs = connect(daemon, "red").endpoint(), blue.endpoint()
    ours.connect(theirs.address)
    theirs.connect(ours.address)
    source.memory[:] = pattern(PAGE, 1)
    theirs.write(source, remote).wait()

    (region,) = inbox.regions.values()
    names = {"region": region, "client": client_holding(daemon, "inbox"), "tenant": "red"}
    daemon.ctl("revoke", target, names[target])

    source.memory[:] = pattern(PAGE, 2)
    with refused("peer" if target == "tenant" else "remote_access"):
        theirs.write(source, remote).wait()
    assert memory == pattern(PAGE, 1)


def test_a_client_ends_with_the_regions_that_it_shares(daemon, connect, buffer):
    target, bystander = connect(daemon), connect(daemon)
    leases = [target.register_fd(buffer, 0, PAGE, "w"),
              target.register_fd(buffer, PAGE, PAGE, "w", label="alone"),
              bystander.register_fd(buffer, 0, PAGE, "w")]
    kept = bystander.register_fd(buffer, 2 * PAGE, PAGE, "w")

    done = daemon.ctl("revoke", "client", client_holding(daemon, "alone"))
    assert done.stdout == "Revoked 2 regions and disconnected 1 client.\n"
    assert daemon.totals() == {"clients": 1, "regions": 1, "leases": 1, "bytes": PAGE}
    assert not any(lease.valid for lease in leases) and kept.valid


def test_a_tenant_ends_alone_and_may_come_back(start_daemon, connect, buffer):
    daemon = start_daemon(RED_AND_BLUE)
    *reds, blue = (connect(daemon, tenant).register_fd(buffer, 0, PAGE)
                   for tenant in ("red", "red", "blue"))
    assert daemon.json("revoke", "tenant", "red") == {"format": 1, "regions": 1, "clients": 2}
    assert daemon.totals() == {"clients": 1, "regions": 1, "leases": 1, "bytes": PAGE}
    assert not any(lease.valid for lease in reds) and blue.valid
    assert connect(daemon, "red").register_fd(buffer, 0, PAGE).valid


@pytest.mark.parametrize("args", [
    "revoke region 99", "revoke client 99", "revoke tenant nobody", "drain tenant nobody",
    "drain tenant uid:007", "drain device soft9", "undrain device soft9"])
def test_an_unknown_target_is_an_error(daemon, args):
    _, noun, name = args.split()
    done = daemon.ctl(*args.split(), check=False)
    assert done.returncode == 1 and f"no {noun} {name}; see `rdmaregctl {noun}s`" in done.stderr


@pytest.mark.parametrize("fault, state", [("hang", "deregistering"), ("fail", "stuck")])
def test_revoke_admits_that_the_nic_has_not_let_go(start_daemon, connect, buffer, tmp_path, fault,
                                                   state):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    lease = connect(daemon).register_fd(buffer, 0, PAGE, "w")
    region = lease.regions["soft0"]
    (tmp_path / f"{fault}_deregister").touch()

    done = daemon.ctl("revoke", "region", region, "--timeout", "5s", check=False)
    assert done.returncode == 1 and "may still reach" in done.stderr
    assert [row["STATE"] for row in table(daemon, "regions")] == [state]
    assert daemon.status()["bytes"] == PAGE

    (tmp_path / f"{fault}_deregister").unlink()
    if fault == "fail":
        daemon.ctl("revoke", "region", region)
    daemon.wait_for(regions=0, bytes=0)


def test_a_drained_device_keeps_what_it_has_and_gets_nothing_new(start_daemon, connect, buffer):
    daemon = start_daemon(devices=["soft", "soft"])
    client = connect(daemon)
    old = [client.register_fd(buffer, 0, PAGE, devices=name) for name in ("soft0", "soft1")]

    assert daemon.json("drain", "device", "soft0") == {"format": 1, "regions": 1, "endpoints": 0}
    assert "healthy,draining" in daemon.ctl("devices").stdout
    assert all(lease.valid for lease in old)
    assert client.register_fd(buffer, PAGE, PAGE).devices == ["soft1"]
    with refused("draining", "soft0"):
        client.register_fd(buffer, PAGE, PAGE, devices="soft0")
    with refused("draining", "soft0"):
        client.endpoint(device="soft0")

    daemon.ctl("undrain", "device", "soft0")
    assert client.register_fd(buffer, PAGE, PAGE).devices == ["soft0"]
    assert audit(daemon, action="drain", device="soft0")
    assert audit(daemon, action="undrain", device="soft0")


def test_a_drained_tenant_stays_so_through_a_reload(start_daemon, connect, buffer):
    daemon = start_daemon(RED_AND_BLUE)
    red = connect(daemon, "red")
    old = red.register_fd(buffer, 0, PAGE)
    assert "has 1 region and 0 endpoints" in daemon.ctl("drain", "tenant", "red").stdout
    daemon.ctl("reload")

    assert [row["STATE"] for row in table(daemon, "tenants")] == ["active", "draining"]
    with refused("draining", "red"):
        red.register_fd(buffer, PAGE, PAGE)
    with refused("draining", "red"):
        connect(daemon, "red")
    assert old.valid and connect(daemon, "blue").register_fd(buffer, 0, PAGE).valid
    old.release()

    daemon.ctl("undrain", "tenant", "red")
    assert red.register_fd(buffer, PAGE, PAGE).valid


def test_a_user_can_be_kept_out_before_it_has_connected(daemon, spawn):
    daemon.ctl("drain", "tenant", "uid:1007")
    assert spawn(daemon, uid=1007).run("rdmareg.probe().error.reason") == "draining"
    assert spawn(daemon, uid=1008).run("rdmareg.probe().error") is None


def test_drains_outlast_a_restart_until_they_are_undone(start_daemon, connect, buffer):
    daemon = start_daemon(RED_AND_BLUE, devices=["soft,soft"])
    daemon.ctl("drain", "device", "soft0")
    daemon.ctl("drain", "tenant", "red")
    daemon.restart()
    with refused("draining", "red"):
        connect(daemon, "red")
    with connect(daemon, "blue") as blue:
        assert blue.register_fd(buffer, 0, PAGE).devices == ["soft1"]

    daemon.ctl("undrain", "device", "soft0")
    daemon.ctl("undrain", "tenant", "red")
    daemon.restart()
    assert connect(daemon, "red").register_fd(buffer, 0, PAGE).devices == ["soft0"]


def test_draining_the_host_lets_clients_finish_and_waits_for_the_last(daemon, connect, buffer):
    client = connect(daemon)
    impatient = daemon.ctl("drain", "host", "--wait", "1ms", check=False)
    assert impatient.returncode == 1 and "still has 1 client" in impatient.stderr
    with refused("draining", "this host"):
        connect(daemon)

    with subprocess.Popen([OUT / "bin/rdmaregctl", "--runtime-dir", daemon.runtime_dir, "drain",
                           "host"], stderr=subprocess.PIPE, text=True) as waiting:
        assert waiting.stderr.readline() == "Waiting for 1 client to leave.\n"
        assert client.register_fd(buffer, 0, PAGE).valid and waiting.poll() is None
        client.close()
    assert waiting.returncode == 0

    daemon.restart()
    assert "undrain host" in daemon.ctl("status").stdout
    daemon.ctl("undrain", "host")
    connect(daemon)
