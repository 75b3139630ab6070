"""What the configuration file says, as tenants meet it."""

import grp
import json
import os
import pwd
import re
import signal
import subprocess
import tomllib

import pytest

from tests.daemon.admin.helpers import RED_AND_BLUE, audit, refused, reload, table
from tests.support import DEADLINE, OUT, PAGE, ROOT, wait_until


def rdmaregd(*args):
    return subprocess.run([OUT / "bin/rdmaregd", *args], capture_output=True, text=True,
                          timeout=DEADLINE)


# For each quota: how much one step takes, what the step is, and the remedy that a refusal offers.
STEPS = {
    "bytes": (PAGE, lambda client, fd, i: client.register_fd(fd, i * PAGE, PAGE), "release"),
    "host_bytes": (PAGE, lambda client, fd, i: client.register_fd(fd, i * PAGE, PAGE), "release"),
    "mappings": (1, lambda client, fd, i: client.allocate(PAGE), "release"),
    "regions": (1, lambda client, fd, i: client.register_fd(fd, i, 1, "w"), "release"),
    "leases": (1, lambda client, fd, i: client.register_fd(fd, i, 1, "w"), "release"),
    "endpoints": (1, lambda client, fd, i: client.endpoint(), "close"),
}


@pytest.mark.parametrize("quota", STEPS)
def test_a_refusal_names_limit_use_and_remedy(start_daemon, connect, buffer, quota):
    amount, step, remedy = STEPS[quota]
    limit = 3 * amount
    daemon = start_daemon(f"{RED_AND_BLUE}limits.{quota} = {limit}")
    red, blue = connect(daemon, "red"), connect(daemon, "blue")
    held = [step(red, buffer, i) for i in range(3)]

    with refused("quota", f"tenant red uses {limit} of its `{quota}` limit of {limit}", remedy):
        step(red, buffer, 3)
    assert (red.quota()[quota].used, red.quota()[quota].limit) == (limit, limit)
    assert blue.quota()[quota].used == 0
    held += [step(blue, buffer, i) for i in range(4)]

    getattr(held[0], remedy)()
    held.append(step(red, buffer, 3))
    assert red.quota()[quota].used == limit


def test_the_quota_on_clients_counts_those_connected_now(start_daemon, connect):
    daemon = start_daemon(f"{RED_AND_BLUE}limits.clients = 2")
    first, second = connect(daemon, "red"), connect(daemon, "red")
    with refused("quota", "uses 2 of its `clients` limit of 2", "close a connection"):
        connect(daemon, "red")
    connect(daemon, "blue")
    first.close()
    wait_until(lambda: second.quota()["clients"].used == 1)
    connect(daemon, "red")


@pytest.mark.parametrize("quota", ["descriptors", "requests"])
def test_quotas_on_work_in_progress_refuse_too(start_daemon, connect, buffer, quota):
    daemon = start_daemon(RED_AND_BLUE)
    red = connect(daemon, "red")
    reload(daemon, f"{RED_AND_BLUE}limits.{quota} = 0")
    with refused("quota", f"uses 0 of its `{quota}` limit of 0", "fewer calls"):
        red.register_fd(buffer, 0, PAGE)
    reload(daemon, f"{RED_AND_BLUE}limits.{quota} = 1")
    assert all(red.register_fd(buffer, i, 1).valid for i in range(20))


def test_a_host_budget_binds_all_and_reveals_nobody(start_daemon, connect, buffer):
    daemon = start_daemon(f"host.limits.bytes = {10 * PAGE}{RED_AND_BLUE}")
    held = connect(daemon, "red").register_fd(buffer, 0, 7 * PAGE)
    blue = connect(daemon, "blue")
    with refused("quota", "the host", f"`bytes` limit of {10 * PAGE}"):
        blue.register_fd(buffer, 0, 4 * PAGE)
    (refusal,) = audit(daemon, event="refusal", tenant="blue")
    for secret in (str(7 * PAGE), str(3 * PAGE), "red "):
        assert secret not in refusal["message"] + repr(blue.describe())
    held.release()
    assert blue.register_fd(buffer, 0, 10 * PAGE).valid


