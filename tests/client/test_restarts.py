"""A daemon that revokes, stops, hangs, dies and comes back."""

import concurrent.futures
import signal

import pytest

import rdmareg
from tests.client.helpers import (
    MIB, next_events, readable, refused, register_memfd, revoke, stopped)
from tests.support import DEADLINE, PAGE, wait_until

# For clients that are meant to time out, and must still get through their other calls.
SHORT = 3


def test_a_revocation_is_an_event_and_ends_only_that_lease(daemon, client):
    gone, spared = (register_memfd(client, PAGE, "r") for _ in range(2))
    assert not readable(client, 0) and client.process_events() == []
    revoke(daemon, gone)
    assert [(event.kind, event.id) for event in next_events(client)] == [("lease_revoked", gone.id)]
    assert not readable(client, 0)
    with refused("revoked"):
        gone.rkey
    assert spared.valid
    gone.release()


def test_an_event_that_a_getter_fetched_still_reaches_the_program(daemon, client):
    lease = register_memfd(client, PAGE, "r")
    revoke(daemon, lease)
    with refused("revoked"):
        lease.segments()
    assert [event.kind for event in next_events(client)] == ["lease_revoked"]


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_one_call_recovers_from_a_restart(daemon, client, signum):
    by_fd, revoked = (register_memfd(client, PAGE, "rw", label="mine") for _ in range(2))
    block = client.allocate(MIB, "r")
    block.memory[:4] = b"same"
    part = client.register(block.memory[8:], "r")
    client.register(block.memory[:8], "w", keep=True).release()
    revoke(daemon, revoked)
    next_events(client)
    fd, epoch, address = client.fileno(), client.epoch, by_fd.address

    daemon.stop(signum)
    with refused("stale"):
        by_fd.rkey
    with refused("unavailable", "reconnect"):
        client.allocate(PAGE)
    assert [event.kind for event in next_events(client)] == ["disconnected"]
    assert not readable(client, 0)
    with refused("unavailable", "fd.sock"):
        client.reconnect()

    daemon.start()
    assert not by_fd.valid
    client.reconnect()
    assert [event.kind for event in next_events(client)] == ["reconnected"]
    assert client.fileno() == fd and by_fd.epoch == client.epoch != epoch
    assert by_fd.address != address and by_fd.access == "rw" and part.address == block.address + 8
    assert block.memory[:4] == b"same" and client.lookup(block.memory[:4], "r").id == block.id
    with refused("revoked"):
        revoked.rkey
    assert daemon.totals()["leases"] == 2 and "mine" in daemon.ctl("regions").stdout

    revoke(daemon, by_fd)
    assert [event.id for event in next_events(client)] == [by_fd.id]


def test_releasing_a_stale_lease_leaves_a_new_one_with_its_id_alone(daemon):
    with rdmareg.connect(daemon.client_dir) as client:
        old = register_memfd(client, PAGE)
        new = register_memfd(client, PAGE)
        old_id = old.id
        daemon.restart()
        old.release()
        client.reconnect()
        assert new.id == old_id and new.valid and daemon.totals()["leases"] == 1


def test_a_lease_that_cannot_be_renewed_stays_stale_until_it_can(start_daemon):
    daemon = start_daemon("")
    with rdmareg.connect(daemon.client_dir) as client:
        leases = [register_memfd(client, PAGE) for _ in range(3)]
        daemon.config_path.write_text("[defaults]\nlimits.regions = 2\n")
        daemon.restart()
        with refused("quota", "1 of 3"):
            client.reconnect()
        (stale,) = [lease for lease in leases if not lease.valid]
        leases.remove(stale)
        leases.pop().release()
        client.reconnect()
        assert stale.valid and daemon.totals()["regions"] == 2


def test_reconnecting_does_not_undo_the_revocation_of_a_client(daemon, client):
    lease = register_memfd(client, PAGE, "r")
    daemon.ctl("revoke", "client", daemon.json("clients")["clients"][0]["id"])
    with refused("revoked"):
        lease.rkey
    with refused("revoked"):
        client.devices()
    client.reconnect()
    with refused("revoked"):
        lease.rkey
    assert daemon.totals()["regions"] == 0 and register_memfd(client, PAGE).valid


def test_a_stopped_daemon_gives_timeouts_and_nothing_leaks(daemon):
    with rdmareg.connect(daemon.client_dir, timeout=SHORT) as client:
        spared, released = (register_memfd(client, PAGE) for _ in range(2))
        with stopped(daemon), concurrent.futures.ThreadPoolExecutor() as pool:
            calls = [pool.submit(register_memfd, client, 2 * PAGE), pool.submit(released.release),
                     pool.submit(rdmareg.connect, daemon.client_dir, timeout=SHORT)]
            for call in calls:
                with refused("timeout", str(daemon.client_dir)):
                    call.result(DEADLINE)
        wait_until(lambda: f"bytes={2 * PAGE} " in daemon.log(), "the late grant")
        # The late reply makes the event descriptor readable, and is undone from there.
        assert readable(client)
        wait_until(lambda: client.process_events() == [] and daemon.totals()["bytes"] == PAGE
                   and not readable(client, 0.2))
        assert spared.valid and daemon.totals()["leases"] == 1


