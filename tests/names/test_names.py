"""Names in host memory."""

import concurrent.futures
import ctypes
import os
import struct
import subprocess

import pytest
import rdmareg

from tests.names.helpers import MIB, fetch, keys, link, listed, put, refused
from tests.support import DEADLINE, OUT, PAGE, pattern, wait_until

DATA = pattern(3 * PAGE + 17)
TWO_TENANTS = "[tenants.red]\ndirectory = true\n[tenants.blue]\ndirectory = true\n"


@pytest.fixture
def other(daemon):
    with rdmareg.connect(daemon.client_dir) as other:
        yield other


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(args=["--log-level", "debug"])


def waits(daemon, name):
    """How many opens have begun to wait for the name."""
    return daemon.log().count(f"waits for the name {name}\n")


def test_bytes_region_and_keys_outlive_a_killed_writer(daemon, client, spawn):
    writer = spawn(daemon)
    before = writer.run("""
        client = rdmareg.connect()
        made = client.create("weights", len(data), access="r", ttl=600, metadata=b"v\\0\\xff")
        made.memory[:] = data; made.commit()
        made.address, made.rkey, made.regions, made.remote()""", data=DATA)
    writer.kill()
    daemon.wait_for(clients=1, regions=1, leases=1, names=1, bytes=4 * PAGE)
    assert fetch(client, before[3]) == DATA

    found = client.open("weights")
    assert (*keys(found), found.regions) == before[:3]
    assert (found.memory, found.length, found.metadata) == (DATA, len(DATA), b"v\0\xff")
    assert (found.info.ttl, found.info.stored) == (600, False)


def test_a_draft_is_its_writers_alone_and_dies_with_it(daemon, client, spawn):
    writer = spawn(daemon)
    version = writer.run("made = rdmareg.connect().create('weights', 100); made.version")
    with refused("not_found", "no name weights"):
        client.open("weights")
    with refused("stale"):
        client.open("weights", version=version)
    with refused("exists", "is writing weights"):
        client.create("weights", 100, replace=True)
    assert client.names() == []
    assert listed(daemon)["weights"]["state"] == "draft"

    writer.kill()
    daemon.wait_for(names=0, regions=0, bytes=0)
    put(client, "weights", DATA)


def test_of_many_writers_one_wins(daemon):
    def write(index):
        with rdmareg.connect(daemon.client_dir) as client:
            try:
                put(client, "weights", bytes([index]))
            except rdmareg.Error as error:
                return error.reason, bytes(client.open("weights", DEADLINE).memory)
            return "won", bytes([index])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        outcomes, contents = zip(*pool.map(write, range(8)))
    assert sorted(outcomes) == ["exists"] * 7 + ["won"]
    assert len(set(contents)) == 1


def test_waiting_opens_occupy_no_worker_and_end_with_the_commit(daemon, client, other):
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        waiting = [pool.submit(other.open, "weights", DEADLINE) for _ in range(20)]
        wait_until(lambda: waits(daemon, "weights") >= 20)
        put(client, "weights", DATA)
        assert [future.result().memory for future in waiting] == [DATA] * 20


def test_a_wait_ends_at_its_deadline_and_with_its_client(daemon, client, spawn):
    with refused("timeout", "nobody committed weights"):
        client.open("weights", wait=0.05)
    waiter = spawn(daemon)
    waiter.start("rdmareg.connect().open('tokens', 1e6)")
    wait_until(lambda: waits(daemon, "tokens"))
    waiter.kill()
    # A call that still waited would keep its client charged.
    wait_until(lambda: client.quota()["clients"].used == 1)


def test_a_shutdown_does_not_wait_for_waiters(daemon, client, spawn):
    put(client, "other", DATA)
    waiter = spawn(daemon)
    waiter.start("rdmareg.connect().open('weights', 1e6)")
    wait_until(lambda: waits(daemon, "weights"))
    assert daemon.stop() == 0
    with refused("unavailable"):
        waiter.result()


def test_the_time_limit_runs_only_while_nobody_holds_the_name(daemon, client):
    held = put(client, "held", DATA, ttl=0.01)
    put(client, "lasting", DATA, ttl=600).release()
    put(client, "brief", DATA, ttl=0.05).release()
    daemon.wait_for(names=2, regions=2)
    with refused("expired", "brief is gone: it expired"):
        client.open("brief")
    assert [(n.name, n.expires_in and 0 < n.expires_in <= 600) for n in client.names()] == [
        ("held", None), ("lasting", True)]
    held.release()
    daemon.wait_for(names=1, regions=1)
    assert put(client, "brief", b"again").info.ttl == 3600
    client.remove("brief")
    with refused("not_found"):
        client.open("brief")


