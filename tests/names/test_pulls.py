"""Pulls from peers and through endpoints: whole, in place, of some tensors, and through a tree."""

import concurrent.futures
import contextlib
import os
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
import rdmareg

from tests.names.checkpoints import safetensors_of
from tests.names.helpers import assert_equal, fetch, keys, link, put, refused, stand_in, state_dict
from tests.support import DEADLINE, OUT, ROOT, pattern, wait_until

DATA = pattern(100_000)
TENANTS = "".join(f"[tenants.{name}]\ndirectory = true\n" for name in ("source", "middle", "leaf"))


@pytest.fixture
def daemon(start_daemon):
    """Its tenants stand for hosts."""
    return start_daemon(TENANTS)


@pytest.fixture
def source(daemon):
    with rdmareg.connect(daemon.runtime_dir / "tenants/source") as source:
        yield source


@pytest.fixture
def server(source):
    with source.listen("127.0.0.1:0") as server:
        server.offer_names()
        yield server


@pytest.fixture
def peer(client, server):
    return client.dial(server.address)


@pytest.fixture(params=["peer", "endpoint"])
def pull(request, client, source):
    """pull(name, **options), from `source` to `client`."""
    if request.param == "peer":
        return request.getfixturevalue("peer").pull
    ours, theirs = link(client, source)
    return lambda name, _keep=theirs, **options: client.pull(source.manifest(name), ours, **options)


def step(value, keys="abc"):
    return {key: np.full(1000, value, np.int64) for key in keys}


def update(model, value):
    with model.updating(b"%d" % value) as lock:
        for array in model.values():
            array[:] = value
    return lock.version


def test_a_copy_has_the_sources_tensors_version_and_metadata(source, client, pull):
    original = source.publish("model", state_dict(), metadata=b"step 7")
    seen = []
    pulled = pull("model", ttl=77, chunk_bytes=10_000, progress=lambda *both: seen.append(both))
    assert_equal(client.attach("model"), state_dict())
    assert (pulled.version, pulled.metadata, pulled.info.ttl) == (
        original.info.version, b"step 7", 77)
    assert len(seen) > 5 and seen[-1] == (original.info.length,) * 2
    with refused("exists", "is taken"):
        pull("model")


def test_into_keeps_the_memory_whatever_its_layout(source, client, pull):
    expected = state_dict()
    original = source.publish("model", expected, metadata=b"step 7")
    # A further tensor moves the source's, and the copy's bytes are all wrong.
    ours = client.publish("copy", {key: expected[key] for key in list(expected)[1:]})
    ours.leases[0].memory[:] = b"\x01" * ours.leases[0].length
    reader = client.attach("copy")
    pulled = pull("model", into=reader)
    with reader.reading() as lock:
        assert_equal(reader, {key: expected[key] for key in reader})
        assert (lock.version, lock.metadata) == (original.info.version, b"step 7")
    assert (pulled.version, keys(pulled)) == (lock.version, keys(ours.leases[0]))


