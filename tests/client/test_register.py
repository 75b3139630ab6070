"""Registration by descriptor, in batches, and of memory that the library allocates."""

import copy
import fcntl
import gc
import os
import threading

import pytest

import rdmareg
from tests.client.helpers import MIB, closing, open_descriptors, refused, register_memfd
from tests.support import PAGE, memfd, pattern, wait_until

GIB = 1 << 30


def test_a_lease_describes_itself_and_its_release_is_done_on_return(daemon, client):
    with closing(memfd(4 * PAGE)) as fd:
        lease = client.register_fd(fd, 100, 2 * PAGE, access="wr", label="k\nv")
    assert (lease.length, lease.access, lease.path) == (2 * PAGE, "rw", "memfd")
    assert lease.exact and lease.local_write and lease.epoch == client.epoch
    assert lease.segments() == [(lease.address, 2 * PAGE, lease.lkey, lease.rkey)]
    assert lease.address % GIB == 100
    assert daemon.json("regions")["regions"][0]["holders"][0]["label"] == r"k\x0av"

    lease.release()
    assert client.quota()["regions"].used == 0
    lease.release()
    with refused("stale", "released"):
        lease.rkey


def test_processes_of_a_tenant_share_a_region_unless_they_ask_not_to(daemon, client, spawn):
    other = spawn(daemon)
    with closing(memfd(4 * PAGE)) as fd:
        whole = client.register_fd(fd, access="r")
        other.run("lease = rdmareg.connect().register_fd(fd, 8, 16, 'r')", fd=other.send_fd(fd))
        assert other.run("lease.address, lease.rkey") == (whole.address + 8, whole.rkey)
        for option in ("exact", "exclusive", "relaxed"):
            with client.register_fd(fd, 8, 16, "r", **{option: True}) as own:
                assert own.rkey != whole.rkey, option
        with client.register_fd(fd, access="w") as big:
            assert client.register_fd(fd, 8, 16, "w").rkey != big.rkey
            assert client.register_fd(fd, 8, 16, "w", exact=False).rkey == big.rkey
    whole.release()
    assert daemon.totals()["regions"] == 1


def read_only_memfd():
    with closing(memfd(PAGE)) as fd:
        return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)


def pipe():
    reader, writer = os.pipe()
    os.close(writer)
    return reader