def test_policy_caps_the_time_limit(start_daemon):
    daemon = start_daemon('[defaults]\nmax_name_ttl = "50ms"')
    with rdmareg.connect(daemon.client_dir) as client, pytest.warns(RuntimeWarning):
        assert put(client, "weights", DATA, ttl=float("inf")).info.ttl == 0.05
    daemon.wait_for(names=0, bytes=0)


def test_replacing_is_atomic_and_holders_keep_the_old_version(daemon, client, other):
    put(client, "weights", b"old").release()
    old = other.open("weights")
    with refused("exists", "is taken"):
        client.create("weights", 3)
    new = client.create("weights", 4, "r", replace=True)
    new.memory[:] = b"new!"
    assert other.open("weights").memory == b"old"
    new.commit()

    assert other.open("weights").memory == b"new!" and new.version > old.version
    assert fetch(other, remote := old.remote()) == b"old"
    assert other.open("weights", version=old.version).memory == b"old"
    old.release()
    assert daemon.status()["regions"] == 1
    with refused("remote_access"):
        fetch(other, remote)


def test_an_abandoned_replacement_changes_nothing(client):
    put(client, "weights", b"old").release()
    client.create("weights", 3, replace=True).release()
    assert client.open("weights").memory == b"old"


def test_removal_frees_the_memory_once_its_holders_let_go(daemon, client):
    held = put(client, "held", DATA)
    put(client, "idle", DATA).release()
    client.remove("idle")
    client.remove("held")
    assert (daemon.status()["regions"], client.names()) == (1, [])
    assert fetch(client, held.remote()) == DATA
    held.release()
    assert daemon.status()["regions"] == 0
    with refused("not_found"):
        client.remove("held")


def test_parts_are_committed_together(client, other):
    first = client.create("shards", 5)
    second = first.add_part(3)
    first.memory[:], second.memory[:] = b"first", b"2nd"
    first.release()
    second.commit()
    with refused("invalid", "has been committed"):
        second.add_part(1)
    with refused("invalid", "has been committed"):
        second.commit()
    assert [other.open("shards", part=i).memory for i in (0, 1)] == [b"first", b"2nd"]
    with refused("range", "no part 2"):
        other.open("shards", part=2)


def test_a_writable_open_shares_the_bytes(client, other):
    made = put(client, "cache", b"....", "rw")
    found = other.open("cache", writable=True)
    found.memory[:2] = b"hi"
    assert (made.memory, found.access) == (b"hi..", "rw")


def test_a_read_only_open_gets_a_read_only_descriptor(start_daemon, spawn):
    daemon = start_daemon("[tenants.team]\nusers = [1000, 1001]")
    writer, reader = spawn(daemon, uid=1000), spawn(daemon, uid=1001)
    writer.run("made = rdmareg.connect().create('weights', 100, 'rw'); made.commit()")
    assert reader.run("""
        import ctypes, glob
        client = rdmareg.connect()
        found = client.open("weights")
        upgraded = ctypes.CDLL(None).mprotect(ctypes.c_void_p(found.pointer), 100, 3) == 0
        (path,) = [path for path in glob.glob("/proc/self/fd/*")
                   if os.path.exists(path) and os.readlink(path) == "/memfd:rdmareg (deleted)"]
        found.memory.readonly, found.local_write, upgraded, os.access(path, os.W_OK)
        """) == (True, False, False, False)
    with refused("denied"):
        reader.run("""
            ours, theirs = client.endpoint(), client.endpoint()
            ours.connect(theirs.address); theirs.connect(ours.address)
            ours.read(found, client.allocate(100, "r").remote()).wait()""")


def test_a_slice_of_a_name_registers_like_other_memory(client):
    put(client, "weights", DATA).release()
    found = client.open("weights")
    part = client.register(found.memory[PAGE:PAGE + 9], "r", exact=True)
    assert (part.path, fetch(client, part.remote())) == ("memfd", DATA[PAGE:PAGE + 9])


def test_listing_goes_by_prefix_and_over_many_replies(client):
    names = sorted(f"layers/{i}" for i in range(150))
    for name in [*names, "k", "m"]:
        put(client, name, b"x", metadata=bytes(4096))
    assert [info.name for info in client.names("layers/")] == names


