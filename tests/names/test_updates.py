"""New versions, updates in place, holds and time limits."""

import asyncio
import concurrent.futures
import math
import select
import signal
import struct
import warnings

import numpy as np
import pytest
import rdmareg

from tests.names.helpers import fetch, keys, listed, put, refused, remove_all, stand_in
from tests.names.test_store import Managed
from tests.support import DEADLINE, wait_until


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(args=["--log-level", "debug"])


@pytest.fixture
def managed():
    with Managed() as daemon:
        yield daemon
        remove_all(daemon)
        assert daemon.settle() == {}


def write(lease, data, metadata=None, **options):
    with lease.updating(metadata, **options) as update:
        lease.memory[:] = data
    return update.version


def state(client):
    return client.names()[0].state


def changes(client, count):
    """The next `count` events about names."""
    found = []
    while len(found) < count:
        assert select.select([client], [], [], DEADLINE)[0]
        found += [(e.message, e.id) for e in client.process_events() if e.kind == "name_changed"]
    return found


def test_mistakes_that_would_update_nothing_or_lock_nothing_are_refused(client):
    model = client.publish("policy", {"bias": np.zeros(2)})
    with model.updating() as lock:
        model["bias"] += 1
        with refused("invalid", "write into the tensor"):
            model.update(bias=np.full(2, 7))
    with refused("stale", "lock has ended"), lock:
        pass
    assert list(client.attach("policy")["bias"]) == [1, 1]


def test_an_update_makes_a_version_and_keeps_the_memory_and_the_keys(client):
    made = put(client, "weights", b"one", metadata=b"step 1")
    found = client.open("weights")
    second = write(made, b"two", b"step 2")
    third = write(made, b"333")
    assert made.version < second < third
    with found.reading() as lock:
        assert (found.memory, lock.version, lock.metadata) == (b"333", third, b"step 2")
    again = client.open("weights", version=third)
    assert (again.version, again.metadata, keys(again)) == (third, b"step 2", keys(found))
    assert again.info.instance == found.info.instance
    with refused("stale"):
        client.open("weights", version=second)
    assert put(client, "weights", b"new", replace=True).info.instance != found.info.instance


def test_the_stamp_is_zero_before_the_first_byte_changes(daemon, client):
    made = put(client, "weights", b"one")
    stamp = client.manifest("weights").stamp
    with made.updating() as update:
        assert fetch(client, stamp) == bytes(16)
        assert state(client) == listed(daemon)["weights"]["state"] == "updating"
        with refused("busy", "being updated"):
            client.manifest("weights")
    assert fetch(client, stamp) == struct.pack("<QQ", client.epoch, update.version)
    assert client.manifest("weights").version == update.version
    made.updating().cancel()
    assert fetch(client, stamp) == struct.pack("<QQ", client.epoch, update.version)


def test_readers_share_and_a_writer_excludes(client):
    made = put(client, "weights", b"one")
    with made.reading(), client.open("weights").reading():
        with refused("timeout", "locked by a reader"):
            made.updating(timeout=0.01)
    assert client.names()[0].version == made.version
    with made.updating():
        for lock in (made.reading, made.updating):
            with refused("timeout", "stayed locked"):
                lock(timeout=0.01)


def test_a_waiting_writer_keeps_new_readers_out(client):
    made = put(client, "weights", b"one")

    def kept_out():
        try:
            made.reading(timeout=0).unlock()
        except rdmareg.Error as error:
            return error.reason == "timeout"

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with made.reading():
            written = pool.submit(write, made, b"two")
            wait_until(kept_out)
            assert made.memory == b"one"
        assert written.result() > made.version


def test_what_cannot_be_updated_says_why(client):
    with refused("invalid", "draft"):
        client.create("draft", 1).updating()
    made = put(client, "weights", b"one")
    with refused("denied", "open the name writable"):
        client.open("weights").updating()
    with refused("invalid", "4097 bytes"):
        made.updating(bytes(4097))
    lock = made.reading()
    lock.unlock()
    with refused("invalid", "unlocked already"):
        lock.unlock()
    put(client, "weights", b"new", replace=True)
    with refused("stale", "replaced or removed"):
        made.updating()
    with made.reading() as lock:
        assert (made.memory, lock.version) == (b"one", made.version)


