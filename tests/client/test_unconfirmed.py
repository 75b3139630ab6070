"""A release or a close reports success only once the NIC has let go."""

import pytest

import rdmareg
from tests.client.helpers import refused
from tests.support import wait_until


@pytest.fixture
def faulty(start_daemon, tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    with rdmareg.connect(daemon.client_dir, timeout=2) as client:
        yield daemon, client


def released(lease):
    try:
        lease.release()
    except rdmareg.Error:
        return False
    return True


def test_a_repeated_release_fails_until_the_driver_has_finished(faulty, tmp_path):
    daemon, client = faulty
    lease = client.allocate(4096, "w")
    (hang := tmp_path / "hang_deregister").touch()
    for _ in range(2):
        with refused("timeout"):
            lease.release()
    hang.unlink()
    wait_until(lambda: released(lease), "the release to be confirmed")
    assert daemon.totals()["regions"] == 0


@pytest.mark.parametrize("fault, reason", [("hang", "timeout"), ("fail", "device")])
def test_a_close_says_that_the_keys_may_still_work(faulty, tmp_path, fault, reason):
    daemon, client = faulty
    lease = client.allocate(4096, "w")
    (tmp_path / f"{fault}_deregister").touch()
    with refused(reason):
        client.close()
    assert not lease.valid
    daemon.kill()
