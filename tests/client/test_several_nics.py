"""Leases and names on several NICs: their charges, and the loss of one."""

import mmap
import os
import threading
import time

import pytest

import rdmareg
from tests.client.helpers import MIB, closing, next_events, refused
from tests.support import PAGE, memfd, pattern, wait_until

NICS = ["soft0", "soft1", "soft2"]


@pytest.fixture
def faults(tmp_path):
    for nic in NICS:
        (tmp_path / nic).mkdir()
    return {nic: tmp_path / nic for nic in NICS}


@pytest.fixture
def daemon(start_daemon, faults):
    return start_daemon('[defaults]\nlimits.host_bytes = "12MiB"',
                        devices=[f"soft:faults={folder}" for folder in faults.values()])


def next_loss(client):
    while True:
        for event in next_events(client):
            if event.kind in ("placement_lost", "lease_revoked"):
                return event.kind, event.id, event.device


def read_through(client, nic, lease):
    with client.endpoint(device=nic) as near, client.endpoint(device=nic) as far:
        near.connect(far.address)
        far.connect(near.address)
        with client.allocate(lease.length, devices=[nic]) as sink:
            near.read(sink, lease.remote(nic)).wait()
            return bytes(sink.memory)


def charged(client):
    return client.quota()["host_bytes"].used


def punch(fd, offset, length):
    with mmap.mmap(fd, 0) as mapping:
        mapping.madvise(mmap.MADV_REMOVE, offset, length)


@pytest.mark.parametrize("fault", ["fatal", "removed"])
def test_a_lease_loses_one_nic_at_a_time_and_ends_with_its_last(daemon, client, faults, fault):
    lease = client.allocate(PAGE, "r", devices=NICS)
    lease.memory[:] = pattern(PAGE)
    for left, nic in [(2, "soft0"), (1, "soft2")]:
        (faults[nic] / fault).touch()
        assert next_loss(client) == ("placement_lost", lease.id, nic)
        daemon.wait_for(regions=left, leases=1)
        assert lease.valid and len(lease.regions) == left
        with refused("device", f"keys on {nic} died"):
            lease.segments(nic)
        assert read_through(client, "soft1", lease) == pattern(PAGE)

    (faults["soft1"] / fault).touch()
    assert next_loss(client) == ("lease_revoked", lease.id, "soft1")
    with refused("revoked", "loss of soft1"):
        lease.segments("soft1")
    daemon.wait_for(regions=0, leases=0)


def test_the_operator_ends_the_whole_lease_and_no_nic_is_blamed(daemon, client):
    lease = client.allocate(PAGE, "r", devices=NICS)
    daemon.ctl("revoke", "region", lease.regions["soft1"])
    assert next_loss(client) == ("lease_revoked", lease.id, "")
    with refused("revoked", "by the operator"):
        lease.segments("soft0")


def test_the_cache_never_offers_the_keys_of_a_nic_that_has_been_replaced(daemon, client, faults):
    pool = client.allocate(PAGE, devices=["soft2"])
    pool.memory[:] = pattern(PAGE)
    old = client.register(pool.memory, "r", devices=NICS[:2])
    (faults["soft0"] / "removed").touch()
    daemon.wait_for(regions=2)
    (faults["soft0"] / "removed").unlink()
    wait_until(lambda: len(client.devices()) == 3, "soft0 to return")
    new = client.register(pool.memory, "r", devices=NICS[:2])
    assert new.id != old.id and read_through(client, "soft0", new) == pattern(PAGE)


def test_a_name_outlives_one_of_its_nics(daemon, client, faults):
    draft = client.create("table", PAGE, access="r", devices=NICS[:2])
    draft.memory[:] = pattern(PAGE)
    draft.commit()
    (faults["soft0"] / "removed").touch()
    assert next_loss(client) == ("placement_lost", draft.id, "soft0")
    opened = client.open("table")
    assert list(opened.regions) == ["soft1"]
    assert read_through(client, "soft1", opened) == pattern(PAGE)

    (faults["soft1"] / "removed").touch()
    daemon.wait_for(regions=0)
    with refused("revoked", "soft1"):
        client.open("table")


def test_a_reconnect_does_without_a_nic_that_has_gone(daemon, client, faults):
    lease = client.allocate(PAGE, "r", devices=NICS[:2])
    lease.memory[:] = pattern(PAGE)
    daemon.kill()
    (faults["soft0"] / "removed").touch()
    daemon.start()
    client.reconnect()
    assert read_through(client, "soft1", lease) == pattern(PAGE)


