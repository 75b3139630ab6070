"""Who pins what, and rdmaregctl's manners."""

import json
import os
import pty
import signal
import subprocess
import termios
import unicodedata

import grpc
import pytest

from tests.daemon.admin.helpers import HOSTILE, HOSTILE_SHOWN, RED_AND_BLUE, crowd, table
from tests.support import DEADLINE, OUT, PAGE, public_out, run_as


def rdmaregctl(*args, **options):
    return subprocess.run([OUT / "bin/rdmaregctl", *args], text=True, timeout=DEADLINE,
                          **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options})


def test_status_counts_shared_memory_once(daemon, connect, buffer):
    leases = [connect(daemon).register_fd(buffer, 0, 3 * PAGE, "r") for _ in range(2)]
    status = daemon.status()
    assert status["format"] == 1 and status["pid"] == daemon.pid
    assert int(status["epoch"], 16) == leases[0].epoch
    assert daemon.totals() == {"clients": 2, "regions": 1, "leases": 2, "bytes": 3 * PAGE}
    assert {"resource": "bytes", "used": 3 * PAGE, "limit": None} in status["usage"]
    assert ["bytes", str(3 * PAGE // 1024), "KiB"] in map(
        str.split, daemon.ctl("status").stdout.splitlines())


def test_devices_shows_those_skipped_and_why(start_daemon):
    daemon = start_daemon(devices=["soft:pci=0000:3b:00.0,dmabuf=0", "absent_0"])
    listing = daemon.json("devices")
    (device,), (skipped,) = listing["devices"], listing["skipped"]
    assert (device["health"], device["dmabuf"], device["numa_node"]) == ("healthy", False, -1)
    assert skipped["name"] == "absent_0" and skipped["why"]
    text = daemon.ctl("devices").stdout
    assert "0000:3b:00.0" in text and skipped["why"] in text


def test_a_region_names_each_process_that_holds_it(daemon, connect, spawn, buffer):
    lease = connect(daemon).register_fd(buffer, PAGE, 100, "rw", label="ours")
    other = spawn(daemon)
    other.run("""
        with open("/proc/self/comm", "w") as name:
            name.write("trainer")
        client = rdmareg.connect()
        lease = client.register_fd(fd, PAGE, 100, "rw", label="theirs")
    """, fd=other.send_fd(buffer))

    (region,) = daemon.json("regions")["regions"]
    assert region["id"] == lease.regions["soft0"]
    assert [region[key] for key in ("kind", "state", "offset", "bytes", "access")] == [
        "memfd", "live", PAGE, 100, "rw"]
    assert region["age_seconds"] <= daemon.status()["uptime_seconds"]
    ours, theirs = table(daemon, "regions")
    assert (ours["PID"], ours["LABEL"], ours["SIZE"]) == (str(os.getpid()), "ours", "100 B")
    assert (theirs["PID"], theirs["COMMAND"], theirs["LABEL"]) == (
        str(other.pid), "trainer", "theirs")

    (client,) = daemon.json("clients", "--pid", other.pid)["clients"]
    assert [client[key] for key in ("id", "command", "leases", "regions", "bytes")] == [
        int(theirs["CLIENT"]), "trainer", 1, 1, 100]
    (tenant,) = table(daemon, "tenants")
    assert (tenant["CLIENTS"], tenant["REGIONS"], tenant["LEASES"]) == ("2", "1", "2")


def test_filters_narrow_a_listing(start_daemon, connect, buffer):
    daemon = start_daemon(RED_AND_BLUE, devices=["soft", "soft"])
    red, blue = connect(daemon, "red"), connect(daemon, "blue")
    leases = [red.register_fd(buffer, 0, 1, label="kv cache", devices="soft0"),
              red.register_fd(buffer, 0, 2, label="weights", devices="soft1"),
              blue.register_fd(buffer, 0, 3, label="kv", devices="soft1")]

    def sizes(*filters):
        return sorted(region["bytes"] for region in daemon.json("regions", *filters)["regions"])

    (blue_client,) = daemon.json("clients", "--tenant", "blue")["clients"]
    assert sizes() == sizes("--pid", os.getpid()) == [lease.length for lease in leases]
    assert sizes("--tenant", "red") == [1, 2]
    assert sizes("--device", "soft1") == [2, 3]
    assert sizes("--label", "kv") == [1, 3]
    assert sizes("--client", blue_client["id"]) == [3]
    assert sizes("--tenant", "red", "--device", "soft1") == [2]
    assert sizes("--pid", daemon.pid) == sizes("--tenant", "green") == []


def test_endpoints_show_their_peers(daemon, connect):
    client = connect(daemon)
    near, far = client.endpoint(label="near"), client.endpoint(label="far")
    near.connect(far.address)
    first, second = daemon.json("endpoints")["endpoints"]
    assert (first["label"], first["state"], first["pid"]) == ("near", "connected", os.getpid())
    assert (first["peer"], first["peer_qp_number"]) == ("192.0.2.1", second["qp_number"])
    (row,) = table(daemon, "endpoints", "--label", "far")
    assert (row["STATE"], row["PEER"]) == ("unconnected", "-")
    assert daemon.status()["endpoints"] == daemon.json("clients")["clients"][0]["endpoints"] == 2


@pytest.mark.parametrize("count", [1_000, 1_001, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_long_listing_is_whole_and_in_order(daemon, connect, buffer, count):
    import rdmareg

    ranges = [rdmareg.FdRange(buffer, offset, 1) for offset in range(count)]
    client = connect(daemon)
    leases = client.register(ranges, "w")
    regions = daemon.json("regions")["regions"]
    assert [region["id"] for region in regions] == sorted(x.regions["soft0"] for x in leases)
    assert len(daemon.ctl("regions").stdout.splitlines()) == 1 + count
    client.close()


def test_a_hostile_label_stays_text(daemon, connect, buffer):
    lease = connect(daemon).register_fd(buffer, 0, 1, label=HOSTILE)
    (row,) = table(daemon, "regions")
    assert (row["REGION"], row["LABEL"]) == (str(lease.regions["soft0"]), HOSTILE_SHOWN)
    assert daemon.json("regions")["regions"][0]["holders"][0]["label"] == HOSTILE_SHOWN


def test_columns_line_up_after_any_command(daemon, spawn):
    for name in ["plain", "训练", "e\u0301e\u0301", "\x1b[2J\n"]:
        spawn(daemon).run("""
            with open("/proc/self/comm", "wb") as comm:
                comm.write(name.encode())
            client = rdmareg.connect()
            lease = client.allocate(1, label="LABEL")
        """, name=name)

    def width(text):
        return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) == "W")
                   for c in text)

    lines = daemon.ctl("regions").stdout.splitlines()
    assert len(lines) == 5 and len(set(map(width, lines))) == 1, lines