def test_a_loaded_checkpoint_is_updated_from_a_trainer(source, client, peer, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(safetensors_of({key: ("F32", [2, 3], bytes(24)) for key in "ab"}))
    model = client.load("model", path, to="host", framework="numpy")
    trained = {key: np.full((2, 3), ord(key), np.float32) for key in "ab"}
    source.publish("model", trained)
    peer.pull("model", into=model)
    assert_equal(model, trained)


def test_into_a_plain_buffer_waits_for_its_readers(source, client, pull):
    put(source, "blob", DATA)
    ours = put(client, "blob", bytes(len(DATA)))
    with ours.reading(), refused("timeout", "committed nothing.*locked by a reader"):
        pull("blob", into="blob", timeout=1)
    assert ours.memory == bytes(len(DATA))
    pull("blob", into=ours)
    assert ours.memory == DATA


def test_a_selection_holds_only_its_tensors_and_is_updated_as_a_whole(source, client, pull):
    expected = state_dict()
    source.publish("model", expected)
    pulled = pull("model", tensors=["fused*", "ключ\n", "empty", "reversed"])
    chosen = ["empty", "fused", "fused.k", "reversed", "ключ\n"]
    assert_equal(model := client.attach("model"), {key: expected[key] for key in chosen})
    assert np.shares_memory(model["fused"], model["fused.k"]) and pulled.length == 4 * 256

    expected["fused"] += 1
    newer = source.publish("model", expected, replace=True)
    assert pull("model", into=model).version == newer.info.version
    assert_equal(model, {key: expected[key] for key in chosen})


def test_updating_some_tensors_makes_a_version_of_its_own(source, client, pull):
    original = source.publish("model", step(2), metadata=b"2")
    model = client.publish("model", step(1), metadata=b"1")
    pulled = pull("model", into=model, tensors="b")
    assert [set(array) for array in model.values()] == [{1}, {2}, {1}]
    assert pulled.version not in (original.info.version, model.info.version)
    assert pulled.metadata == b"1"


def test_what_does_not_fit_is_refused_before_a_byte_is_written(source, client, pull):
    source.publish("model", step(2))
    put(source, "blob", DATA)
    tied = np.ones(1000, np.int64)
    for reason, words, ours, options in [
        ("mismatch", '"d" is not in the source', step(1, "ad"), {}),
        ("mismatch", "int64 .* in the source, and float64", {"a": np.ones(1000)}, {}),
        ("mismatch", r"\[1000\].*\[999\]", {"a": tied[1:]}, {}),
        ("mismatch", "shares memory", {"a": tied, "b": tied}, {}),
        ("not_found", 'copy matches "z', step(1), {"tensors": ["a", "z*"]}),
        ("invalid", "`tensors` is empty", step(1), {"tensors": []}),
        ("invalid", "give only `metadata`", step(1), {"to": "host"}),
    ]:
        model = client.publish("copy", ours, replace=True)
        with refused(reason, words):
            pull("model", into=model, **options)
        with model.reading() as lock:
            assert_equal(model, ours)
            assert lock.version == model.info.version
    for options in ({"tensors": "a"}, {"into": "copy"}):
        with refused("mismatch", "source is a plain buffer"):
            pull("blob", **options)
    with refused("mismatch", "differ in size"):
        pull("blob", into=put(client, "short", b"x"))
    with refused("not_found", 'source matches "z"'):
        pull("model", tensors="z")


@pytest.mark.parametrize("old, new", [
    (b'"shape":[1000]', b'"shape":[9000]'), (b'"strides":[8]', b'"strides":[9]'),
    (b'"part":0', b'"part":1'), (b'"block":0', b'"block":7'), (b'"tensors"', b'"tinsors"'),
])
def test_a_damaged_index_at_the_source_is_refused(source, peer, old, new):
    index = source.publish("model", step(1)).leases[-1].memory
    index[:] = bytes(index).replace(old, new)
    with refused("invalid", "source's index is damaged"):
        peer.pull("model", tensors="a")


@pytest.mark.parametrize("moment", [8000, 3 * 8000])
def test_an_update_of_the_source_leaves_the_copy_incomplete_until_the_next_pull(
        source, client, pull, moment):
    original = source.publish("model", step(1))
    model = client.publish("model", step(0))
    with refused("stale", "left model incomplete: the source has lost this version"):
        pull("model", into=model, chunk_bytes=8000,
             progress=lambda done, _: done == moment and update(original, 2))
    for call in (model.reading, lambda: pull("model", into=model, tensors="a")):
        with refused("stale", "model is incomplete"):
            call()
    pull("model", into=model)
    with model.reading():
        assert_equal(model, step(2))


def test_an_exception_in_the_progress_function_ends_the_pull(source, client, pull):
    put(source, "blob", DATA)
    with pytest.raises(ZeroDivisionError):
        pull("blob", chunk_bytes=1000, progress=lambda *_: 1 / 0)
    assert client.names() == [] and pull("blob").memory == DATA


def test_a_copy_that_returns_to_a_version_does_not_show_it_in_the_old_stamp(source, client, peer):
    version = put(source, "blob", DATA).version
    peer.pull("blob")
    before = client.manifest("blob")
    assert fetch(client, before.stamp) == struct.pack("<QQ", client.epoch, version)
    peer.pull("blob", into="blob")
    assert fetch(client, before.stamp) == bytes(16)
    assert fetch(client, client.manifest("blob").stamp) == struct.pack("<QQ", client.epoch, version)


def test_a_pull_leaves_the_endpoints_queue_to_the_program(source, client):
    put(source, "blob", DATA)
    ours, _theirs = link(client, source)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pulling = pool.submit(client.pull, source.manifest("blob"), ours, chunk_bytes=1000)
        while not pulling.done():
            assert ours.queue.poll() == []
    assert pulling.result().memory == DATA


def test_a_server_offers_only_what_matches_and_may_be_read(source, client):
    put(source, "public/blob", DATA, access="rw")
    put(source, "public/closed", DATA, access="")
    put(source, "secret", DATA)
    with source.listen("127.0.0.1:0") as server, client.dial(server.address) as peer:
        with refused("not_found", "offers no name public/blob"):
            peer.pull("public/blob")
        server.offer_names("public/*")
        assert peer.pull("public/blob", rename="blob").memory == DATA
        assert peer.offers() == []
        for name in ("secret", "public/missing", "public/b"):
            with refused("not_found", "offers no name"):
                peer.pull(name)
        with refused("denied", "remote read access"):
            peer.pull("public/closed")


def test_a_pull_waits_for_the_name_for_an_update_and_for_a_new_version(source, client, peer):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pulling = pool.submit(peer.pull, "model", wait=DEADLINE)
        original = source.publish("model", step(1))
        first = pulling.result().version
        with refused("timeout", "no new version of model"):
            peer.pull("model", into="model", seen=first, wait=0.01)
        pulling = pool.submit(peer.pull, "model", into="model", seen=first, wait=DEADLINE)
        assert update(original, 2) == pulling.result().version
    lock = original.updating()
    with refused("busy", "being updated on the peer"):
        peer.pull("model", into="model", timeout=0.1)
    lock.abandon()
    with refused("stale", "on the peer, model is incomplete"):
        peer.pull("model", into="model")
    assert_equal(client.attach("model"), step(2))


def test_a_server_follows_a_replacement_and_lets_go_of_what_has_ended(source, server, peer):
    put(source, "blob", DATA).release()
    peer.pull("blob")
    put(source, "blob", b"new", replace=True).release()
    assert peer.pull("blob", replace=True).memory == b"new"
    source.remove("blob")
    wait_until(lambda: source.quota()["bytes"].used == 0)
    put(source, "blob", DATA).release()
    peer.pull("blob", replace=True)
    server.close()
    wait_until(lambda: source.names()[0].leases == 0)


def test_two_daemons_with_no_rdma_path_pull_over_tcp(start_daemon, source, server):
    source.publish("model", state_dict())
    with rdmareg.connect(start_daemon().client_dir) as far, far.dial(server.address) as peer:
        peer.pull("model")
        assert_equal(far.attach("model"), state_dict())
        assert [rail.kind for rail in peer.rails if rail.bytes] == ["tcp"]


def test_gpu_memory_is_pulled_and_updated_in_place(daemon, spawn):
    directory = daemon.runtime_dir / "tenants/source"
    trainer = spawn(daemon, {**stand_in("cuda"), "RDMAREG_DIR": directory})
    address = trainer.run("""
        client = rdmareg.connect()
        made = client.create("weights", len(data), "r", gpu=1)
        made.memory[:] = data; made.commit()
        server = client.listen("127.0.0.1:0"); server.offer_names()
        server.address""", data=DATA)
    worker = spawn(daemon, stand_in("cuda"))
    assert worker.run("""
        def read():
            rdmareg.gpu.copy(seen := bytearray(copy.length), copy.memory)
            return seen
        peer = rdmareg.connect().dial(address)
        copy = peer.pull("weights")
        rdmareg.gpu.find(copy.gpu), read()""", address=address) == (0, DATA)
    trainer.run("with made.updating(): made.memory[:] = data[::-1]")
    assert worker.run("peer.pull('weights', into=copy); read()") == DATA[::-1]


def test_the_rl_example_carries_whole_steps_down_a_tree(daemon):
    with contextlib.ExitStack() as stack:
        parent, hosts = [], []
        for tenant in ("source", "middle", "leaf"):
            host = stack.enter_context(subprocess.Popen(
                [sys.executable, ROOT / "examples/names/rl_update.py", "--steps=20", *parent],
                stdout=subprocess.PIPE, text=True,
                env={**os.environ, "PYTHONPATH": OUT / "python",
                     "RDMAREG_DIR": daemon.runtime_dir / "tenants" / tenant}))
            stack.callback(host.kill)
            parent = ["--parent", host.stdout.readline().split()[-1]]
            hosts.append(host)
        for worker in hosts[1:]:
            for line in worker.stdout:
                number = int(line.split()[1].rstrip(":"))
                assert line == f"step {number}: the mean weight is {number}\n"
                if number == 20:
                    break
            assert number == 20
        assert len({info["version"] for info in daemon.json("names")["names"]}) == 1
        for host in reversed(hosts):
            host.send_signal(signal.SIGINT)
            assert host.wait(DEADLINE) == 0