def test_a_revocation_whose_report_came_late_is_not_lost(daemon):
    with rdmareg.connect(daemon.client_dir, timeout=SHORT) as client:
        lease = register_memfd(client, PAGE, "r")
        revoke(daemon, lease)
        with stopped(daemon), refused("timeout"):
            lease.rkey
        with refused("revoked"):
            lease.rkey


def test_a_hung_call_holds_up_no_other_and_ends_with_the_daemon(start_daemon, tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}", "soft"])
    with rdmareg.connect(daemon.client_dir, timeout=10 * DEADLINE) as client:
        (tmp_path / "hang_register").touch()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            hung = pool.submit(register_memfd, client, PAGE, devices="soft0")
            wait_until(lambda: client.quota()["regions"].used == 1)
            assert register_memfd(client, PAGE, devices="soft1").valid and not hung.done()
            daemon.kill()
            with refused("unavailable"):
                hung.result(DEADLINE)


def test_signals_disturb_no_call(daemon, spawn):
    process = spawn(daemon)
    process.run("""
        import signal
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
        client = rdmareg.connect()
        for size in [4096] * 200 + [32 << 20]:
            client.allocate(size).release()
        signal.setitimer(signal.ITIMER_REAL, 0)
        lease = client.allocate(1)
    """)
    daemon.kill()
    process.run("lease.release(); client.close()")


LOW_LIMIT = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    client = rdmareg.connect()
"""


@pytest.mark.parametrize("code", [
    "leases = [client.register_fd(memfd(4096)) for _ in range(1000)]",
    "leases = client.register([rdmareg.FdRange(memfd(4096)) for _ in range(1000)])",
], ids=["one by one", "batch"])
def test_a_thousand_open_buffers_register_and_recover_under_a_limit_of_1024(daemon, spawn, code):
    process = spawn(daemon, uid=1000)
    process.run(LOW_LIMIT)
    process.run(code)
    daemon.restart()
    process.run("client.reconnect()")
    assert daemon.totals()["regions"] == 1000


def test_closed_buffers_beyond_the_spare_descriptors_register_and_say_why_they_stay_stale(
        daemon, spawn):
    process = spawn(daemon)
    process.run(LOW_LIMIT)
    process.run("""
        leases = []
        for _ in range(1000):
            fd = memfd(4096)
            leases.append(client.register_fd(fd))
            os.close(fd)
        unrelated = [memfd(4096) for _ in range(400)]
    """)
    daemon.restart()
    with pytest.raises(Exception, match="ulimit -n"):
        process.run("client.reconnect()")
    assert 400 < process.run("sum(lease.valid for lease in leases)") <= 512


def test_a_reconnect_registers_the_right_buffers_while_another_thread_sheds_descriptors(
        start_daemon, spawn, tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    process = spawn(daemon)
    process.run("""
        import resource, threading
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        client = rdmareg.connect()
        leases = [client.register_fd(memfd(4096, b"%4d" % n), access="r") for n in range(400)]
    """)
    (hang := tmp_path / "hang_register").write_text("times=1")
    daemon.restart()
    process.run("reconnecting = threading.Thread(target=client.reconnect); reconnecting.start()")
    wait_until(lambda: daemon.status()["bytes"], "the first registration to hang")
    process.run("""
        filler = [os.dup(0) for _ in range(400)]
        shedding = client.register_fd(memfd(4096))
        decoys = [memfd(4096, b"evil") for _ in range(400)]
    """)
    hang.unlink()
    assert process.run("""
        reconnecting.join()
        near, far = client.endpoint(), client.endpoint()
        near.connect(far.address), far.connect(near.address)
        seen = client.allocate(1600)
        for n, lease in enumerate(leases):
            near.read((seen, 4 * n, 4), lease.remote()).wait()
        bytes(seen.memory)
    """) == b"".join(b"%4d" % n for n in range(400))


def test_descriptors_in_flight_elsewhere_are_waited_out(daemon, spawn):
    process = spawn(daemon, uid=1001)
    process.run(LOW_LIMIT)
    process.run("""
        import socket, threading
        fd = memfd(4096)
        sender, receiver = socket.socketpair()
        for _ in range(5):
            socket.send_fds(sender, [b"."], [fd] * 250)
    """)
    with pytest.raises(Exception, match="in flight"):
        process.run("rdmareg.connect(timeout=timeout).register_fd(fd)", timeout=SHORT)
    assert process.run("threading.Timer(0.2, receiver.close).start(); client.register_fd(fd).valid")


@pytest.mark.parametrize("fault, kind", [("fatal", "device_failed"), ("removed", "device_removed")])
def test_a_client_hears_of_a_lost_device(start_daemon, tmp_path, fault, kind):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    with rdmareg.connect(daemon.client_dir) as client:
        (tmp_path / fault).touch()
        events = []
        while (kind, "soft0") not in events:
            events += [(event.kind, event.device) for event in next_events(client)]