@pytest.mark.native("it has no SO_PEERGROUPS")
def test_users_and_groups_decide_the_tenant(start_daemon, spawn):
    nobody, staff = pwd.getpwnam("nobody").pw_uid, grp.getgrnam("staff").gr_gid
    daemon = start_daemon("""
        [tenants.zeta]
        groups = ["staff"]
        [tenants.alpha]
        groups = [3000]
        [tenants.named]
        users = ["nobody", 1001]
    """)

    def tenant(uid, **identity):
        return spawn(daemon, uid=uid, **identity).run("rdmareg.connect().describe().tenant")

    assert tenant(nobody) == tenant(1001, groups=[staff]) == "named"
    assert tenant(1002, gid=3000) == tenant(1003, groups=[3000]) == "alpha"
    assert tenant(1004, groups=[3000, staff]) == "zeta"
    assert tenant(1005) == "uid:1005"


def test_unlisted_users_can_be_kept_out(start_daemon, spawn):
    daemon = start_daemon("host.admit_unlisted = false\ntenants.red.users = [1001]")
    assert spawn(daemon, uid=1001).run("rdmareg.probe().error") is None
    assert "uid 1002 belongs to no tenant" in spawn(daemon, uid=1002).run(
        "rdmareg.probe().error.message")
    assert audit(daemon, event="refusal", tenant="(unlisted)", reason="denied")


def test_a_directory_decides_the_tenant_and_is_closed_to_other_users(start_daemon, connect, spawn):
    daemon = start_daemon(f"{RED_AND_BLUE}[tenants.us]\nusers = [{os.getuid()}]")
    assert connect(daemon).describe().tenant == "us"
    assert connect(daemon, "red").describe().tenant == "red"
    assert "ermission" in spawn(daemon, uid=1001).run(
        "rdmareg.probe(path).error.message", path=str(daemon.runtime_dir / "tenants/red"))


def test_a_tenant_sees_and_uses_only_its_devices(start_daemon, connect, buffer):
    daemon = start_daemon(f'defaults.devices = ["soft1"]{RED_AND_BLUE}devices = "any"',
                          devices=["soft", "soft"])
    blue = connect(daemon, "blue")
    assert [device.name for device in blue.devices()] == ["soft1"]
    assert blue.register_fd(buffer, 0, PAGE).devices == ["soft1"]
    with refused("denied", "may not use soft0"):
        blue.register_fd(buffer, 0, PAGE, devices="soft0")
    with refused("denied"):
        blue.endpoint(device="soft0")
    assert connect(daemon, "red").register_fd(buffer, 0, PAGE, devices="soft0").valid


def test_endpoints_keep_to_the_fabrics_rules(start_daemon, connect):
    daemon = start_daemon(RED_AND_BLUE + """
        peers = "192.0.2.2/32"
        sources = "192.0.2.2/32"
        traffic_class = { default = 106, allowed = [0] }
        service_level.allowed = [3]
    """, devices=["soft", "soft"])
    red, blue = connect(daemon, "red"), connect(daemon, "blue")
    outside, inside = blue.endpoint(device="soft0"), blue.endpoint(device="soft1")

    endpoint = red.endpoint(traffic_class=106, service_level=3)
    with refused("denied", "192.0.2.1"):
        endpoint.connect(outside.address)
    endpoint.connect(inside.address)
    for forbidden in ({"device": "soft0"}, {"traffic_class": 8}, {"service_level": 4}):
        with refused("denied"):
            red.endpoint(**forbidden)
        blue.endpoint(**forbidden).close()


def test_a_reload_binds_new_work_and_takes_nothing_away(start_daemon, connect, buffer):
    daemon = start_daemon(RED_AND_BLUE)
    red, blue = connect(daemon, "red"), connect(daemon, "blue")
    held = red.register_fd(buffer, 0, 4 * PAGE)

    said = reload(daemon, 'tenants.green.directory = true\n'
                          '[tenants.red]\ndirectory = true\nlimits.bytes = "1 kib"')
    assert "tenant blue is no longer in the file" in said and "tenant red" not in said
    assert held.valid and blue.describe().tenant == "blue"
    with refused("quota", "limit of 1024"):
        red.register_fd(buffer, 4 * PAGE, PAGE)
    assert sorted(os.listdir(daemon.runtime_dir / "tenants")) == ["green", "red"]
    assert connect(daemon, "green").describe().tenant == "green"
    quotas = table(daemon, "tenants", "--quotas", "--tenant", "red")
    assert (quotas[0]["QUOTA"], quotas[0]["LIMIT"]) == ("bytes", "1 KiB")