def test_racing_readers_and_writers_never_see_a_mixed_version(daemon, client, spawn):
    model = client.publish("model", {key: np.zeros(1 << 14, np.int64) for key in "abc"},
                           metadata=b"0")
    workers = [spawn(daemon) for _ in range(4)]
    for worker in workers:
        worker.run("import time; model = rdmareg.connect().attach('model', writable=True)")
    for reader in workers[:2]:
        reader.start("""
            steps, step = {}, 0
            while step < 100:
                with model.reading() as lock:
                    step = int(lock.metadata)
                    for key, array in model.items():
                        assert (array == step).all(), (key, step)
                        time.sleep(0.003)  # Long enough for a writer to get in, if it could.
                assert steps.setdefault(lock.version, step) == step
            len(steps)""")
    for writer in workers[2:]:
        writer.start("""
            for _ in range(50):
                with model.updating() as update:
                    for array in model.values():
                        array += 1
                        time.sleep(0.001)
                    update.metadata = b"%d" % model["a"][0]""")
    seen = [worker.result() for worker in workers]
    assert min(seen[:2]) > 10  # Neither side has starved the other.
    assert all((array == 100).all() for array in model.values())


def test_a_reader_that_dies_does_not_block_the_writer(daemon, client, spawn):
    made, reader = put(client, "weights", b"one"), spawn(daemon)
    reader.run("""
        lock = rdmareg.connect().open("weights").reading()
        if os.fork() == 0:  # A child that outlives it has no share in the lock.
            import select
            select.select([os.pidfd_open(parent)], [], [])
            os._exit(0)""", parent=reader.pid)
    with refused("timeout"):
        made.updating(timeout=0.01)
    reader.kill()
    write(made, b"two")


def test_a_forked_child_does_not_end_its_parents_update(daemon, spawn):
    assert spawn(daemon).run("""
        client = rdmareg.connect()
        made = client.create("weights", 1); made.commit()
        update = made.updating()
        if (child := os.fork()) == 0:
            update.__exit__(None, None, None)
            del update
            os._exit(0)
        status, during = os.waitpid(child, 0)[1], client.names()[0].state
        update.unlock()
        status, during, client.names()[0].state""") == (0, "updating", "whole")


def break_update(spawn, daemon):
    with spawn(daemon) as writer:
        writer.run("""
            lease = rdmareg.connect().open("weights", writable=True)
            update = lease.updating()
            lease.memory[:1] = b"t" """)


def assert_incomplete_until_rewritten(client, found):
    wait_until(lambda: state(client) == "incomplete")
    writable = client.open("weights", writable=True)
    for call in (found.reading, writable.updating, lambda: client.open("weights"),
                 lambda: client.manifest("weights")):
        with refused("stale", "weights is incomplete"):
            call()
    writable.updating(rewrite=True).cancel()
    with refused("timeout"):
        client.wait_for_version("weights", timeout=0.01)
    version = write(writable, b"two", rewrite=True)
    with found.reading() as lock:
        assert (found.memory, lock.version, state(client)) == (b"two", version, "whole")


def test_readers_are_told_of_a_writer_that_died(daemon, client, spawn):
    found = put(client, "weights", b"one")
    break_update(spawn, daemon)
    assert_incomplete_until_rewritten(client, found)


@pytest.mark.parametrize("dropped", [False, True])
def test_readers_are_told_of_an_update_that_raised_or_was_dropped(client, dropped):
    made = put(client, "weights", b"one")
    if dropped:
        made.updating()
    else:
        with pytest.raises(ValueError):
            write(made, b"too long")
    assert_incomplete_until_rewritten(client, made)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_keeps_the_version_and_the_news_of_a_failure(managed, spawn, signum):
    with rdmareg.connect(managed.client_dir) as client:
        made = put(client, "weights", b"one")
        version = write(made, b"1.5", b"step 2")
        managed.restart(signum)
        client.reconnect()
        (info,) = client.names()
        assert (info.version, info.metadata, info.leases) == (version, b"step 2", 1)
        break_update(spawn, managed)
        managed.restart(signum)
        client.reconnect()
        assert_incomplete_until_rewritten(client, made)


def test_locks_last_through_a_restart(managed):
    with rdmareg.connect(managed.client_dir) as client:
        made = put(client, "weights", b"one")
        with made.reading():
            managed.restart()
            with rdmareg.connect(managed.client_dir) as other, refused("timeout"):
                other.open("weights", writable=True).updating(timeout=0.01)
        client.reconnect()
        update = made.updating(b"late")
        managed.restart()
        made.memory[:] = b"two"
        with refused("unavailable"):
            update.unlock()
        with refused("timeout"):
            made.reading(timeout=0.01)
        client.reconnect()
        update.unlock()
        found = client.open("weights")
        assert (found.memory, found.metadata, found.version) == (b"two", b"late", update.version)


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
@pytest.mark.parametrize("stream", ["None", "rdmareg.gpu.Stream()"])
def test_unlocking_waits_for_the_holders_stream(daemon, client, spawn, vendor, stream):
    worker = spawn(daemon, stand_in(vendor))
    remote = worker.run(f"""
        made, stream = rdmareg.connect().create("weights", 100, "r", gpu=0), {stream}
        made.commit()
        update = made.updating(stream=stream)
        rdmareg.gpu.copy(made.memory, source := b"x" * 100, stream or 0)
        made.remote()""")
    assert fetch(client, remote) == bytes(100)
    worker.run("update.unlock()")
    assert fetch(client, remote) == b"x" * 100
    assert worker.run("""
        with made.reading(stream=stream):
            rdmareg.gpu.copy(seen := bytearray(100), made.memory, stream or 0)
            early = bytes(seen)
        early, seen""") == (bytes(100), b"x" * 100)


