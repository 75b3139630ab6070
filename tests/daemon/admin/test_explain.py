"""Each finding of `rdmaregctl explain`, by causing it."""

import contextlib
import itertools
import os
import re
import threading

import pytest

from tests.daemon.admin.helpers import RED_AND_BLUE
from tests.support import PAGE, ROOT, wait_until
from tests.transfer.support import fails, pair, stalled_pair

MIB = 1 << 20


@contextlib.contextmanager
def repeating(step):
    stop = threading.Event()

    def run():
        while not stop.is_set():
            step()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


class Host:
    """A daemon on soft, and a client of the tenant red with a pair of endpoints."""

    def __init__(self, daemon, connect, faults):
        self.daemon, self.faults = daemon, faults
        self.red, self.blue = connect(daemon, "red"), connect(daemon, "blue")
        self.a, self.b = pair(self.red)
        self.target = self.red.allocate(64 * MIB, "w")

    def findings(self, job="red"):
        return self.daemon.json("explain", job, "--interval=100ms")["findings"]

    def expect(self, name, *words, job="red"):
        def find():
            return next((each for each in self.findings(job) if each["id"] == name), None)

        finding = wait_until(find, lambda: f"{name} among {self.findings(job)}")
        assert all(word in finding["text"] + finding["remedy"] for word in words), finding
        assert f"`{name}`" in (ROOT / "docs/monitoring.md").read_text()

    def write(self, length):
        self.a.write((self.target, 0, length), self.target.remote()).wait()


@pytest.fixture
def start(start_daemon, connect, tmp_path):
    def make(config="", soft=""):
        daemon = start_daemon(RED_AND_BLUE + config, devices=[f"soft:faults={tmp_path},{soft}"])
        return Host(daemon, connect, tmp_path)

    return make


def test_a_job_with_nothing_wrong_has_no_finding_and_an_unknown_one_is_an_error(start):
    host = start()
    host.write(MIB)
    assert host.findings() == []
    assert "Nothing on this host" in host.daemon.ctl("explain", "red", "--interval=1ms").stdout
    for job in ("green", "0", "4194305"):
        done = host.daemon.ctl("explain", job, check=False)
        assert done.returncode == 1 and "rdmaregctl clients" in done.stderr


@pytest.mark.native("it has no get_mempolicy")
def test_a_limit_comes_before_a_lesser_finding_and_concerns_only_the_process_that_waits(
        start, spawn):
    host = start('limits.bandwidth = "1MB/s"', soft="numa=7")
    idle = spawn(host.daemon, env={"RDMAREG_DIR": host.daemon.runtime_dir / "tenants/red"})
    idle.run("client = rdmareg.connect()")
    for _ in range(100):
        host.a.write(host.target, host.target.remote())
    host.expect("bandwidth_limit", "976.6 KiB/s", "limits.bandwidth")
    wait_until(lambda: [f["id"] for f in host.findings()] == ["bandwidth_limit", "far_memory"])
    assert host.findings(idle.pid) == []
    text = host.daemon.ctl("explain", "red", "--interval=100ms").stdout
    assert re.search(r"^1\. .*\n   \S", text, re.MULTILINE), text


def test_competition(start):
    host = start()
    ends, memory = pair(host.blue), host.blue.allocate(64 * MIB, "w")
    for _ in range(1000):
        ends[0].write((memory, 0, 32 * MIB), memory.remote(), 32 * MIB)
        host.a.write((host.target, 0, 32 * MIB), host.target.remote(), 32 * MIB)
    host.expect("competition", "turns of blue", "weight")


def test_a_stalled_job_and_then_its_failed_endpoint(start):
    host = start()
    stuck, _ = stalled_pair(host.red)
    host.expect("stalled", "1 request")
    remote = host.target.remote()
    host.target.release()
    with fails("remote_access"):
        host.a.write(host.red.allocate(1), remote).wait()
    host.expect("failed_endpoint", "refused")


def test_staging(start):
    host = start()
    with host.red.register(bytearray(MIB)) as heap:
        with repeating(lambda: host.a.write(heap, host.target.remote()).wait()):
            host.expect("staging", "100%", "allocate")


@pytest.mark.parametrize("node, found", [(0, []), (7, ["far_memory"])])
@pytest.mark.native("it has no get_mempolicy")
def test_far_memory(start, node, found):
    if os.path.exists("/sys/devices/system/node/node1"):
        pytest.skip("this machine has several NUMA nodes, so its memory may be on any")
    host = start(soft=f"numa={node}")
    assert [finding["id"] for finding in host.findings()] == found
    assert host.daemon.json("clients", "--tenant=red")["clients"][0]["far_bytes"] == (
        64 * MIB * len(found))


def test_registrations_refusals_and_small_operations(start, buffer):
    host = start('limits.bytes = "65MiB"')
    with repeating(lambda: host.red.register_fd(buffer, 0, PAGE).release()):
        host.expect("registrations", "keep its lease")

    def too_much():
        with fails("quota"):
            host.red.allocate(2 * MIB)

    with repeating(too_much):
        host.expect("refusals", "--quotas")
    with repeating(lambda: host.write(8)):
        host.expect("small_operations", "batches")


def test_a_driver_that_hangs(start):
    host = start()
    (host.faults / "hang_register").touch()
    with repeating(lambda: host.red.allocate(PAGE)):
        try:
            host.expect("hung_driver", "soft0")
        finally:
            (host.faults / "hang_register").unlink()


def test_a_full_port_and_one_that_is_down(start):
    host = start(soft="speed_mbps=1")
    with repeating(lambda: host.write(MIB)):
        host.expect("port_full", "soft0")
    (host.faults / "link_down").touch()
    host.expect("port_down", "soft0")


@pytest.mark.parametrize("name", ["retransmissions", "receiver_not_ready"])
def test_a_peer_that_is_silent_or_late(start, name):
    host = start()

    def provoke():
        a, b = pair(host.red, ack_timeout_us=10, retries=0, rnr_retries=0)
        if name == "retransmissions":
            b.close()
        with fails("peer"):
            a.send(None).wait()

    with repeating(provoke):
        host.expect(name, "soft0")


def test_what_only_a_fabric_can_cause_is_read_from_the_drivers_counters(start):
    host = start()
    for name, counter in [("link_errors", "counters/symbol_error"),
                          ("congestion", "hw_counters/rp_cnp_handled")]:
        path, values = host.faults / counter, itertools.count()
        path.parent.mkdir()
        with repeating(lambda: path.write_text(str(next(values)))):
            host.expect(name, "soft0")
