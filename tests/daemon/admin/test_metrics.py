"""The metrics, and the alert rules, dashboard and manual that name them."""

import http.client
import json
import re
import socket
import subprocess

import pytest

from tests.daemon.admin.helpers import HOSTILE, RED_AND_BLUE, crowd, refused, reload
from tests.support import DEADLINE, PAGE, ROOT, wait_until

MONITORING = ROOT / "deploy/monitoring"
ON = "daemon.metrics = 0\n"  # Any free port of the loopback address.


def fetch(address):
    connection = http.client.HTTPConnection(address, timeout=DEADLINE)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()
    finally:
        connection.close()


class Scrape:
    def __init__(self, daemon):
        self.text = fetch(daemon.status()["metrics_address"])
        self.samples = [
            (name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
            for name, labels, value in re.findall(r"^(\w+)(\S*) (\S+)$", self.text, re.MULTILINE)]

    def all(self, name, **wanted):
        return [value for found, labels, value in self.samples
                if found == "rdmareg_" + name and wanted.items() <= labels.items()]

    def __call__(self, name, **wanted):
        (value,) = self.all(name, **wanted)
        return value


def promtool(*args, **options):
    done = subprocess.run([ROOT / "tools/promtool", *args], stdout=subprocess.PIPE,
                          stderr=subprocess.STDOUT, text=True, **options)
    assert done.returncode == 0, done.stdout


def dashboard_queries():
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]


def test_metrics_are_off_until_a_reload_turns_them_on(start_daemon):
    daemon = start_daemon("")
    assert daemon.status()["metrics_address"] == ""
    reload(daemon, ON)
    address = daemon.status()["metrics_address"]
    assert address.startswith("127.0.0.1:") and "rdmareg_devices 1" in fetch(address)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        daemon.config_path.write_text(f"daemon.metrics = {taken.getsockname()[1]}{RED_AND_BLUE}")
        assert "cannot serve metrics" in daemon.ctl("reload", check=False).stderr
    assert daemon.status()["tenants"] == 0 and Scrape(daemon)("config_ok") == 0

    sockets = daemon.descriptors()
    reload(daemon, 'daemon.metrics = "off"')
    assert daemon.status()["metrics_address"] == ""
    wait_until(lambda: daemon.descriptors() < sockets)


def test_metrics_follow_what_tenants_do(start_daemon, connect, buffer):
    daemon = start_daemon(f"{RED_AND_BLUE}limits.bytes = {8 * PAGE}", args=["--metrics", "0"])
    red = connect(daemon, "red")
    first = red.register_fd(buffer, 0, 2 * PAGE, "rw", label=HOSTILE)
    second = connect(daemon, "red").register_fd(buffer, 0, 2 * PAGE, "rw")
    source = red.register_fd(buffer, 2 * PAGE, 100)
    with refused("quota"):
        red.register_fd(buffer, 0, 9 * PAGE)
    near, far = red.endpoint(label=HOSTILE), red.endpoint()
    near.connect(far.address)
    far.connect(near.address)
    near.write(source, first.remote()).wait()

    scrape = Scrape(daemon)
    assert scrape("quota_used", tenant="red", resource="bytes") == daemon.status()["bytes"]
    assert scrape("quota_limit", tenant="red", resource="bytes") == 8 * PAGE
    assert scrape("host_used", resource="clients") == 2
    assert scrape.all("host_limit", resource="bytes") == []
    for name, value in {"regions": 2, "region_bytes": 2 * PAGE + 100, "endpoints": 2}.items():
        assert scrape(name, tenant="red", device="soft0") == value
    for name, value in {"cache_hits_total": 1, "cache_misses_total": 3, "operations_total": 1,
                        "transferred_bytes_total": 100, "registration_seconds_count": 2}.items():
        assert (scrape(name, tenant="red"), scrape(name, tenant="blue")) == (value, 0), name
    assert scrape("operation_seconds_count", tenant="red") == 1
    assert scrape("posted_bytes_total", tenant="red", device="soft0", port="1") == 100
    assert scrape("port_sent_bytes_total") == scrape("port_received_bytes_total") == 100
    assert scrape.all("refusals_total", reason="quota") == [0, 1]
    buckets = scrape.all("registration_seconds_bucket", tenant="red")
    assert buckets == sorted(buckets) and buckets[-1] == 2
    assert "event=grant" not in scrape.text
    ours = [line for line in scrape.text.splitlines(keepends=True) if "rdmareg_" in line]
    promtool("check", "metrics", input="".join(ours))

    daemon.ctl("revoke", "region", second.regions["soft0"])
    assert Scrape(daemon)("revocations_total", tenant="red") == 1