def test_a_wait_ends_with_a_commit_a_finished_update_or_a_replacement(daemon, client):
    def after(change, seen):
        before = daemon.log().count("waits for a version")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(client.wait_for_version, "weights", seen, DEADLINE)
            wait_until(lambda: daemon.log().count("waits for a version") > before)
            return change(), waiting.result()

    made, info = after(lambda: put(client, "weights", b"one"), 0)
    assert info.version == made.version == client.wait_for_version("weights").version
    update = made.updating(b"step 2")
    _, info = after(update.unlock, 0)
    assert (info.version, info.metadata, info.state) == (update.version, b"step 2", "whole")
    new, info = after(lambda: put(client, "weights", b"new", replace=True), info.version)
    assert info.version == new.version
    with refused("timeout", "no new version of weights"):
        client.wait_for_version("weights", new.version, 0.01)


def test_asyncio_waits_and_can_give_up(client):
    made = put(client, "weights", b"one")

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(client.wait_for_version_async("weights", made.version), 0.01)
        waiting = asyncio.create_task(client.wait_for_version_async("weights", made.version))
        await asyncio.sleep(0)
        assert write(made, b"two") == (await waiting).version

    asyncio.run(main())


def test_a_watch_reports_each_change_until_it_ends(daemon, client):
    client.watch("weights")
    made = put(client, "weights", b"one")
    put(client, "unwatched", b"one")
    second = write(made, b"two")
    made.updating().abandon()
    assert changes(client, 4) == [("weights", n) for n in (0, made.version, second, 0)]

    daemon.restart()
    client.reconnect()
    new = put(client, "weights", b"new")
    client.remove("weights")
    client.unwatch("weights")
    put(client, "weights", b"unseen")
    client.watch("last")
    assert changes(client, 4) == [("weights", n) for n in (0, new.version, 0)] + [("last", 0)]
    with refused("quota", "can watch 128 names"):
        for number in range(128):
            client.watch(f"name{number}")


def outlast(client):
    """Waits for longer than the time limit of 10 ms, by the daemon's own clock."""
    put(client, "clock", b"x", ttl=0.05).release()
    wait_until(lambda: not client.names("clock"))


def test_attached_tensors_hold_the_name_after_their_client_has_closed(managed, spawn):
    with rdmareg.connect(managed.client_dir) as client:
        published = client.publish("model", {"w": np.arange(4)}, ttl=0.01)["w"]
        remote = client.manifest("model").parts[0].remote
    managed.wait_for(clients=0, leases=3)  # The name's own, on its two parts and its stamp.
    with rdmareg.connect(managed.client_dir) as client:
        outlast(client)
        assert fetch(client, remote)[:32] == published.tobytes()
        managed.restart()
        client.reconnect()
        outlast(client)
        (info,) = client.names()
        assert (info.leases, info.expires_in, listed(managed)["model"]["state"]) == (
            0, None, "open")

        worker = spawn(managed)
        worker.run("with rdmareg.connect() as client: model = client.attach('model')")
        del published
        outlast(client)
        assert worker.run("with model.reading(): total = model['w'].sum()\ntotal") == 6
        assert client.names()
        worker.kill()
        wait_until(lambda: not client.names())


def test_releasing_a_model_starts_its_time_limit(client):
    model = client.publish("model", {"w": np.arange(4)}, ttl=600)
    kept = model["w"]
    model.release()
    assert 0 < client.names()[0].expires_in <= 600 and kept.sum() == 6


def test_a_time_limit_that_is_cut_short_warns(client):
    with pytest.warns(RuntimeWarning, match="by 86400 s, not inf s.*max_name_ttl"):
        put(client, "forever", b"x", ttl=math.inf)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        put(client, "day", b"x", ttl=86400)


def test_policy_can_allow_a_name_with_no_time_limit(managed):
    managed.config_path.write_text('[defaults]\nmax_name_ttl = "unlimited"')
    managed.restart()
    with rdmareg.connect(managed.client_dir) as client, warnings.catch_warnings():
        warnings.simplefilter("error")
        put(client, "forever", b"x", ttl=math.inf).release()
        put(client, "usual", b"x").release()
        managed.restart()
        client.reconnect()
        forever, usual = client.names()
    assert (forever.ttl, forever.expires_in, usual.ttl) == (math.inf, math.inf, 3600)
    assert "never" in managed.ctl("names").stdout
