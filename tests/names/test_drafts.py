"""Weights that are made in a draft are published where they lie."""

import numpy as np
import pytest

from tests.names.helpers import MIB, assert_equal, listed, refused, stand_in
from tests.names.test_load import no_real_gpu

# The little of PyTorch's CUDA interface that a pool uses. test_real_gpu.py has the real one.
START = """
    import contextlib, ctypes, sys
    from ctypes import c_int, c_size_t, c_void_p
    from unittest import mock

    def pluggable(path, allocating, freeing):
        global allocate, free
        allocate, free = ctypes.CDLL(path)[allocating], ctypes.CDLL(path)[freeing]
        allocate.argtypes, allocate.restype = [c_size_t, c_int, c_void_p], c_void_p
        free.argtypes, free.restype = [c_void_p, c_size_t, c_int, c_void_p], None
        return mock.Mock()

    def segment(size):
        if not (pointer := allocate(size, 0, None)):
            raise torch.OutOfMemoryError
        return rdmareg.gpu.Memory(pointer, size)

    torch = sys.modules["torch"] = mock.Mock(OutOfMemoryError=MemoryError, Tensor=type(None))
    torch.cuda.memory.CUDAPluggableAllocator = pluggable
    torch.cuda.device = torch.cuda.use_mem_pool = lambda *_: contextlib.nullcontext()
    torch.cuda.is_initialized = lambda: False
    client, library = rdmareg.connect(), ctypes.CDLL("libcuda.so.1")

    def read(memory):
        rdmareg.gpu.copy(landing := bytearray(len(memory)), memory)
        return landing"""


def test_only_what_lies_outside_the_draft_is_copied(daemon, client):
    with client.draft("model", 1001) as draft:
        room = np.frombuffer(draft.memory, np.uint8)
        room[:] = np.arange(len(room)) % 251
        state = {"words": room[260:300].view(np.int32), "outside": np.arange(5), "none": room[:0],
                 "last": room[990:], "tied": room[990:], "gaps": room[:9:2]}
        with refused("invalid", "not a tensor"):
            draft.commit({**state, "mistake": 1})
        with refused("not_found"):
            client.attach("model")
        published = draft.commit(state)
        with refused("invalid", "has been committed"):
            draft.commit(state)
    for key in ("words", "last", "tied"):
        assert published[key].ctypes.data == state[key].ctypes.data
    assert_equal(client.attach("model"), state)
    assert [part.length for part in published.info.parts[:2]] == [1024, 3 * 256]


def test_leaving_the_block_frees_the_name(daemon, client):
    with pytest.raises(ZeroDivisionError), client.draft("model", 16) as draft:
        (memory := draft.memory)[:2] = b"ok"
        with refused("unsupported", "only on a GPU"), draft.pool():
            pass
        1 / 0
    assert not listed(daemon) and memory[:2] == b"ok"


@no_real_gpu
def test_the_pool_allocates_in_the_draft_and_its_segments_keep_the_memory(daemon, spawn):
    worker = spawn(daemon, stand_in("cuda"))
    worker.run(START)
    assert worker.run("""
        draft = client.draft("model", 6 << 20, gpu=0)
        start = draft.memory.pointer
        with draft.pool():
            first = segment(2 << 20)
        outside = allocate(512, 0, None)
        with draft.pool():
            second = segment(2 << 20)
        first[:3], second[512:515] = b"one", b"two"
        first.pointer - start, outside, second.pointer - start""") == (0, None, 2 * MIB)
    with refused("exhausted", "needs 20.0 MiB more, .* 2.0 MiB free of 6.0 MiB; make a larger"):
        worker.run("with draft.pool(): segment(20 << 20)")
    with refused("busy", "leave its"):
        worker.run("with draft.pool(): draft.commit({})")

    assert worker.run("""
        copied = library.standin_count(b"bytes copied")
        draft.commit({"a": first[:3], "b": second[512:515]}).release()
        library.standin_count(b"bytes copied") - copied, library.standin_count(b"Create")
        """) == (0, 1)
    with refused("invalid", "has been committed"):
        worker.run("with draft.pool(): pass")
    assert worker.run("read(first[:3])") == b"one"
    assert worker.run("""
        free(first.pointer, 2 << 20, 0, None)
        before = library.standin_count(b"Unmap")
        free(second.pointer, 2 << 20, 0, None)
        before, library.standin_count(b"Unmap")""") == (0, 1)
    assert worker.run("""
        list(map(read, client.attach("model", framework="bytes").values()))""") == [b"one", b"two"]