def test_top_shows_rates_by_tenant_and_use_by_device(start_daemon, connect, buffer):
    daemon = start_daemon(RED_AND_BLUE)
    red = connect(daemon, "red")
    held = red.register_fd(buffer, 0, PAGE)
    command = [OUT / "bin/rdmaregctl", "--runtime-dir", daemon.runtime_dir, "top"]
    with subprocess.Popen([*command, "--interval=50ms"], stdout=subprocess.PIPE, text=True) as top:
        try:
            misses = []
            for words in map(str.split, top.stdout):
                if words[:1] == ["red"]:
                    misses.append(int(words[6]))
                    if len(misses) == 1:
                        red.register_fd(buffer, PAGE, PAGE).release()
                if (any(misses) and misses[-1] == 0) or len(misses) > 2000:
                    break
        finally:
            top.kill()
    assert misses[0] == misses[-1] == 0 < max(misses)

    frame = [line.split() for line in daemon.ctl("top", "--count", 1).stdout.splitlines()]
    assert [words[0] for words in frame[3:5]] == ["red", "blue"]
    assert ["soft0", "healthy", "red", "1", str(held.length // 1024), "KiB", "0"] in frame
    lines = daemon.ctl("top", "--count", 2, "--interval", "1ms", "--json").stdout.splitlines()
    assert [json.loads(line)["tenants"][0]["counters"]["cache_misses"] for line in lines] == [2, 2]


def test_top_fits_a_terminal(start_daemon):
    daemon = start_daemon(crowd(20))
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (10, 100))
    rdmaregctl("--runtime-dir", daemon.runtime_dir, "top", "--count", "1", stdout=theirs)
    screen = b""
    while not screen.endswith(b"\x1b[J"):
        screen += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert screen.startswith(b"\x1b[H") and screen.count(b"\n") == 9


def test_with_no_daemon_it_names_the_socket(tmp_path):
    done = rdmaregctl("--runtime-dir", tmp_path, "status", "--json")
    assert (done.returncode, json.loads(done.stdout)["error"]["reason"]) == (1, "unavailable")
    assert f"{tmp_path}/admin.sock; start rdmaregd" in done.stderr


def test_a_silent_daemon_meets_the_deadline(daemon):
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        done = daemon.ctl("status", "--timeout", "200ms", check=False)
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    assert done.returncode == 1 and "did not answer within 200ms" in done.stderr


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_other_users_are_refused_whatever_the_sockets_mode(daemon, mode):
    (daemon.runtime_dir / "admin.sock").chmod(mode)
    done = run_as(1000, public_out() / "bin/rdmaregctl", "--runtime-dir", daemon.runtime_dir,
                  "drain", "device", "soft0")
    assert done.returncode == 1 and "for root and the daemon's own user" in done.stderr
    assert not daemon.json("devices")["devices"][0]["draining"]


@pytest.mark.parametrize("args", [
    [], ["frobnicate"], ["revoke"], ["revoke", "region"], ["revoke", "region", "-1"],
    ["revoke", "region", "1x"], ["revoke", "region", "1", "2"], ["status", "--timeout", "soon"],
    ["top", "--interval", "0"], ["status", "devices"]])
def test_wrong_usage_ends_with_2(tmp_path, args):
    done = rdmaregctl("--runtime-dir", tmp_path, *args)
    assert (done.returncode, done.stdout) == (2, "") and "--help" in done.stderr


def test_a_full_disk_is_a_failure(daemon):
    with open("/dev/full", "w") as full:
        done = rdmaregctl("--runtime-dir", daemon.runtime_dir, "status", stdout=full)
    assert done.returncode == 1 and "cannot write" in done.stderr


def test_a_stock_client_gets_health_and_reflection(daemon):
    with grpc.insecure_channel(f"unix:{daemon.runtime_dir}/admin.sock") as channel:
        serving = b"\x08\x01"
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"", DEADLINE) == serving
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
        list_services = b"\x3a\x00"
        assert b"rdmareg.v1.Admin" in b"".join(reflect(iter([list_services]), DEADLINE))
        with pytest.raises(grpc.RpcError, match="no target"):
            channel.unary_unary("/rdmareg.v1.Admin/Revoke")(b"", DEADLINE)
