from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterable, Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, TypeVar

from .._gpu import order as _order
from .._errors import Error
from .._objects.guard import Guard
from .._objects.layout import Layout
from .._native import Sized, checked, declare, decode, encode
from .options import LOCAL_WRITE, access_letters

if TYPE_CHECKING:
    from .._client import Client
    from .._transfer.peers import Remote

_Self = TypeVar("_Self", bound="Lease")
_PATHS = {1: "dmabuf", 2: "memfd", 3: "staged", 4: "in_place"}


class Segment(NamedTuple):
    """A run of a lease's bytes under one pair of keys. The address is not a pointer."""

    address: int
    length: int
    lkey: int
    rkey: int


class _Segment(ctypes.Structure):
    _fields_ = [("address", c_uint64), ("length", c_uint64), ("lkey", c_uint32), ("rkey", c_uint32)]

    def unpack(self) -> Segment:
        return Segment(self.address, self.length, self.lkey, self.rkey)


class _Info(Sized):
    _fields_ = [
        ("length", c_uint64),
        ("pointer", c_void_p),
        ("epoch", c_uint64),
        ("id", c_uint64),
        ("why", c_char_p),
        ("path", c_uint32),
        ("access", c_uint32),
        ("exact", c_uint32),
        ("device_count", c_uint32),
    ]


_check = checked("lease_check", c_void_p)
_get_info = checked("lease_get_info", c_void_p, POINTER(_Info))
_device = checked("lease_device", c_void_p, c_size_t, POINTER(c_char_p), POINTER(c_uint64))
_segment = checked("lease_segment", c_void_p, c_char_p, POINTER(_Segment))
_segments = checked("lease_segments", c_void_p, c_char_p, c_void_p, c_size_t, POINTER(c_size_t))
_hold_memory = checked("hold_memory", c_void_p, POINTER(c_void_p), POINTER(c_int))
_free_hold = declare("memory_hold_free", None, c_void_p)
_release_batch = checked("release_batch", POINTER(c_void_p), c_size_t)
_invalidate = declare("lease_invalidate", None, c_void_p)
_release_deferred = declare("release_deferred", None, c_void_p)

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class _MemoryHold(c_void_p):
    def __del__(self, free: Callable[..., None] = _free_hold) -> None:
        free(self)