def test_another_tenant_sees_nothing(start_daemon):
    daemon = start_daemon(TWO_TENANTS)
    with rdmareg.connect(daemon.runtime_dir / "tenants/red") as red, \
            rdmareg.connect(daemon.runtime_dir / "tenants/blue") as blue:
        made = put(red, "weights", DATA)
        assert blue.names() == []
        for call in (blue.open, blue.attach, blue.remove, blue.manifest):
            with refused("not_found", "tenant blue has no name"):
                call("weights")
        with refused("stale"):
            blue.open("weights", version=made.version)
        with refused("remote_access"):
            fetch(blue, made.remote())
        put(blue, "weights", b"blue's")
        assert red.open("weights").memory == DATA


@pytest.mark.parametrize(
    "name", ["", "a" * 256, "../x", "a b", "a\nb", "a\0b", "é", "\udc80", b"a"])
def test_a_malformed_name_is_refused(client, name):
    for call in (lambda name: client.create(name, 1), client.open, client.remove):
        with refused("invalid", "name"):
            call(name)


def test_bad_arguments_are_refused(client):
    with refused("invalid", "4097 bytes, over the limit of 4096"):
        client.create("weights", 1, metadata=bytes(4097))
    with refused("range", "length is 0"):
        client.create("weights", 0)
    with refused("invalid", "ttl"):
        client.create("weights", 1, ttl=-1)
    with refused("invalid", "number of seconds"):
        client.create("weights", 1, ttl="10m")
    with refused("not_found", "nic9"):
        client.create("weights", 1, devices="nic9")
    put(client, "weights", b"x")


def test_a_name_stays_charged_and_a_full_quota_says_so(start_daemon):
    daemon = start_daemon('[defaults]\nlimits.bytes = "2MiB"\nlimits.names = 2')
    with rdmareg.connect(daemon.client_dir) as client:
        put(client, "a", bytes(MIB))
    with rdmareg.connect(daemon.client_dir) as client:
        with refused("quota", "bytes"):
            client.create("b", 1 << 50)  # Refused before anything is allocated.
        draft = client.create("b", 1)
        with refused("quota", "bytes"):
            draft.add_part(MIB)
        with refused("quota", "names"):
            client.create("c", 1)
        put(client, "a", b"smaller", replace=True)
        draft.add_part(MIB)


def test_a_failed_registration_leaves_the_name_free(start_daemon, tmp_path):
    daemon = start_daemon(devices=[f"soft:faults={tmp_path}"])
    with rdmareg.connect(daemon.client_dir) as client:
        (tmp_path / "fail_register").touch()
        with pytest.raises(rdmareg.Error):
            client.create("weights", 1)
        (tmp_path / "fail_register").unlink()
        assert (daemon.status()["names"], daemon.status()["bytes"]) == (0, 0)
        put(client, "weights", b"x")


def test_the_operator_lists_and_removes(daemon, client):
    made = put(client, "llama/8b", DATA)
    info = listed(daemon)["llama/8b"]
    assert (info["state"], info["bytes"], info["leases"]) == ("open", len(DATA), 1)
    assert daemon.ctl("names").stdout.splitlines()[1].split()[:3] == [
        info["tenant"], "llama/8b", "open"]
    assert daemon.json("names", "--name", "mistral")["names"] == []
    assert "no name" in daemon.ctl("remove", info["tenant"], "llama", check=False).stderr

    assert "release 1 lease" in daemon.ctl("remove", info["tenant"], "llama/8b").stdout
    with refused("not_found", "the operator removed it"):
        client.open("llama/8b")
    assert made.valid


def test_revoking_a_region_ends_its_name(daemon, client):
    made = put(client, "weights", DATA)
    put(client, "spared", DATA).release()
    daemon.ctl("revoke", "region", *made.regions.values())
    assert not made.valid and list(listed(daemon)) == ["spared"]
    with refused("revoked", "the operator revoked region"):
        client.open("weights")


def test_revoking_a_tenant_ends_its_names_drafts_and_kept_endpoints(daemon, client):
    put(client, "weights", DATA).release()
    client.keep_endpoint("weights", client.endpoint())
    draft = client.create("draft", 1)
    daemon.ctl("revoke", "tenant", client.describe().tenant)
    assert not draft.valid
    assert [daemon.status()[total] for total in ("names", "regions", "endpoints")] == [0, 0, 0]


