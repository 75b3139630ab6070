"""The host memory of a model, and how its tensors pass to another process.

To send a tensor through multiprocessing, PyTorch moves its storage to shared memory of its own,
which would take the sender's tensor out of the name. Ours is in a memfd already, so we send that.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import mmap
import os
import weakref
from typing import Any

from .. import _native
from .._errors import Error


class HostPart:
    """A mapping of a memfd. Its views and storages keep it, and `keep`, alive."""

    def __init__(self, memory: memoryview, keep: object = None) -> None:
        self._memory = memory
        self._keep = keep
        self._pid = os.getpid()
        self.pointer = _native.address_of(memory)
        self.read_only = memory.readonly

    def __len__(self) -> int:
        return len(self._memory)

    def view(self, offset: int, length: int) -> Any:
        """It claims to be writable, since PyTorch takes no other buffer."""
        return _native.view(self.pointer + offset, length, True, self)

    def storage(self, offset: int, length: int) -> Any:
        import torch

        _intercept_pickling()
        storage = torch.frombuffer(self.view(offset, length), dtype=torch.uint8).untyped_storage()
        storage._rdmareg_origin = self, offset
        storage.share_memory_ = functools.partial(self._share_memory, weakref.ref(storage))
        return storage

    def _share_memory(self, storage: weakref.ref[Any]) -> Any:
        if not self.read_only:
            # Doing nothing would be wrong too, since a forked child's writes to it are private.
            raise Error("unsupported", "share_memory_ would take the tensor out of its name; pass "
                        "it to a spawned process as it is, attach there, or share its clone()")
        return storage()

    @functools.cached_property
    def _file(self) -> tuple[int, int] | None:
        """A descriptor of the memfd and our offset in it, unless this process has none left."""
        with open("/proc/thread-self/maps") as maps:
            for bounds, _, offset, device, inode, *_ in map(str.split, maps):
                start, end = (int(bound, 16) for bound in bounds.split("-"))
                if start <= self.pointer < end:
                    break
        identity = os.makedev(*(int(number, 16) for number in device.split(":"))), int(inode)

        def fits(fd: int) -> bool:
            status, mode = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            same = (status.st_dev, status.st_ino) == identity
            return same and (self.read_only or mode == os.O_RDWR)

        for number in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if fits(number):
                    weakref.finalize(self, os.close, fd := os.dup(number))
                    if fits(fd):  # Another thread may have closed it and opened something else.
                        return fd, int(offset, 16) + self.pointer - start
        return None

    def __reduce__(self) -> Any:
        from multiprocessing.reduction import DupFd

        assert self._file
        return _map, (DupFd(self._file[0]), self._file[1], len(self), self.read_only)


def _map(descriptor: Any, offset: int, length: int, read_only: bool) -> HostPart:
    fd, skipped = descriptor.detach(), offset % mmap.PAGESIZE
    try:
        access = mmap.ACCESS_READ if read_only else mmap.ACCESS_WRITE
        mapping = mmap.mmap(fd, skipped + length, access=access, offset=offset - skipped)
    finally:
        os.close(fd)
    return HostPart(memoryview(mapping)[skipped:])


def _reduce_storage(storage: Any) -> Any:
    from torch.multiprocessing.reductions import reduce_storage

    part, offset = getattr(storage, "_rdmareg_origin", (None, 0))
    # A forked child's mapping is private, so there PyTorch may as well move the storage.
    if part is None or part._pid != os.getpid() or storage.data_ptr() != part.pointer + offset:
        return reduce_storage(storage)
    if part._file:
        return HostPart.storage, (part, offset, storage.nbytes())
    if part.read_only:
        return _storage_of, (bytearray(part.view(offset, storage.nbytes())),)
    raise Error("exhausted", "this process has closed the name's file descriptor for lack of room; "
                "raise `ulimit -n`, or attach in the other process")


def _storage_of(data: bytearray) -> Any:
    import torch

    return torch.frombuffer(data, dtype=torch.uint8).untyped_storage()


@functools.cache
def _intercept_pickling() -> None:
    from multiprocessing.reduction import ForkingPickler

    import torch

    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