def test_metrics_follow_a_devices_health(start_daemon, connect, buffer, tmp_path):
    daemon = start_daemon(ON, devices=[f"soft:faults={tmp_path}"])
    assert Scrape(daemon)("device_health", state="healthy") == Scrape(daemon)("port_up") == 1
    lease = connect(daemon).register_fd(buffer, 0, PAGE)
    region = lease.regions["soft0"]
    for fault in ("fail_deregister", "link_down"):
        (tmp_path / fault).touch()
    with refused("device"):
        lease.release()
    daemon.ctl("drain", "device", "soft0")
    wait_until(lambda: Scrape(daemon)("device_health", state="down") == 1)

    scrape = Scrape(daemon)
    assert scrape("device_health", state="healthy") == scrape("port_up") == 0
    assert scrape("stuck_regions") == scrape("device_draining") == 1
    (tmp_path / "fail_deregister").unlink()
    daemon.ctl("revoke", "region", region)


def test_tenants_beyond_256_share_a_label(start_daemon, connect, buffer):
    daemon = start_daemon(ON + crowd(256) + RED_AND_BLUE)
    leases = [connect(daemon, name).register_fd(buffer, 0, PAGE) for name in ("red", "blue")]
    scrape = Scrape(daemon)
    assert len({labels["tenant"] for _, labels, _ in scrape.samples if "tenant" in labels}) == 257
    assert scrape("regions", tenant="(other)") == len(leases)
    assert scrape("cache_misses_total", tenant="(other)") == len(leases)
    assert scrape.all("quota_limit", tenant="(other)") == []


def test_the_shared_counters_do_not_fall_when_a_tenant_is_forgotten(start_daemon, connect, buffer):
    daemon = start_daemon(ON + crowd(256))
    with connect(daemon) as client:
        name = client.describe().tenant
        client.register_fd(buffer, 0, PAGE)
    assert Scrape(daemon)("cache_misses_total", tenant="(other)") == 1
    daemon.wait_until_idle()

    # Idle tenants are forgotten when a newcomer finds their number doubled.
    reload(daemon, ON + crowd(600))
    daemon.ctl("undrain", "tenant", "uid:9999")
    assert daemon.json("tenants", "--tenant", name)["tenants"] == []
    assert Scrape(daemon)("cache_misses_total", tenant="(other)") == 1


@pytest.fixture
def exported(start_daemon, connect, buffer):
    """The names of all samples."""
    daemon = start_daemon(ON + 'defaults.limits.bandwidth = "1GB/s"')
    client = connect(daemon)
    with client.register_fd(buffer, 0, PAGE), client.endpoint():
        return {name for name, _, _ in Scrape(daemon).samples if name.startswith("rdmareg_")}


def names_in(path):
    return set(re.findall(r"\brdmareg_\w+", path.read_text()))


def test_each_metric_that_is_named_exists_and_each_that_exists_is_documented(exported):
    for file in ("alerts.yaml", "dashboard.json"):
        assert set() < names_in(MONITORING / file) <= exported
    families = {re.sub("_(bucket|sum|count)$", "", name) for name in exported}
    assert names_in(ROOT / "docs/monitoring.md") == families


def test_the_alerts_are_valid_fire_when_due_and_are_documented():
    promtool("check", "rules", MONITORING / "alerts.yaml")
    promtool("test", "rules", ROOT / "tests/daemon/admin/alerts_test.yaml")
    alerts, documented = (set(re.findall(r"\bRdmareg\w+", path.read_text()))
                          for path in (MONITORING / "alerts.yaml", ROOT / "docs/monitoring.md"))
    assert alerts == documented


def test_the_dashboards_queries_parse(tmp_path):
    rules = [{"record": f"panel:{i}", "expr": query.replace("$__rate_interval", "1m")}
             for i, query in enumerate(dashboard_queries())]
    assert rules
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules")