def test_a_drained_tenant_keeps_its_names_and_opens_none(daemon, client):
    put(client, "weights", DATA).release()
    daemon.ctl("drain", "tenant", client.describe().tenant)
    with refused("draining"):
        client.open("weights")
    daemon.ctl("undrain", "tenant", client.describe().tenant)
    assert client.open("weights").memory == DATA


def test_a_kept_endpoint_serves_passes_on_and_ends_with_the_name(daemon, client, other):
    with rdmareg.connect(daemon.client_dir) as worker:
        remote = put(worker, "weights", DATA).remote()
        kept, peer = link(worker, other)
        worker.keep_endpoint("weights", kept)
        with refused("busy"):
            client.resume_endpoint("weights", kept.id)
    daemon.wait_for(clients=2)
    landing = other.allocate(len(DATA), "w")
    peer.read(landing, remote).wait()
    assert landing.memory == DATA

    new = put(client, "weights", b"new", replace=True)
    assert client.names()[0].endpoints == (kept.id,)
    with client.resume_endpoint("weights", kept.id) as resumed:
        resumed.write(new, landing.remote()).wait()
    assert landing.memory[:3] == b"new" and daemon.status()["endpoints"] == 2
    client.remove("weights")
    assert daemon.status()["endpoints"] == 1


def test_a_dropped_endpoint_ends(daemon, client):
    put(client, "weights", DATA)
    with client.endpoint() as endpoint:
        client.keep_endpoint("weights", endpoint)
    client.drop_endpoint("weights", endpoint.id)
    assert daemon.status()["endpoints"] == 0
    with refused("not_found", "keeps no endpoint"):
        client.resume_endpoint("weights", endpoint.id)


def test_without_a_service_manager_a_restart_loses_the_name_but_not_a_holders_bytes(daemon, client):
    made = put(client, "weights", DATA)
    draft = client.create("draft", 1)
    daemon.restart()
    with rdmareg.connect(daemon.client_dir) as successor:
        with refused("not_found"):
            successor.open("weights")
        put(successor, "weights", bytes(len(DATA)))
    client.reconnect()
    assert fetch(client, made.remote()) == DATA
    with refused("stale", "has ended"):
        draft.commit()


def test_a_forked_child_cannot_write_to_the_name(daemon, spawn):
    assert spawn(daemon).run("""
        made = rdmareg.connect().create("weights", 2)
        memory = made.memory
        if (child := os.fork()) == 0:
            memory[:] = b"no"
            os._exit(0)
        os.waitpid(child, 0)[1], bytes(memory)""") == (0, bytes(2))


def test_the_cpp_example_builds_its_table_once(daemon):
    def run():
        return subprocess.check_output([OUT / "test/examples/lookup_table"], text=True,
                                       env={**os.environ, "RDMAREG_DIR": str(daemon.client_dir)})

    first, second = run().split(), run().split()
    assert (first[0], second[0]) == ("built", "found") and first[1:] == second[1:]


@pytest.mark.parametrize("relaxed", [False, True])
def test_a_names_region_serves_only_requests_for_its_ordering(client, relaxed):
    made = client.create("ordered", PAGE, "r", relaxed=relaxed)
    hits = client.statistics().hits
    assert client.register(made.memory, "r", relaxed=not relaxed).regions != made.regions
    assert client.statistics().hits == hits
    assert client.register(made.memory, "r", relaxed=relaxed).regions == made.regions


def test_a_reserved_field_must_be_zero(daemon):
    library, client = ctypes.CDLL(str(OUT / "lib/librdmareg.so.1")), ctypes.c_void_p()
    directory = ctypes.create_string_buffer(bytes(daemon.client_dir))
    connect_options = struct.pack("NPIIQQ", 40, ctypes.addressof(directory), 0, 0, 0, 0)
    assert library.rdmareg_connect(connect_options, ctypes.byref(client)) == 0
    open_options = struct.pack("NIIPQII", 40, 0, 0, 0, 0, 0, 1)
    reason = library.rdmareg_name_open(client, b"any", open_options,
                                       ctypes.byref(ctypes.c_void_p()))
    library.rdmareg_last_error.restype = library.rdmareg_reason_name.restype = ctypes.c_char_p
    assert library.rdmareg_reason_name(reason) == b"version"
    assert b"reserved" in library.rdmareg_last_error()
    library.rdmareg_close(client)
