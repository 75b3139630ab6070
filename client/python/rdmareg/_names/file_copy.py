"""Copies ranges of files into a part of a draft.

The part is cut into windows, which a few threads fill. Host memory is read into directly. For a
GPU each thread has a pinned buffer and a stream, so that one thread's copy overlaps the others'
reads.
"""

from __future__ import annotations

import collections
import contextlib
import queue
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Callable, NamedTuple

from .. import _native
from .._gpu import memory as _gpu_memory
from .buffers import NamedLease
from .checkpoint import File

if TYPE_CHECKING:
    from .._client import Client

THREADS = 8
WINDOW_BYTES = 4 << 20


class Read(NamedTuple):
    file: File
    position: int
    length: int
    offset: int  # In the part.


_Fill = Callable[[list[Read]], None]


def _windows(reads: Iterable[Read]) -> list[list[Read]]:
    windows = collections.defaultdict[int, list[Read]](list)
    for file, position, length, offset in reads:
        while length:
            number, skipped = divmod(offset, WINDOW_BYTES)
            step = min(length, WINDOW_BYTES - skipped)
            windows[number].append(Read(file, position, step, offset))
            position, length, offset = position + step, length - step, offset + step
    return list(windows.values())


def _read(window: list[Read], target: memoryview, start: int) -> None:
    """`target` stands for the part from `start` on."""
    for file, position, length, offset in window:
        file.read_into(target[offset - start:][:length], position)


@contextlib.contextmanager
def _to_host(part: NamedLease) -> Iterator[_Fill]:
    memory = part.memory
    yield lambda window: _read(window, memory, 0)


@contextlib.contextmanager
def _to_gpu(client: Client, part: NamedLease, gpu: int, threads: int) -> Iterator[_Fill]:
    memory, size = part.memory, min(WINDOW_BYTES, part.length)
    idle = queue.SimpleQueue[tuple[memoryview, _gpu_memory.Stream]]()

    def fill(window: list[Read]) -> None:
        start, end = window[0].offset, window[-1].offset + window[-1].length
        buffer, stream = idle.get()
        try:
            _read(window, buffer, start)
            source = _native.address_of(buffer)
            _native.gpu_copy(memory.pointer + start, source, end - start, stream.handle)
            stream.wait()
        finally:
            idle.put((buffer, stream))

    with _gpu_memory.allocate_pinned(client, threads * size, gpu=gpu)[0] as pinned:
        for thread in range(threads):
            idle.put((pinned.memory[thread * size:][:size], _gpu_memory.Stream(gpu)))
        yield fill


def copy_files(
    client: Client, part: NamedLease, reads: list[Read], report: Callable[[int, int], object]
) -> None:
    """`reads` are in the order of their offsets. Every byte is in place on return."""
    windows = _windows(reads)
    threads = max(min(THREADS, len(windows)), 1)
    done, total = 0, sum(read.length for read in reads)
    report(done, total)
    with (_to_host(part) if part.gpu is None
          else _to_gpu(client, part, _native.gpu_find(part.gpu), threads)) as fill:
        pool = ThreadPoolExecutor(threads, "rdmareg-load")
        try:
            for window, _ in zip(windows, pool.map(fill, windows)):
                done += sum(read.length for read in window)
                report(done, total)
        finally:
            pool.shutdown(cancel_futures=True)
