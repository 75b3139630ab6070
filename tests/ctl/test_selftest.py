import contextlib
import json
import re
import socket
import subprocess

import pytest

from tests.ctl.diagnostics import command, gpus, report, run
from tests.support import DEADLINE

QUICK = ("selftest", "--duration", "20ms", "--size", "100001")
CONNECT = ("--connect", "127.0.0.1", "--port")
STEPS = ["register", "connect", "write", "read_only", "read", "send", "measure", "release",
         "refuse"]


def outcomes(trial):
    return [(step["name"], step["reason"]) for step in trial["steps"]]


def assert_passed(trial):
    assert outcomes(trial) == [(name, "ok") for name in STEPS], trial
    for speed in trial["write"], trial["read"]:
        assert speed["bytes_per_second"] > 0
        assert 0 < speed["median_latency_us"] <= speed["p99_latency_us"]


@contextlib.contextmanager
def listening(daemon, *args):
    """The target's process, and its port on loopback."""
    line = command(daemon.runtime_dir, "selftest", "--listen", "--bind", "127.0.0.1", "--port", 0)
    with subprocess.Popen([*line, *args], stdout=subprocess.PIPE, stderr=subprocess.PIPE,
                          text=True) as target:
        try:
            yield target, int(re.search(r"port (\d+)", target.stderr.readline())[1])
        finally:
            target.kill()


@pytest.mark.host
@pytest.mark.guest
@pytest.mark.stock
def test_it_passes_and_reports_enough_for_a_bug(daemon):
    result = report(daemon.runtime_dir, *QUICK)
    trial, = result["trials"]
    assert_passed(trial)
    assert result["initiator"].keys() >= {"kernel", "page_size", "rdmaregctl", "rdmaregd"}
    assert trial["target"]["provider"] in ("soft", "rxe")
    assert "GID 1 (192.0.2.1)" in trial["target"]["endpoint"]


def test_the_text_says_that_soft_proves_no_wire(daemon):
    text = daemon.ctl(*QUICK).stdout
    for expected in *STEPS, "Gbit/s", "no bytes crossed", "Passed on 1 device":
        assert expected in text


def test_each_device_has_its_own_outcome(start_daemon, tmp_path):
    broken, unplugged = tmp_path / "broken", tmp_path / "unplugged"
    for folder, fault in (broken, "fail_connect"), (unplugged, "link_down"):
        folder.mkdir()
        (folder / fault).touch()
    daemon = start_daemon(devices=[f"soft:faults={broken}", f"soft:faults={unplugged}",
                                   "soft:max_region=65536,max_message=4096"])
    result = report(daemon.runtime_dir, *QUICK)

    first, second = result["trials"]
    assert not result["ok"]
    assert outcomes(first) == [("register", "ok"), ("connect", "device")]
    assert "injected" in first["steps"][-1]["message"]
    assert result["skipped"] == {"soft1": "no port is up"}
    assert_passed(second)
    assert report(daemon.runtime_dir, *QUICK, "--device", "soft2")["ok"]
    assert 'step "connect" failed on soft0' in run(daemon.runtime_dir, *QUICK).stderr