@pytest.mark.parametrize("spoil, cause", [
    (lambda path: path.write_text('[defaults.limits]\nleases = 9\nbytes = "lots"'),
     "rdmareg.toml:3: defaults.limits.bytes: expected a size"),
    (lambda path: path.unlink(), "No such file"),
    (lambda path: (path.unlink(), os.mkfifo(path)), "expected a regular file"),
])
def test_a_bad_file_leaves_the_running_policy_alone(start_daemon, connect, spoil, cause):
    daemon = start_daemon("defaults.limits.leases = 5")
    client = connect(daemon)
    spoil(daemon.config_path)
    done = daemon.ctl("reload", check=False)
    assert done.returncode == 1 and cause in done.stderr
    assert cause in daemon.status()["config_error"]
    assert client.quota()["leases"].limit == 5

    daemon.config_path.unlink(missing_ok=True)
    reload(daemon, "defaults.limits.leases = 6")
    assert client.quota()["leases"].limit == 6 and daemon.status()["config_error"] == ""


def test_sighup_reloads_and_logs_a_failure(start_daemon, connect):
    daemon = start_daemon("")
    client = connect(daemon)
    daemon.config_path.write_text("defaults.limits.leases = 7")
    os.kill(daemon.pid, signal.SIGHUP)
    assert audit(daemon, action="reload", file=str(daemon.config_path))
    assert client.quota()["leases"].limit == 7

    daemon.config_path.write_text("defaults.limits.lease = 8")
    os.kill(daemon.pid, signal.SIGHUP)
    wait_until(lambda: "did you mean `leases`?" in daemon.log())
    assert client.quota()["leases"].limit == 7


def test_the_file_names_the_devices_unless_a_flag_does(start_daemon):
    config = 'daemon.devices = ["soft", "soft"]'
    assert start_daemon(config, devices=["soft"]).status()["devices"] == 1
    daemon = start_daemon(config, devices=())
    assert daemon.status()["devices"] == 2

    said = reload(daemon, 'daemon.devices = ["soft"]\ndefaults.devices = ["mlx5_9"]')
    assert "next restart" in said and "mlx5_9" in said
    assert daemon.status()["devices"] == 2


def test_a_bad_file_fails_the_check_and_the_start(tmp_path):
    path = tmp_path / "new.toml"
    path.write_text(RED_AND_BLUE)
    for args in (["--check-config", path], ["--check-config", "--config", path]):
        done = rdmaregd(*args)
        assert (done.returncode, done.stdout) == (0, f"{path} is valid, and names 2 tenants.\n")

    path.write_text('\n"\\u001b[2J" = 1')
    for args in (["--check-config"], ["--device", "soft", "--runtime-dir", tmp_path / "run"]):
        done = rdmaregd("--config", path, *args)
        assert done.returncode == 1 and rf"{path}:2: \x1b[2J: unknown key" in done.stderr
    assert not (tmp_path / "run").exists()


def test_a_removed_tenant_keeps_its_limits(start_daemon, connect):
    daemon = start_daemon(f"{RED_AND_BLUE}limits.bytes = {PAGE}")
    red = connect(daemon, "red")
    assert "under its old limits" in reload(daemon, "")
    with refused("quota", f"limit of {PAGE}"):
        red.allocate(2 * PAGE)