BAD_REQUESTS = {
    "pipe": (pipe, (0, 1), {}, "descriptor", "pipe"),
    "file": (lambda: os.open(__file__, os.O_RDONLY), (0, 1), {}, "descriptor", "file"),
    "unsealed": (lambda: memfd(PAGE, seals=fcntl.F_SEAL_GROW), (0, 1), {}, "descriptor", "sealed"),
    "empty": (None, (0, 0), {}, "range", "length is 0"),
    "past the end": (None, (1, PAGE), {}, "range", str(PAGE)),
    "overflow": (None, (2**64 - 1, 2), {}, "range", "overflow"),
    "negative": (None, (-1, 2), {}, "range", "offset is -1"),
    "too wide": (None, (0, 2**64 + 1), {}, "range", "length"),
    "read-only": (read_only_memfd, (0, 1, "w"), {}, "denied", "read-only"),
    "letters": (None, (0, 1, "rx"), {}, "invalid", "letters"),
    "label": (None, (0, 1), {"label": "x" * 129}, "invalid", "128"),
    "nul": (None, (0, 1), {"label": "a\0b"}, "invalid", "NUL"),
    "device": (None, (0, 1), {"devices": ["mlx5_\n"]}, "not_found", "mlx5_"),
    "not UTF-8": (None, (0, 1), {"devices": ["mlx5_\udcff"]}, "invalid", "mlx5_"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_names_its_cause_and_changes_nothing(daemon, client, case):
    make, arguments, options, reason, words = BAD_REQUESTS[case]
    good = register_memfd(client, PAGE, "r")
    totals, ours, theirs = daemon.totals(), open_descriptors(), daemon.descriptors()
    with closing(make() if make else memfd(PAGE)) as fd, refused(reason, words):
        client.register_fd(fd, *arguments, **options)
    assert good.valid and daemon.totals() == totals and open_descriptors() == ours
    wait_until(lambda: daemon.descriptors() <= theirs)


def test_local_write_is_added_only_where_the_memory_is_writable(client):
    with closing(read_only_memfd()) as fd:
        assert not client.register_fd(fd, access="r").local_write
    assert register_memfd(client, PAGE, "r").local_write
    assert not register_memfd(client, PAGE, "r", local_write=False).local_write


def test_a_batch_has_a_result_for_each_item(daemon, client):
    block = client.allocate(PAGE, "r")
    with closing(memfd(PAGE)) as fd, closing(pipe()) as bad:
        items = [rdmareg.FdRange(fd), rdmareg.FdRange(bad, 0, 1), rdmareg.FdRange(9999, 0, 1),
                 block.memory[8:], rdmareg.FdRange(fd, 0, 2 * PAGE), 42, rdmareg.FdRange(fd, 4, 4)]
        results = client.register_batch(items, "r")
        assert [getattr(result, "reason", None) or result.length for result in results] == [
            PAGE, "descriptor", "descriptor", PAGE - 8, "range", "invalid", 4]
        assert "9999" in results[2].message and "pipe" in results[1].message

        before = daemon.totals()
        with refused("descriptor", "item 'second'"):
            client.register({"first": items[0], "second": items[1]}, exclusive=True)
        assert daemon.totals() == before


def test_batches_larger_than_a_call_and_than_the_descriptor_window(daemon, client):
    fds = [memfd(4 * PAGE) for _ in range(700)]
    ours = open_descriptors()
    ranges = [rdmareg.FdRange(fd, i * PAGE, PAGE) for fd in fds for i in range(4)]
    leases = client.register(ranges, "w")
    assert open_descriptors() <= ours + len(fds), "at most one duplicate for each buffer"
    assert [lease.address % GIB for lease in leases] == [item.offset for item in ranges]
    assert daemon.totals()["regions"] == len(ranges)
    rdmareg.release(leases)
    assert client.quota()["regions"].used == 0 and open_descriptors() == ours
    for fd in fds:
        os.close(fd)


def test_a_range_over_the_nics_limit_has_several_segments(start_daemon):
    daemon = start_daemon(devices=[f"soft:max_region={MIB}"])
    with rdmareg.connect(daemon.client_dir) as client:
        block = client.allocate(2 * MIB + PAGE, "r")
        first, second, third = block.segments()
        assert (first.length, second.length, third.length) == (MIB, MIB, PAGE)
        with refused("mismatch", "3 segments"):
            block.rkey
        assert client.register(block.memory[MIB - 10:MIB + 20], "r").segments() == [
            first._replace(address=first.address + MIB - 10, length=10), second._replace(length=20)]
        assert client.register(block.memory[MIB:MIB + 1], "r").rkey == second.rkey


def test_keys_belong_to_a_device(start_daemon):
    with rdmareg.connect(start_daemon(devices=["soft", "soft"]).client_dir) as client:
        names = [device.name for device in client.devices()]
        block = client.allocate(PAGE, devices=names)
        assert block.devices == names and all(block.segments(name) for name in names)
        with refused("mismatch", "name one"):
            block.address
        one = client.register(block.memory, devices=names[1])
        with refused("mismatch", f"{names[1]}, not on {names[0]}"):
            one.segments(names[0])
        assert client.register(block.memory, devices=names[1]).id == one.id
        assert client.register(block.memory, devices=names[0]).id != one.id


def test_only_the_ranges_pages_are_allocated_and_a_huge_range_is_refused_untouched(start_daemon):
    daemon = start_daemon('[defaults]\nlimits.bytes = "64MiB"\n')
    with rdmareg.connect(daemon.client_dir) as client, closing(memfd(1024 * GIB)) as fd:
        for length in (GIB, 1024 * GIB):
            with refused("quota", "bytes"):
                client.register_fd(fd, 0, length)
            with refused("quota", "bytes"):
                client.allocate(length)
        assert os.fstat(fd).st_blocks == 0
        with client.register_fd(fd, 512 * GIB, 32 * MIB):
            assert 32 * MIB <= os.fstat(fd).st_blocks * 512 <= 36 * MIB


def test_allocated_memory_is_what_the_nic_reaches(client):
    source, target = client.allocate(3 * PAGE), client.allocate(3 * PAGE, "w")
    assert bytes(target.memory) == bytes(3 * PAGE)
    source.memory[:] = pattern(3 * PAGE)
    middle = client.register(target.memory[PAGE - 50:PAGE + 50], "w")
    near, far = client.endpoint(), client.endpoint()
    near.connect(far.address)
    far.connect(near.address)
    near.write(client.register(source.memory[7:107]), middle.remote()).wait()
    assert target.memory == bytes(PAGE - 50) + pattern(3 * PAGE)[7:107] + bytes(2 * PAGE - 50)


def test_a_view_outlives_its_lease_and_the_memory_goes_with_the_view(daemon):
    ours = open_descriptors()
    with rdmareg.connect(daemon.client_dir) as client:
        lease = client.allocate(MIB)
        view = lease.memory[10:]
        view[:2] = b"ok"
        lease.release()
        with refused("stale"):
            lease.memory
        with refused("unsupported"):
            register_memfd(client, PAGE).memory
    del client, lease
    gc.collect()
    assert view[:2] == b"ok" and open_descriptors() == ours + 1
    del view
    gc.collect()
    assert open_descriptors() == ours


def test_closing_ends_everything_before_it_returns(daemon, client):
    with rdmareg.connect(daemon.client_dir) as other:
        lease = other.allocate(PAGE, "r")
        kept = other.register(lease.memory[:8], "w", keep=True)
        kept.release()
    assert client.quota()["regions"].used == 0
    with refused("stale"):
        lease.rkey
    for call in (other.reconnect, other.devices, lambda: other.allocate(1)):
        with refused("unavailable", "closed"):
            call()
    lease.release()


def test_a_dropped_lease_is_released_and_handles_cannot_be_copied(client):
    lease = register_memfd(client, PAGE)
    for handle in (lease, client):
        with pytest.raises(TypeError):
            copy.copy(handle)
    del lease
    assert client.quota()["leases"].used == 0


def test_many_threads_share_one_client(client):
    failures = []

    def work(size):
        try:
            for _ in range(20):
                with register_memfd(client, size, "w") as lease:
                    assert lease.segments()[0].length == size
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=[100 + i]) for i in range(48)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures and client.quota()["leases"].used == 0


def test_the_socket_directory_comes_from_the_argument_or_the_environment(daemon, monkeypatch,
                                                                         tmp_path):
    monkeypatch.setenv("RDMAREG_DIR", str(tmp_path))
    with refused("unavailable", f"{tmp_path}/fd.sock"):
        rdmareg.connect()
    long = tmp_path / ("d" * 120)
    long.symlink_to(daemon.client_dir)
    for directory in (daemon.client_dir, daemon.runtime_dir, long):
        rdmareg.connect(directory).close()
    monkeypatch.chdir(daemon.folder)
    monkeypatch.setenv("RDMAREG_DIR", "run/client/")
    with rdmareg.connect() as client:
        os.chdir("/")
        daemon.restart()
        client.reconnect()


def test_probe_works_with_and_without_a_daemon(daemon, tmp_path):
    host = rdmareg.probe(daemon.runtime_dir)
    assert host.error is None and host.memfd and host.directory == str(daemon.client_dir)
    (device,) = host.daemon.devices
    assert (device.provider, device.health, device.ports[0].active) == ("soft", "healthy", True)
    assert host.daemon.release == rdmareg.__version__ and host.daemon.quota["clients"].used == 1

    host = rdmareg.probe(tmp_path)
    assert host.daemon is None and host.memfd
    assert host.error.reason == "unavailable" and f"{tmp_path}/fd.sock" in host.error.message


def test_a_refusal_at_the_door_reaches_the_caller(start_daemon):
    daemon = start_daemon("[defaults]\nlimits.clients = 1\n")
    with refused("denied", "direct"):
        rdmareg.connect(daemon.client_dir, direct=True)
    wait_until(lambda: [usage["used"] for usage in daemon.status()["usage"]
                        if usage["resource"] == "clients"] == [0], "the refund")
    with rdmareg.connect(daemon.client_dir):
        for _ in range(20):
            with refused("quota", "clients"):
                rdmareg.connect(daemon.client_dir)


@pytest.mark.parametrize("setting", ["1", "0"])
def test_the_log_follows_the_environment_and_has_no_keys(daemon, spawn, capfd, setting):
    address = spawn(daemon, env={"RDMAREG_LOG": setting}).run(
        "rdmareg.connect().allocate(4096, 'r').address")
    log = capfd.readouterr().err
    assert ("Registry/Register" in log) == (setting == "1")
    assert str(address) not in log and f"{address:x}" not in log


def test_an_enormous_argument_fails_its_call_and_not_the_session(client):
    lease = client.allocate(4096)
    for call in (lambda name: client.allocate(4096, devices=[name]), client.endpoint, client.names):
        with refused("invalid"):
            call("x" * (8 << 20))
    assert lease.valid and client.allocate(4096).valid
