"""publish, attach, manifests and pull, in host memory."""

import gc
import pickle
import sys
import zlib

import numpy as np
import pytest
import rdmareg

from tests.names.helpers import assert_equal, link, put, refused, state_dict
from tests.support import pattern

DATA = pattern(100_000)


def test_arrays_outlive_their_publisher_and_keep_shapes_types_and_ties(daemon, client, spawn):
    publisher = spawn(daemon)
    publisher.run("rdmareg.connect().publish('plain', arrays); None", arrays={"w": np.arange(4)})
    publisher.kill()
    assert client.attach("plain")["w"].tolist() == [0, 1, 2, 3]

    expected = state_dict()
    assert_equal(client.publish("model", expected, metadata=b"step 7"), expected)
    model = client.attach("model")
    assert_equal(model, expected)
    assert (model.info.metadata, len(model.info.parts)) == (b"step 7", 2)
    for one, other in [("embedding", "head"), ("embedding", "head.T"), ("fused", "fused.k")]:
        assert np.shares_memory(model[one], model[other])
    # The tied weights are there once, and nothing of what surrounds the column.
    assert model.leases[0].length < 1.1 * expected["embedding"].nbytes
    assert all(model[key].ctypes.data % 256 == 0 for key in ("embedding", "half", "mask", "column"))


def test_attaching_makes_no_copy_and_is_read_only_unless_asked(client):
    client.publish("model", {"w": np.zeros(4)})
    reader = client.attach("model")["w"]
    with pytest.raises(ValueError, match="read-only"):
        reader[0] = 1
    client.attach("model", writable=True)["w"][0] = 5
    assert reader[0] == 5


def test_an_array_holds_its_version_and_outlasts_release(daemon, client):
    client.publish("model", {"w": np.ones(4)})
    old = client.attach("model")["w"]
    with client.publish("model", {"w": np.zeros(4)}, replace=True) as model:
        new = model["w"]
    client.remove("model")
    assert (old.sum(), new.sum(), daemon.status()["regions"]) == (4, 0, 2)
    gc.disable()  # Memory as large as a model's must not wait for the collector.
    try:
        del old
        daemon.wait_for(regions=0)
    finally:
        gc.enable()


def test_a_model_pickles_as_a_plain_state_dict_and_may_be_empty(client):
    copy = pickle.loads(pickle.dumps(client.publish("model", {"w": np.arange(3)})))
    assert (type(copy).__name__, copy["w"].tolist()) == ("OrderedDict", [0, 1, 2])
    client.publish("nothing", {})
    assert client.attach("nothing") == {}


def test_what_cannot_be_published_is_named_and_leaves_nothing(daemon, client):
    with refused("invalid", "'extra': a dict is not a tensor"):
        client.publish("model", {"w": np.ones(2), "extra": {}})
    with refused("unsupported", "'w': its type"):
        client.publish("model", {"w": np.array([None])})
    with refused("invalid", "maps strings"):
        client.publish("model", [np.ones(2)])
    assert daemon.status()["names"] == 0


@pytest.mark.parametrize("old, new, reason", [
    (b"rdmareg-model-1", b"rdmareg-model-2", "version"),
    (b"rdmareg-model-1", b"something else.", "mismatch"),
    (b'"shape":[40]', b'"shape":[99]', "invalid"),
    (b'"float64"', b'"object_"', "unsupported"),
    (b'"blocks"', b'"blacks"', "invalid"),
    (f'"{sys.byteorder}"'.encode(), b'"' + b"?" * len(sys.byteorder) + b'"', "unsupported"),
])
def test_a_bad_index_is_refused(client, old, new, reason):
    index = client.publish("model", {"w": np.ones(40)}).leases[-1].memory
    index[:] = bytes(index).replace(old, new)
    with refused(reason):
        client.attach("model")


@pytest.fixture
def seeded(start_daemon):
    """A source and a puller that are different tenants, and the puller's endpoint."""
    daemon = start_daemon("[tenants.source]\ndirectory = true")
    with rdmareg.connect(daemon.runtime_dir / "tenants/source") as source, \
            rdmareg.connect(daemon.client_dir) as puller:
        endpoint, _theirs = link(puller, source)
        yield source, puller, endpoint


def test_a_pulled_model_is_equal_and_can_seed_others(seeded):
    source, puller, endpoint = seeded
    source.publish("model", state_dict(), metadata=b"step 7")
    manifest = source.manifest("model")
    seen = []
    pulled = puller.pull(bytes(manifest), endpoint, chunk_bytes=10_000,
                         progress=lambda *both: seen.append(both))
    assert_equal(puller.attach("model"), state_dict())
    assert pulled.metadata == b"step 7"
    assert len(seen) > 5 and seen == sorted(seen) and seen[-1] == (manifest.length,) * 2

    back, _theirs = link(source, puller)
    source.pull(pickle.loads(pickle.dumps(puller.manifest("model"))), back, "copy")
    assert_equal(source.attach("copy"), state_dict())


def test_progress_is_printed_on_request(seeded, capsys):
    source, puller, endpoint = seeded
    put(source, "blob", DATA)
    assert puller.pull(source.manifest("blob"), endpoint, progress=True).memory == DATA
    assert "pulling blob: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("moment", [0, 40_000, len(DATA)])
def test_a_pull_commits_nothing_if_the_version_changes(seeded, held, moment):
    source, puller, endpoint = seeded
    old = put(source, "blob", DATA)
    manifest = source.manifest("blob")
    if not held:  # While it is held, its keys go on working.
        old.release()
    put(puller, "blob", b"ours")

    def replace(done, total=None):
        if done == moment:
            put(source, "blob", b"new", replace=True)

    replace(0)
    with refused("stale", "lost this version"):
        puller.pull(manifest, endpoint, chunk_bytes=20_000, progress=replace, replace=True)
    assert puller.open("blob").memory == b"ours"
    put(puller, "blob", b"free for another writer", replace=True)


def test_a_manifest_needs_remote_read(client):
    put(client, "private", DATA, access="")
    with refused("denied", "remote read"):
        client.manifest("private")


def test_a_damaged_manifest_is_refused(client):
    put(client, "blob", DATA)
    good = bytes(client.manifest("blob"))
    assert bytes(rdmareg.Manifest.parse(good + b"\n")) == good

    def sealed(body):
        return b"rdmareg-manifest 1 %08x %s" % (zlib.crc32(body), body)

    body = good.split(b" ", 3)[3]
    flipped = [good[:i] + bytes([good[i] ^ 1]) + good[i + 1:] for i in range(len(good))]
    cut = [good[:i] for i in range(len(good))]
    forged = [b"[]", b"{}", b"[" * 100_000, body.replace(b'"remote": "', b'"remote": "AAAA'),
              body.replace(b'"version": ', b'"version": -')]
    for bad in [*flipped, *cut, *map(sealed, forged)]:
        with refused("invalid", "damaged"):
            rdmareg.Manifest.parse(bad)
    with refused("version", "format 2"):
        rdmareg.Manifest.parse(good.replace(b" 1 ", b" 2 ", 1))