class Lease:
    """A hold on registered memory. It ends with `release`, its `with` block or its last reference.

    It keeps the registered object alive.
    """

    def __init__(self, client: Client, handle: int, owner: Any = None) -> None:
        self._handle = handle
        self._client = client
        self._owner = owner
        self._gpu: int | None = None  # The GPU that works on it, if no owner can name a stream.
        self._born = _forks
        self._mutex = threading.RLock()
        self._borrowers = 0
        self._length: int = getattr(owner, "length", self._info().length)
        self._guard: Guard | None = getattr(owner, "guard", None)
        if self._guard:
            self._guard.watch(self)

    def __del__(self, release: Callable[..., None] = _release_deferred) -> None:
        if self._handle:
            release(self._handle)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._born == _forks:
            self.release()

    def __reduce__(self) -> Any:
        raise TypeError("a Lease cannot be copied or pickled; send a peer its address and keys")

    def __repr__(self) -> str:
        return f"<rdmareg.Lease of {self._length} bytes{'' if self._handle else ', released'}>"

    def release(self) -> None:
        """Ends the lease, or raises "busy" while operations use it. A second call does nothing."""
        release([self])

    def check(self) -> None:
        """Raises "stale" or "revoked" unless the keys are live."""
        with self._lock():
            _check(self._usable())

    @property
    def valid(self) -> bool:
        try:
            self.check()
        except Error:
            return False
        return True

    def segments(self, device: str | None = None) -> list[Segment]:
        """The keys on one NIC, which need not be named if the lease has only one."""
        name = encode(device, "the device's name")
        count = c_size_t(1)
        while True:
            array = (_Segment * count.value)()
            with self._lock():
                _segments(self._usable(), name, array, len(array), byref(count))
            if count.value <= len(array):
                return [segment.unpack() for segment in array[: count.value]]

    def remote(self, device: str | None = None) -> Remote:
        """Describes it for peers. The NIC need not be named if the lease has only one."""
        from .._transfer.peers import Remote

        return Remote._of(self, device)

    @property
    def address(self) -> int:
        return self._only_segment().address

    @property
    def lkey(self) -> int:
        return self._only_segment().lkey

    @property
    def rkey(self) -> int:
        return self._only_segment().rkey

    @property
    def length(self) -> int:
        return self._length

    @property
    def id(self) -> int:
        """As events and the operator know it. Leases served by the cache share one."""
        return int(self._info().id)

    @property
    def epoch(self) -> int:
        return int(self._info().epoch)

    @property
    def access(self) -> str:
        """The remote access that was granted."""
        return access_letters(self._info().access)

    @property
    def local_write(self) -> bool:
        return bool(self._info().access & LOCAL_WRITE)

    @property
    def exact(self) -> bool:
        return bool(self._info().exact)

    @property
    def path(self) -> str:
        """One of "dmabuf", "memfd", "staged" and "in_place"."""
        return _PATHS.get(self._info().path, "unknown")

    @property
    def why(self) -> str:
        """Why the lease took that path."""
        with self._lock():
            return decode(self._info().why)

    @property
    def pointer(self) -> int | None:
        return self._info().pointer or None

    @property
    def regions(self) -> dict[str, int]:
        """The id of its region on each device. Leases that share a region show the same id."""
        name, region = c_char_p(), c_uint64()
        regions = {}
        with self._lock():
            for index in range(self._info().device_count):
                _device(self._live(), index, byref(name), byref(region))
                regions[decode(name.value)] = region.value
        return regions

    @property
    def devices(self) -> list[str]:
        return list(self.regions)

    @property
    def memory(self) -> memoryview:
        """The bytes, if the library mapped them. A view stays safe to use after release."""
        hold, writable = _MemoryHold(), c_int()
        with self._lock():
            _hold_memory(self._live(), byref(hold), byref(writable))
            array: Any = (ctypes.c_ubyte * self._length).from_address(self._info().pointer)
        array.hold = hold
        view = memoryview(array).cast("B")
        return view if writable else view.toreadonly()

    @property
    def layout(self) -> Layout | None:
        """Where the registered object's elements lie in the lease."""
        return getattr(self._owner, "layout", None)

    def sync(
        self,
        direction: str = "to_peer",
        offset: int = 0,
        length: int | None = None,
        *,
        stream: Any = None,
        event: Any = None,
        timeout: float | None = None,
    ) -> None:
        """Call this before a peer reads ("to_peer") and after it wrote ("from_peer").

        It waits for `event` and `stream` (by default the framework's current one; False for none),
        then copies into or out of a staged lease's twin, or makes writes visible to the GPU.
        """
        with borrow(self) as (handle,):
            if self._guard and self._guard.skips_sync(direction):
                return
            order = _order.native([self], stream, event, timeout)
            _order.sync(handle, direction, offset, length, order, timeout)

    def _lock(self) -> threading.RLock:
        """Held around each use of the handle, so that no other thread frees it meanwhile."""
        # A thread that the child does not have may have held it at the fork.
        if self._born != _forks:
            raise Error("forked", "this lease belongs to the parent process; connect and register")
        return self._mutex

    def _live(self) -> int:
        if not self._handle:
            raise Error("stale", "this lease has been released")
        return self._handle

    def _usable(self) -> int:
        """The handle, for a call that uses the memory or hands out its keys."""
        if self._guard:
            self._guard.check()
        return self._live()

    def _invalidate(self) -> None:
        """The memory is being freed, so the library must copy nothing more to it or from it."""
        if self._born == _forks:
            with self._mutex:
                if self._handle:
                    _invalidate(self._handle)

    def _info(self) -> _Info:
        info = _Info()
        with self._lock():
            _get_info(self._live(), byref(info))
        return info

    def _only_segment(self) -> Segment:
        segment = _Segment()
        with self._lock():
            _segment(self._usable(), None, byref(segment))
        return segment.unpack()


@contextlib.contextmanager
def borrow(*leases: Lease) -> Iterator[list[int]]:
    """The C handles, for a call that may block. Meanwhile, releasing one of them raises "busy"."""
    handles: list[int] = []
    try:
        for lease in leases:
            with lease._lock():
                handles.append(lease._usable())
                lease._borrowers += 1
        yield handles
    finally:
        for lease in leases[: len(handles)]:
            with lease._mutex:
                lease._borrowers -= 1


def release(leases: Iterable[Lease]) -> None:
    """Releases many leases in few round trips. Raises the first failure, having tried all."""
    with contextlib.ExitStack() as locks:
        # A fixed order keeps two threads that release the same leases from deadlocking.
        ordered = sorted(set(leases), key=id)
        for lease in ordered:
            locks.enter_context(lease._lock())
        idle = [lease for lease in ordered if not lease._borrowers]
        handles = (c_void_p * len(idle))(*(lease._handle for lease in idle))
        try:
            _release_batch(handles, len(idle))
        finally:
            for lease, handle in zip(idle, handles):
                if not handle:
                    lease._handle = 0
                    lease._owner = lease._guard = None
        if len(idle) < len(ordered):
            raise Error("busy", "another thread is using the lease; release it after that call")