def test_a_key_that_outlives_its_release_fails_it(start_daemon, tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    (tmp_path / "fail_deregister").touch()
    assert outcomes(report(daemon.runtime_dir, *QUICK)["trials"][0])[-1] == ("release", "device")
    daemon.kill()


@pytest.mark.parametrize("args, text", [
    (["--size", "4"], "--size"),
    (["--gpu", "first"], "--gpu"),
    (["--device", "mlx5_9"], "mlx5_9"),
    (["--listen", "--connect", "127.0.0.1"], "on the other"),
    (["--connect", "127.0.0.1", "--port", "70000"], "not a TCP port"),
])
def test_bad_arguments_are_named(daemon, args, text):
    done = daemon.ctl("selftest", *args, check=False)
    assert done.returncode == 1 and text in done.stderr


def test_without_a_daemon_it_names_the_socket():
    done = run("/no/daemon", "selftest")
    assert done.returncode == 1 and "/no/daemon/client/fd.sock" in done.stderr


def test_two_processes_meet_over_tcp(daemon):
    with listening(daemon, "--json") as (target, port):
        result = report(daemon.runtime_dir, *QUICK, *CONNECT, port)
        assert_passed(result["trials"][0])
        assert json.loads(target.communicate(timeout=DEADLINE)[0])["ok"]
        assert target.returncode == 0


def test_both_sides_fail_if_the_nics_cannot_reach_each_other(start_daemon):
    with listening(start_daemon()) as (target, port):
        result = report(start_daemon().runtime_dir, *QUICK, *CONNECT, port)
        assert outcomes(result["trials"][0])[-1] == ("connect", "peer")
        assert "the initiator reports" in target.communicate(timeout=DEADLINE)[1]
        assert target.returncode == 1


@pytest.mark.parametrize("sent, text", [
    (b"GET / HTTP/1.0\r\n\r\n", "not `rdmaregctl selftest`"),
    (b'{"rdmareg_selftest": 2, "ask": "host"}\n', "another version"),
    (b"", "hung up"),
])
def test_the_target_explains_a_strange_visitor(daemon, sent, text):
    with listening(daemon) as (target, port):
        with socket.create_connection(("127.0.0.1", port)) as visitor:
            visitor.sendall(sent)
        assert text in target.communicate(timeout=DEADLINE)[1]
        assert target.returncode == 1


def test_connect_gives_up_where_nobody_listens(daemon):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        done = daemon.ctl("selftest", "--connect", "127.0.0.1", "--port", reserved.getsockname()[1],
                          "--timeout", "3s", check=False)
    assert done.returncode == 1 and "cannot reach `rdmaregctl selftest --listen`" in done.stderr


@pytest.mark.guest
def test_two_daemons_on_two_nics(rxe1, start_daemon):
    near, far = start_daemon(devices=["rxe0"]), start_daemon(devices=[rxe1])
    with listening(far) as (target, port):
        trial, = report(near.runtime_dir, *QUICK, *CONNECT, port)["trials"]
        assert_passed(trial)
        assert "192.0.2.2" in trial["target"]["endpoint"]
        assert target.wait(DEADLINE) == 0


@pytest.mark.guest
def test_gpu_memory(daemon):
    result = report(daemon.runtime_dir, *QUICK, "--gpu", 1, env=gpus())
    assert_passed(result["trials"][0])
    assert "0000:2a:00.0" in result["target"]["gpu"]


def saved_report(daemon, path, *args, **options):
    done = run(daemon.runtime_dir, "selftest", "--duration", "10ms", "--size", "5000", "--report",
               path, *args, **options)
    text = path.read_text()
    assert done.returncode == (0 if json.loads(text)["ok"] else 1), done.stderr
    for private in "192.0.2", "0000:", "uid:", "rkey", "GID", '"host"':
        assert private not in text
    return json.loads(text)


def test_a_report_covers_every_nic_and_gpu(start_daemon, tmp_path):
    saved = saved_report(start_daemon(devices=["soft", "soft"]), tmp_path / "report", env=gpus())
    assert saved["ok"] and saved["format"] == 1 and int(saved["initiator"]["rdma_core"]) >= 34
    first, second, *on_gpus = saved["trials"]
    assert [trial["initiator"]["device"] for trial in (first, second)] == ["soft0", "soft1"]
    assert {"staged", "reconnect", "large"} < dict(outcomes(first)).keys()
    assert "no such NIC" in first["omitted"]["plain"] and "plain_write" not in first
    assert len(on_gpus) == 2
    for trial in on_gpus:
        assert "pinned" in dict(outcomes(trial)) and "Stand-in" in trial["target"]["memory"]
        assert trial["large_region_ms"] > 0 < trial["small_region_ms"]


def test_a_report_names_the_nic_that_an_address_stood_for(daemon, tmp_path):
    trial, = saved_report(daemon, tmp_path / "report", "--device", "192.0.2.1")["trials"]
    assert trial["initiator"]["device"] == trial["target"]["device"] == "soft0"
    assert not saved_report(daemon, tmp_path / "report", "--device", "192.0.2.77")["ok"]


def test_a_report_goes_on_after_a_step_that_others_do_not_need(start_daemon, tmp_path):
    saved = saved_report(start_daemon('[defaults]\nlimits.bytes = "4MiB"'), tmp_path / "report")
    trial, = saved["trials"]
    assert not trial["ok"] and outcomes(trial)[-3:] == [
        ("large", "quota"), ("release", "ok"), ("refuse", "ok")]


def test_a_report_tests_staging_for_a_gpu_without_dma_bufs(daemon, tmp_path):
    _, direct, indirect = saved_report(daemon, tmp_path / "report",
                                       env=gpus(gpus=1, dmabuf=0))["trials"]
    assert outcomes(direct) == [("register", "unsupported")]
    assert indirect["ok"] and {"staged", "pinned"} < dict(outcomes(indirect)).keys()


def test_a_report_reaches_every_nic_of_the_listener(start_daemon, tmp_path):
    daemon = start_daemon(devices=["soft", "soft"])
    with listening(daemon) as (_, port):
        saved = saved_report(daemon, tmp_path / "report", *CONNECT, port, "--device", "soft0")
    assert saved["ok"] and [trial["target"]["device"] for trial in saved["trials"]] == [
        "soft0", "soft1"]


@pytest.mark.guest
def test_a_report_between_two_nics_compares_with_plain_verbs(rxe1, start_daemon, tmp_path):
    near, far = start_daemon(devices=["rxe0"]), start_daemon(devices=[rxe1])
    with listening(far) as (target, port):
        saved = saved_report(near, tmp_path / "report", *CONNECT, port)
        assert target.wait(DEADLINE) == 0
    trial, = saved["trials"]
    assert saved["ok"] and "omitted" not in trial
    assert trial["plain_write"]["bytes_per_second"] > 0 < trial["plain_read"]["median_latency_us"]


def test_a_report_of_a_failure_names_no_address(start_daemon, tmp_path):
    daemon = start_daemon('[defaults]\npeers = ["10.0.0.0/8"]')
    step = saved_report(daemon, tmp_path / "report")["trials"][0]["steps"][-1]
    assert step["reason"] == "denied" and "may not connect to [removed];" in step["message"]


def test_a_report_that_cannot_be_written_is_refused_first(daemon, tmp_path):
    done = daemon.ctl("selftest", "--report", tmp_path / "no/report", check=False)
    assert done.returncode == 1 and "cannot write the report" in done.stderr and not done.stdout


def test_the_operator_can_test_when_unlisted_users_are_refused(start_daemon):
    daemon = start_daemon("[host]\nadmit_unlisted = false")
    assert report(daemon.runtime_dir, *QUICK)["initiator"]["tenant"] == "(operator)"
    assert (daemon.runtime_dir / "operator").stat().st_mode & 0o077 == 0


def test_the_operator_can_test_a_drained_nic(daemon):
    daemon.ctl("drain", "device", "soft0")
    assert "--device" in daemon.ctl(*QUICK, check=False).stderr
    assert_passed(report(daemon.runtime_dir, *QUICK, "--device", "soft0")["trials"][0])


def test_the_target_gives_up_after_its_timeout(daemon):
    with listening(daemon, "--timeout", "2s") as (target, _):
        assert "nobody connected within 2s" in target.communicate(timeout=DEADLINE)[1]
        assert target.returncode == 1
