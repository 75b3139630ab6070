from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .. import _native
from .._errors import Error
from .._gpu import order as _order
from .._transfer.peers import Remote

if TYPE_CHECKING:
    from .._objects.guard import Guard
    from .._objects.layout import Layout
    from .._objects.span import Span

_Self = TypeVar("_Self", bound="Lease")


class Segment(NamedTuple):
    """A run of a lease's bytes under one pair of keys. The address is not a pointer."""

    address: int
    length: int
    lkey: int
    rkey: int


class Lease:
    """A hold on registered memory. It ends with `release`, its `with` block or its last reference.

    It keeps the registered object alive. Dropping it does not wait for the daemon: the object then
    lives on until no peer can reach it.
    """

    _gpu: int | None = None  # The GPU that works on it, if no owner can name a stream.
    _guard: Guard | None = None

    def __init__(self, handle: _native.Lease, span: Span | None = None) -> None:
        self._handle = handle
        if span is None:
            self._length = handle.length
        else:
            self._length = span.length
            if span.guard:
                self._guard = span.guard
                span.guard.watch(self)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._handle.inherited:
            self.release()

    def __reduce__(self) -> Any:
        raise TypeError("a Lease cannot be copied or pickled; send a peer its address and keys")

    def __repr__(self) -> str:
        state = ", released" if self._handle.released else ""
        return f"<rdmareg.Lease of {self._length} bytes{state}>"

    def release(self) -> None:
        """Ends the lease, or raises "busy" while operations use it.

        After "timeout" or "device" a peer may still reach the memory, and another call fails too
        until the daemon has confirmed that it cannot. Otherwise a second call does nothing.
        """
        _native.release((self,))
        self._guard = None

    def check(self) -> None:
        """Raises "stale" or "revoked" unless the keys are live."""
        _native.lease_check(self._usable())

    @property
    def valid(self) -> bool:
        try:
            self.check()
        except Error:
            return False
        return True

    def segments(self, device: str | None = None) -> list[Segment]:
        """The keys on one NIC, which need not be named if the lease has only one."""
        return _native.lease_segments(self._usable(), device)

    def remote(self, device: str | None = None) -> Remote:
        """Describes it for peers. The NIC need not be named if the lease has only one."""
        return Remote(_native.remote_from_lease(self._usable(), device))

    @property
    def address(self) -> int:
        return _native.lease_address(self._usable())

    @property
    def lkey(self) -> int:
        return _native.lease_lkey(self._usable())

    @property
    def rkey(self) -> int:
        return _native.lease_rkey(self._usable())

    @property
    def length(self) -> int:
        return self._length

    @property
    def id(self) -> int:
        """As events and the operator know it. Leases served by the cache share one."""
        return _native.lease_id(self._handle)

    @property
    def epoch(self) -> int:
        return _native.lease_epoch(self._handle)

    @property
    def access(self) -> str:
        """The remote access that was granted."""
        return _native.lease_access(self._handle)

    @property
    def local_write(self) -> bool:
        return _native.lease_local_write(self._handle)

    @property
    def exact(self) -> bool:
        return _native.lease_exact(self._handle)

    @property
    def path(self) -> str:
        """One of "dmabuf", "memfd", "staged" and "in_place"."""
        return _native.lease_path(self._handle)

    @property
    def why(self) -> str:
        """Why the lease took that path."""
        return _native.lease_why(self._handle)

    @property
    def pointer(self) -> int | None:
        return _native.lease_pointer(self._handle)

    @property
    def regions(self) -> dict[str, int]:
        """The id of its region on each device. Leases that share a region show the same id."""
        return _native.lease_regions(self._handle)

    @property
    def devices(self) -> list[str]:
        return list(self.regions)

    @property
    def memory(self) -> memoryview:
        """The bytes, if the library mapped them. A view stays safe to use after release."""
        return _native.lease_memory(self._handle)[: self._length]

    @property
    def layout(self) -> Layout | None:
        """Where the registered object's elements lie in the lease."""
        return getattr(self._handle.owner, "layout", None)

    def sync(
        self,
        direction: str = "to_peer",
        offset: int = 0,
        length: Any = None,
        *,
        ranges: Iterable[tuple[int, int]] | None = None,
        pages: Any = None,
        stream: Any = None,
        event: Any = None,
        timeout: float | None = None,
    ) -> None:
        """Call this before a peer reads ("to_peer") and after it wrote ("from_peer").

        It waits for `event` and `stream` (by default the framework's current one; False for none),
        then copies into or out of the staging copy, if there is one, or makes writes visible to the
        GPU.

        On a staged lease this overwrites every byte that you name, and by default you name the
        whole lease. So "from_peer" replaces your own changes with the staging copy's old bytes
        wherever the peer did not write, and "to_peer" replaces whatever a peer has written and you
        have not yet synced. If only part has changed, name that part in one of these ways:

        offset, length: one range. No length means to the end.
        ranges: a list of (offset, length).
        pages, length: a list or array of offsets, and the length of every page or one for each.
        """
        if ranges is not None:
            if pages is not None or length is not None:
                raise Error("invalid", "`ranges` has its own lengths; give no `pages` or `length`")
            pages, length = _split(ranges)
        if pages is not None and (offset != 0 or length is None):
            raise Error("invalid", "`pages` needs a `length`, and a list takes no `offset`")
        handle = self._usable()
        if self._guard and self._guard.skips_sync(direction):
            return
        # These are only numbers, so `stream` and `event` must go on keeping their objects alive.
        order = _order.native([self], stream, event, timeout)
        if pages is None:
            _native.sync(handle, direction, offset, length, *order, timeout)
        else:
            _native.sync_ranges(handle, direction, pages, length, *order, timeout)

    def _usable(self) -> _native.Lease:
        """The handle, for a call that uses the memory or hands out its keys."""
        if self._guard:
            self._guard.check()
        return self._handle

    def _invalidate(self) -> None:
        """The memory is being freed, so the library must copy nothing more to it or from it."""
        with contextlib.suppress(Error):  # It has been released, or is the parent process's.
            _native.lease_invalidate(self._handle)


def _split(ranges: Iterable[tuple[int, int]]) -> tuple[list[int], list[int]]:
    try:
        pairs = list(ranges)
        return [offset for offset, _ in pairs], [length for _, length in pairs]
    except (TypeError, ValueError):
        raise Error("invalid", "`ranges` must be a list of (offset, length)") from None


def release(leases: Iterable[Lease]) -> None:
    """Releases many leases in few round trips. Raises the first failure, having tried all."""
    leases = tuple(leases)
    try:
        _native.release(leases)
    finally:
        for lease in leases:
            if isinstance(lease, Lease) and lease._handle.released:
                lease._guard = None
