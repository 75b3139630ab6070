"""The audit log, and a log that nobody reads."""

import fcntl
import os
import re
import select
import subprocess
import time

import pytest

from tests.daemon.admin.helpers import HOSTILE, HOSTILE_SHOWN, RED_AND_BLUE, audit, refused, reload
from tests.support import DEADLINE, OUT, PAGE, public_folder, wait_until


def test_grants_refusals_and_revocations_are_recorded_without_keys(start_daemon, connect, buffer):
    daemon = start_daemon(RED_AND_BLUE, args=["--log-level", "debug"])
    red = connect(daemon, "red")
    lease = red.register_fd(buffer, 0, 123, "rw", label=HOSTILE)
    region, address, rkey = str(lease.regions["soft0"]), lease.address, lease.rkey
    with refused("not_found"):
        red.register_fd(buffer, 0, 100, devices=HOSTILE)
    shown = daemon.ctl("regions", "--json").stdout
    daemon.ctl("revoke", "region", region)

    assert audit(daemon, event="revocation", tenant="red", region=region)
    assert audit(daemon, event="refusal", tenant="red", action="Register", reason="not_found")
    (grant,) = audit(daemon, event="grant")
    assert (grant["pid"], grant["region"], grant["bytes"], grant["label"]) == (
        str(os.getpid()), region, "123", HOSTILE_SHOWN)
    assert all(re.match(r"\d{4}-\S+Z ", line) and line.isprintable()
               for line in daemon.log().splitlines())
    # A key is so short that it could be part of a time or a path, so whole values are compared.
    values = {value for entry in audit(daemon) for key, value in entry.items() if key != "pid"}
    assert not values & {str(rkey), hex(rkey), f"{rkey:x}"}
    assert str(address) not in daemon.log() + shown and f"{address:x}" not in daemon.log() + shown


def test_a_flood_is_counted_and_buries_nothing_else(start_daemon, connect, buffer):
    import rdmareg

    daemon = start_daemon(RED_AND_BLUE)
    red = connect(daemon, "red")
    began = time.monotonic()
    leases = red.register([rdmareg.FdRange(buffer, i, 1) for i in range(3000)], "w")
    with refused("not_found"):
        red.register_fd(buffer, 0, 1, devices="absent")
    connect(daemon, "blue").register_fd(buffer, 0, 1)
    assert audit(daemon, event="refusal", tenant="red") and audit(daemon, tenant="blue")

    def one_more_is_written():
        leases.append(red.register_fd(buffer, len(leases), 1, "w", label=str(len(leases))))
        daemon.ctl("reload")  # Its entry comes after that grant's, if there is one.
        wait_until(lambda: len(audit(daemon, action="reload")) == len(leases) - 3000)
        return audit(daemon, event="grant", tenant="red")[-1]["label"] == str(len(leases) - 1)

    wait_until(one_more_is_written)
    grants = audit(daemon, event="grant", tenant="red")
    assert 100 <= len(grants) <= 100 + 10 * (time.monotonic() - began)
    assert sum(1 + int(grant.get("suppressed", 0)) for grant in grants) == len(leases)
    red.close()


def test_the_level_follows_a_reload_and_spares_the_audit_log(start_daemon, connect, buffer):
    daemon = start_daemon('daemon.log_level = "error"\ndefaults.devices = ["soft0", "quiet"]')
    connect(daemon).register_fd(buffer, 0, PAGE)
    assert audit(daemon, event="grant")
    reload(daemon, 'daemon.log_level = "warning"\ndefaults.devices = ["loud"]')
    wait_until(lambda: "loud" in daemon.log())
    assert "quiet" not in daemon.log() and "is ready" not in daemon.log()


@pytest.mark.parametrize("reader_returns", [True, False])
def test_a_log_that_nobody_reads_stalls_nothing(buffer, reader_returns):
    import rdmareg

    folder = public_folder()
    # Each of these is a warning of 1 KB.
    absent = [f"{i:01000}" for i in range(2000)]
    (folder / "config").write_text(f"defaults.devices = {['soft0', *absent]}")
    with subprocess.Popen([OUT / "bin/rdmaregd", "--device", "soft", "--runtime-dir", folder,
                           "--config", folder / "config"], stderr=subprocess.PIPE) as daemon:
        try:
            fcntl.fcntl(daemon.stderr, fcntl.F_SETPIPE_SZ, PAGE)
            wait_until(lambda: rdmareg.probe(folder / "client").daemon)
            with rdmareg.connect(folder / "client", timeout=DEADLINE) as client:
                assert client.register_fd(buffer, 0, PAGE).valid

            seen = b""
            while reader_returns and not re.search(rb"warning \d+ entries were dropped", seen):
                assert select.select([daemon.stderr], [], [], DEADLINE)[0]
                seen = seen[-100:] + os.read(daemon.stderr.fileno(), 1 << 16)
            daemon.terminate()
            assert daemon.wait(DEADLINE) == 0
        finally:
            daemon.kill()


@pytest.mark.systemd
def test_the_journal_gets_fields_and_priorities(buffer):
    import rdmareg

    def journal(*matches):
        return subprocess.check_output(
            ["journalctl", "--output=cat", "--unit=rdmareg-log-test", *matches], text=True)

    folder = public_folder()
    subprocess.run(["systemd-run", "--unit=rdmareg-log-test", "--property=Type=notify",
                    OUT / "bin/rdmaregd", "--runtime-dir", folder, "--device", "soft",
                    "--device", "absent_0"], check=True)
    try:
        with rdmareg.connect(folder / "client", timeout=DEADLINE) as client:
            client.register_fd(buffer, 0, PAGE, label="kv\nRDMAREG_TENANT=forged")
        assert wait_until(lambda: journal(
            "RDMAREG_EVENT=grant", "RDMAREG_TENANT=uid:0",
            r"RDMAREG_LABEL=kv\x0aRDMAREG_TENANT=forged")).startswith("audit event=grant ")
        assert journal("RDMAREG_TENANT=forged") == ""
        assert journal("PRIORITY=4").startswith("skipping absent_0")
    finally:
        subprocess.run(["systemctl", "stop", "rdmareg-log-test"], check=True)
