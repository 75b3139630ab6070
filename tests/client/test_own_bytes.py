"""A lease on a Python object touches the object's own bytes, and only while it has them."""

import contextlib
import ctypes
import itertools
import mmap

import numpy as np
import pytest
import rdmareg
from numpy.lib.stride_tricks import as_strided

from tests.frameworks.helpers import Loop
from tests.names.helpers import refused
from tests.support import PAGE, pattern


@pytest.fixture
def loop(client):
    return Loop(client)


VIEWS = {
    "column": lambda array: array[:, :, 1],
    "rows": lambda array: array[:, 1],
    "reversed": lambda array: array[::-1, 1:, ::-1],
    "transposed": lambda array: array.T[:2],
    "broadcast": lambda array: np.broadcast_to(array[:, :1], (2, 5, 3)),
    "overlapping": lambda array: as_strided(array, (2, 2, 2), (12, 2, 2)),
    "dense": lambda array: array[::-1].T,
}


@pytest.mark.parametrize("cut", VIEWS.values(), ids=VIEWS)
def test_a_slice_is_sent_if_and_only_if_all_of_its_bytes_are_the_views(client, loop, cut):
    array = np.arange(18, dtype=np.uint16).reshape(2, 3, 3)
    view = cut(array)
    lease, landing = client.register(view), client.allocate(array.nbytes, "w")
    start = lease.pointer - array.ctypes.data
    own = {2 * int(element) + byte - start for element in view.flat for byte in (0, 1)}
    for first, end in itertools.combinations(range(lease.length + 1), 2):
        local = (lease, first, end - first)
        if own.issuperset(range(first, end)):
            loop.near.write(local, landing.remote()).wait()
            assert landing.memory[:end - first] == array.tobytes()[start + first:start + end]
        else:
            with refused("invalid", "gaps"):
                loop.near.write(local, landing.remote())


@pytest.mark.parametrize("staged", [False, True])
def test_no_operation_and_no_sync_fills_the_gaps_of_a_view(client, loop, staged):
    block = client.allocate(64)
    array = np.frombuffer(block.memory, np.uint32).reshape(4, 4)
    lease = client.register(array[:, 0], "r", force_staging=staged)
    other = client.allocate(64, "rwa")
    remote, near = other.remote(), loop.near
    array[:] = 7
    for use in (lambda: near.read(lease, remote), lambda: near.receive([(lease, 0, 4), lease]),
                lambda: near.send(lease), lambda: near.fetch_add((lease, 0, 8), remote, 0, 1),
                lambda: near.read_pages(rdmareg.Pages(lease, remote, [0, 20], [0, 4], 4)),
                lambda: near.write_pages(rdmareg.Pages(lease, remote, [0, 16], [0, 4], [4, 5]))):
        with refused("invalid", "gaps"):
            use()
    with refused("denied", "no peer can have written") if staged else contextlib.nullcontext():
        lease.sync("from_peer")
    near.read((lease, 16, 4), remote).wait()
    assert array.tolist() == [[7] * 4, [0, 7, 7, 7], [7] * 4, [7] * 4]


def test_a_view_of_some_fields_is_refused(client):
    records = np.zeros(4, np.dtype([("a", "u1"), ("secret", "u8"), ("c", "u1")], align=True))
    assert client.register(records[["c", "secret", "a"]]).length == records.nbytes
    with refused("invalid", "leaves out fields"):
        client.register(records[["a", "c"]])


def test_memory_cannot_be_taken_from_under_a_numpy_array(client, loop):
    owner, pages = np.zeros(PAGE, np.uint8), mmap.mmap(-1, PAGE)
    views = [as_strided(owner[:], (PAGE,), (1,)), np.ndarray(PAGE, np.uint8, pages)]
    leases = client.register(views)
    with pytest.raises(ValueError, match="cannot resize"):
        owner.resize(1 << 24, refcheck=False)
    with pytest.raises(BufferError):
        pages.close()
    for lease in leases:
        loop.read_into(lease, pattern(PAGE))
    assert owner.tobytes() == pages[:] == pattern(PAGE)
    rdmareg.release(leases)
    owner.resize(1 << 24, refcheck=False)
    pages.close()


def test_a_ctypes_array_that_moves_makes_its_lease_stale(client, loop):
    array = ctypes.create_string_buffer(100)
    lease = client.register(array)
    receive = loop.near.receive(lease)
    ctypes.resize(array, 33 << 20)
    loop.far.send(loop.holding(pattern(100))).wait()
    for use in (receive.wait, lambda: loop.sent_by(lease)):
        with refused("stale", "moved or freed"):
            use()


def structure(base, name, kind, **attributes):
    return type("Record", (base,), {**attributes, "_fields_": [(name, kind)]})()


POINTERS = {
    "array": lambda: (ctypes.py_object * 2)(),
    "structure": lambda: structure(ctypes.Structure, "a", ctypes.py_object),
    "packed": lambda: structure(ctypes.Structure, "a", ctypes.py_object * 2, _pack_=1),
    "union": lambda: structure(ctypes.Union, "a", ctypes.py_object),
    "cast": lambda: memoryview((ctypes.py_object * 2)()).cast("B"),
    "record": lambda: np.zeros(2, [("a", "u8"), ("b", "O")]),
    "view of a record": lambda: memoryview(np.zeros(2, [("a", "O")])),
}


@pytest.mark.parametrize("make", POINTERS.values(), ids=POINTERS)
def test_pointers_to_python_objects_are_refused(client, make):
    with refused("invalid", "pointers"):
        client.register(make(), "w", allow_staging=True)


def test_plain_data_is_not_taken_for_pointers(client, loop):
    for plain in (structure(ctypes.Structure, "O", ctypes.c_int64), np.zeros(1, [("Offset", "u8")]),
                  np.zeros(1, "datetime64[ns]")):
        loop.read_into(client.register(plain), pattern(8))
        assert (plain.tobytes() if hasattr(plain, "dtype") else bytes(plain)) == pattern(8)


def test_an_empty_object_has_a_lease_that_moves_nothing(daemon, client, loop):
    other = client.allocate(8, "rw")
    other.memory[:] = pattern(8)
    for empty in (b"", np.zeros((3, 0)), np.arange(4)[::-1][4:]):
        with client.register(empty, "rw") as lease:
            assert lease.valid and lease.length == lease.layout.offset == 0
            lease.sync()
            lease.sync("from_peer")
            assert loop.near.write(lease, other.remote()).wait().length == 0
            assert loop.near.read([lease, lease], other.remote()).wait().length == 0
            assert loop.near.write(lease, lease.remote()).wait().length == 0
            with refused("range"):
                loop.near.write((lease, 0, 1), other.remote())
    assert other.memory == pattern(8)
    daemon.wait_for(leases=1)