def test_conf_d_is_read_in_order_and_later_keys_win(start_daemon, connect):
    daemon = start_daemon(f"{RED_AND_BLUE}limits.names = 1\nlimits.leases = 2")
    folder = daemon.folder / "conf.d"
    folder.mkdir()
    (folder / "20-late.toml").write_text("tenants.red.limits.names = 4")
    (folder / "10-early.toml").write_text("tenants.red.limits.names = 3\ndefaults.limits.regions=5")
    for ignored in ("30.toml~", ".#30.toml", "30.toml.dpkg-old"):
        (folder / ignored).write_text("junk")
    daemon.ctl("reload")
    quota = connect(daemon, "red").quota()
    assert [quota[name].limit for name in ("leases", "names", "regions")] == [2, 4, 5]
    assert [os.path.basename(path) for path in daemon.json("policy")["files"]] == [
        "rdmareg.toml", "10-early.toml", "20-late.toml"]

    (folder / "30.toml").write_text("\njunk = 1")
    assert "conf.d/30.toml:2: junk: unknown key" in daemon.ctl("reload", check=False).stderr
    folder.chmod(0o777)
    assert "chmod o-w" in daemon.ctl("reload", check=False).stderr
    folder.chmod(0o755)
    if os.geteuid() == 0:
        os.chown(folder, 1001, 1001)
        assert "belong to root" in daemon.ctl("reload", check=False).stderr


def test_the_printed_policy_has_every_key_and_reads_back_as_itself(start_daemon):
    sample = re.sub(r"(?m)^#(?=\S)", "", (ROOT / "deploy/rdmareg.toml").read_text())
    daemon = start_daemon(sample + "[tenants.'a.b']\nusers = 7\nmax_name_ttl = '90.5s'",
                          args=["--metrics", "off"])
    assert daemon.status()["metrics_address"] == ""
    printed = daemon.ctl("policy").stdout

    def keys(table):
        return {f"{key}.{inner}" if key == "limits" else key for key, value in table.items()
                for inner in (value if key == "limits" else [None])}

    given, shown = tomllib.loads(sample), tomllib.loads(printed)
    assert all(keys(given[name]) <= keys(shown[name]) for name in ("host", "defaults"))
    for name, each in given["tenants"].items():
        assert keys(each) <= keys(shown["tenants"][name])
    assert shown["tenants"]["training"]["limits"]["bytes"] == "640GiB"
    reload(daemon, printed)
    assert daemon.ctl("policy").stdout == printed


def test_policy_says_which_tenant_a_user_or_process_would_get(start_daemon, spawn):
    daemon = start_daemon(f"""
        host.admit_unlisted = false
        tenants.red = {{ groups = [{pwd.getpwnam("nobody").pw_gid}, 3000], limits.names = 3 }}
    """)
    process = spawn(daemon, uid=1001, groups=[3000])
    for subject in (["--user", "nobody"], ["--pid", process.pid]):
        report = daemon.json("policy", *subject)
        assert (report["tenant"], report["tables"][0]["settings"]["limits.names"]) == ("red", "3")
    assert "# Refused: uid 1002 belongs to no" in daemon.ctl("policy", "--user", 1002).stdout
    assert "no user no-such" in daemon.ctl("policy", "--user", "no-such", check=False).stderr


def test_wrong_usage_ends_with_status_2_and_failures_are_json_if_asked(daemon):
    for args in (["--no-such-flag"], ["--log-level", "loud"], ["--device"], ["--device", ","]):
        assert rdmaregd(*args).returncode == 2
    for args, status, reason in [(["revoke", "region", 99], 1, "not_found"),
                                 (["revoke", "region", "x"], 2, "invalid")]:
        done = daemon.ctl(*args, "--json", check=False)
        error = json.loads(done.stdout)["error"]
        assert (done.returncode, error["reason"]) == (status, reason)
        assert error["message"] in done.stderr


@pytest.mark.parametrize("devices, allowed", [
    ("^soft0", "12"), ("soft[0,2]", "02"), ("soft[0, 1], ^soft0", "1"), ("soft0:1", "")])
def test_devices_as_nccl_users_write_them(start_daemon, connect, devices, allowed):
    daemon = start_daemon(f'[tenants.red]\ndirectory = true\ndevices = "{devices}"', ["soft"] * 3)
    assert "".join(nic.name[-1] for nic in connect(daemon, "red").devices()) == allowed
    assert ("with no port" in daemon.log()) == (not allowed)