shares_charges = pytest.mark.native("its /proc/self/pagemap is in the host's pages")


@shares_charges
def test_pinned_pages_are_charged_once_however_many_regions_pin_them(client):
    pool = client.allocate(8 * MIB, devices=NICS[:2])
    further = client.register(pool.memory, "w", devices=["soft2"])
    part = client.register(pool.memory[:PAGE], "rw", devices=NICS)
    assert charged(client) == 8 * MIB
    further.release()
    part.release()
    assert charged(client) == 8 * MIB


@shares_charges
def test_a_shared_charge_shrinks_to_what_is_still_pinned(client):
    with closing(memfd(8 * MIB)) as fd:
        os.posix_fallocate(fd, 0, 8 * MIB)
        whole = client.register_fd(fd, 0, 8 * MIB, "w", devices=NICS)
        with client.register_fd(fd, MIB, PAGE, "w", devices=NICS):
            whole.release()
            assert charged(client) == PAGE
    assert charged(client) == 0


def test_pages_that_replace_a_hole_are_charged_again(client):
    with closing(memfd(5 * MIB)) as fd:
        leases = [client.register_fd(fd, 0, 5 * MIB, "w", devices=["soft0"])]
        punch(fd, MIB, PAGE)
        os.pwrite(fd, b"new", MIB)
        leases.append(client.register_fd(fd, 0, 5 * MIB, "w", devices=["soft1"]))
        assert charged(client) == 10 * MIB
        punch(fd, 0, 5 * MIB)
        with refused("quota", "host_bytes"):
            client.register_fd(fd, 0, 5 * MIB, "w", devices=["soft2"])


def test_a_hole_punched_during_a_registration_is_noticed(daemon, client, faults):
    def punch_while_it_hangs():
        wait_until(lambda: client.devices()[1].health == "degraded", "the driver to hang")
        punch(fd, 0, 8 * MIB)
        (faults["soft1"] / "hang_register").unlink()

    with closing(memfd(8 * MIB)) as fd, client.register_fd(fd, 0, 8 * MIB, devices=["soft0"]):
        (faults["soft1"] / "hang_register").touch()
        puncher = threading.Thread(target=punch_while_it_hangs)
        puncher.start()
        with refused("quota", "host_bytes"):
            client.register_fd(fd, 0, 8 * MIB, devices=["soft1"])
        puncher.join()
        assert charged(client) == 8 * MIB and daemon.status()["regions"] == 1


def test_slow_nics_register_side_by_side(daemon, client, faults):
    def let_go():
        for nics in (NICS[:1], NICS[1:]):
            wait_until(lambda: [region["device"] for region in daemon.json("regions")["regions"]
                                if region["state"] == "registering"] in (nics, nics[::-1]),
                       f"{nics} to be registering")
            for nic in nics:
                (faults[nic] / "hang_register").unlink()

    for folder in faults.values():
        (folder / "hang_register").touch()
    thread = threading.Thread(target=let_go)
    thread.start()
    assert list(client.allocate(PAGE, devices=NICS).regions) == NICS
    thread.join()


@pytest.mark.slow
def test_a_batch_may_outlast_the_timeout_while_it_makes_progress(daemon, faults):
    def drip():
        while not done.wait(0.3):
            (faults["soft0"] / "next").touch()
            (faults["soft0"] / "next").rename(faults["soft0"] / "hang_register")

    done, start = threading.Event(), time.monotonic()
    (faults["soft0"] / "hang_register").touch()
    thread = threading.Thread(target=drip)
    thread.start()
    try:
        with rdmareg.connect(daemon.client_dir, timeout=3) as client, closing(memfd(PAGE)) as fd:
            leases = client.register([rdmareg.FdRange(fd, 0, 1 + i) for i in range(15)], "w")
            assert [lease.length for lease in leases] == list(range(1, 16))
            assert time.monotonic() - start > 3
    finally:
        done.set()
        thread.join()


def test_endpoints_of_two_soft_daemons_say_that_they_cannot_connect(client, start_daemon):
    with rdmareg.connect(start_daemon().client_dir) as other:
        with refused("peer", "another daemon"):
            client.endpoint().connect(other.endpoint().address)
