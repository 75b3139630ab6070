import contextlib

import pytest

from tests.support import OUT, RemoteError

MIB = 1 << 20


@contextlib.contextmanager
def refused(reason, words=None):
    """For a call in this process or in a Process."""
    import rdmareg

    with pytest.raises((rdmareg.Error, RemoteError), match=words) as caught:
        yield
    assert caught.value.reason == reason, caught.value


def put(client, name, data, access="r", **options):
    """Commits a name, and returns the creator's lease."""
    made = client.create(name, len(data), access, **options)
    made.memory[:] = data
    made.commit()
    return made


def keys(lease):
    return lease.address, lease.rkey


def link(one, other):
    """An endpoint of each client, connected to each other."""
    ours, theirs = one.endpoint(), other.endpoint()
    ours.connect(theirs.address)
    theirs.connect(ours.address)
    return ours, theirs


def fetch(client, remote):
    """What a peer of the client's tenant reads."""
    landing = client.allocate(remote.length)
    endpoint, _other = link(client, client)
    endpoint.read(landing, remote).wait()
    return bytes(landing.memory)


def listed(daemon):
    """The operator's view, by name."""
    return {info["name"]: info for info in daemon.json("names")["names"]}


def remove_all(daemon):
    for info in daemon.json("names")["names"]:
        daemon.ctl("remove", info["tenant"], info["name"], check=False)


def stand_in(vendor, **settings):
    """The environment of a Process whose GPUs are those of a stand-in library."""
    env = {f"STANDIN_{name.upper()}": value for name, value in settings.items()}
    return {"LD_LIBRARY_PATH": OUT / "test" / vendor, **env}


def state_dict():
    """Every kind of array that publishing has to get right."""
    import numpy as np

    random = np.random.default_rng(0)
    embedding = random.standard_normal((300, 64), dtype=np.float32)
    fused = random.integers(-128, 127, (6, 33), dtype=np.int8)
    return {
        "embedding": embedding,
        "head": embedding,
        "head.T": embedding.T,
        "fused": fused,
        "fused.k": fused[2:4],
        "column": random.random((100, 1000))[:, 7],
        "reversed": np.arange(9, dtype=np.uint16)[::-1],
        "half": random.random(7).astype(np.float16),
        "big-endian": np.arange(5, dtype=">i4"),
        "mask": random.random((3, 5)) > 0.5,
        "steps": np.int64(41),
        "empty": np.zeros((0, 3), np.complex64),
        "ключ\n": np.broadcast_to(np.float32(2), (4, 4)),
    }


def assert_equal(found, expected):
    import numpy as np

    assert list(found) == list(expected)
    for key, array in expected.items():
        assert (found[key].dtype, found[key].shape) == (array.dtype, array.shape), key
        assert np.array_equal(found[key], array), key
