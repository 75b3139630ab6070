"""What Python hands to `register`, on a host with no GPU."""

import ctypes
import gc
import mmap
import weakref

import numpy
import pytest

from tests.gpu.helpers import refused
from tests.support import PAGE


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyCudaArray:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__array_interface__


PROTOCOLS = pytest.mark.parametrize("wrap", [memoryview, OnlyDlpack, OnlyCudaArray])


@PROTOCOLS
def test_a_view_gives_its_span_and_layout(client, wrap):
    array = numpy.zeros((6, 10), numpy.float32)
    for view, dense in [(array, True), (array.T, True), (array[::-1], True), (array[2:4], True),
                        (array[:, 3], False), (array[1::2, ::-3], False), (array[1, 2, ...], True)]:
        lease = client.register(wrap(view), "r", allow_staging=True)
        ends = [view[index + (...,)].ctypes.data for index in numpy.ndindex(view.shape)]
        assert (lease.pointer, lease.length) == (min(ends), max(ends) + 4 - min(ends))
        assert lease.layout == (view.shape, view.strides, 4)
        assert lease.pointer + lease.layout.offset == view.ctypes.data
        if dense:
            client.register(wrap(view), "w", allow_staging=True)
        else:
            with refused("invalid", "gaps"):
                client.register(wrap(view), "w", allow_staging=True)


@PROTOCOLS
def test_a_lease_keeps_its_object_alive(client, wrap):
    array = numpy.zeros(100)
    alive, lease = weakref.ref(array), client.register(wrap(array))
    del array
    gc.collect()
    assert alive() is not None
    lease.release()
    gc.collect()
    assert alive() is None


def test_a_state_dict_is_all_or_nothing(client, daemon):
    state = {"weight": numpy.ones((3, 3)), "bias": bytearray(3)}
    assert {key: lease.length for key, lease in client.register(state).items()} == {
        "weight": 72, "bias": 3}
    with refused("invalid", "'step'.*int does not expose memory"):
        client.register({**state, "step": 5})
    daemon.wait_for(leases=0)


def test_an_array_of_objects_is_refused(client):
    with refused("invalid", "pointers"):
        client.register(numpy.array([{}, []], object))


def test_bad_host_pointers_are_errors_and_not_crashes(client):
    pages = mmap.mmap(-1, 3 * PAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    for page, protection in [(1, mmap.PROT_READ), (2, 0)]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + page * PAGE), PAGE,
                                          protection) == 0
    whole = memoryview(pages)
    assert client.register(whole[:PAGE]).local_write
    assert not client.register(whole[:PAGE + 1]).local_write
    with refused("denied", "read-only"):
        client.register(whole[:PAGE + 1], "w", allow_staging=True)
    with refused("range", f"leave mapped memory after {2 * PAGE} bytes"):
        client.register(whole)
    with refused("invalid", "neither host memory nor"):
        client.register(whole[2 * PAGE:])


def test_a_stream_needs_a_gpu(client):
    lease = client.register(bytearray(10))
    with refused("gpu", "has not started a GPU"):
        lease.sync(stream=0)
    with refused("invalid", "str is not a CUDA or HIP stream"):
        lease.sync(stream="main")


@pytest.mark.parametrize("method, call", [("sync", "sync"), ("commit", "name_commit")])
def test_an_event_with_no_other_owner_lasts_through_the_call(client, monkeypatch, method, call):
    """As in `lease.sync(event=stream.record_event())`. The driver crashes on a destroyed one."""
    class Event:
        handle = 1

        def __del__(self):
            order.append("destroyed")

    order, draft = [], client.create("draft", PAGE)
    monkeypatch.setattr(f"rdmareg._native.{call}", lambda *_: order.append("waited"))
    getattr(draft, method)(event=Event())
    assert order == ["waited", "destroyed"]
