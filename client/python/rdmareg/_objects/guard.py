"""Keeps a lease's transfers to the bytes that are its object's own.

A lease is a range of addresses. That range is not the object if the object is a view with gaps, or
if its framework has moved it since. PyTorch cannot be stopped from moving a storage, so we look
before each use of the lease and before incoming bytes are copied out of a staging buffer. Looking
cannot exclude another thread, so storage.py also reports the moves that can be intercepted.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Callable

from .._errors import Error
from . import storage as _storage
from .layout import Layout

if TYPE_CHECKING:
    from .._memory.lease import Lease


class Guard:
    """The checks of one lease. A dense object that cannot move needs none."""

    def __init__(
        self,
        layout: Layout,
        partial: bool,
        in_place: Callable[[], bool] | None = None,
        storage: Any = None,
        pin: Callable[[], object] | None = None,
    ) -> None:
        """`in_place` says whether the object still has its memory. `storage` is PyTorch's.

        For as long as what `pin` returns is kept, the framework cannot reuse that memory.
        """
        self._layout = layout
        self._in_place = in_place
        self._storage = storage
        self._pin = pin
        self._invalid = False
        self._lease: Callable[[], Lease | None] = lambda: None
        # Whether some bytes of the lease are not the object's, so that slices need `admit`.
        self.partial = partial

    def watch(self, lease: Lease) -> None:
        self._lease = weakref.ref(lease)
        if self._storage is not None:
            _storage.report_moves(self._storage, self)

    @property
    def moved(self) -> bool:
        return self._invalid or (self._in_place is not None and not self._in_place())

    def check(self) -> None:
        if self.moved:
            raise _stale()

    def admit(self, offset: int, length: int) -> None:
        """Refuses a slice of the lease that has bytes from outside the object."""
        if not length:
            return
        if offset + length > self._layout.length:
            raise Error("range", f"{length} bytes at offset {offset} leave a lease of "
                        f"{self._layout.length} bytes")
        run, axes = self._layout._runs()
        within = offset
        for step, size in reversed(axes):
            within -= min(within // step, size - 1) * step
        if within + length > run:
            raise Error(
                "invalid",
                f"the view has gaps, and the {length} bytes at offset {offset} include some; "
                f"transfer its runs of {run} bytes as pages, or register a contiguous copy",
            )

    def skips_sync(self, direction: str) -> bool:
        """An empty object has nothing to sync, and its placeholder is not its own."""
        return not self._layout.length and direction in ("to_peer", "from_peer")

    def invalidate(self) -> None:
        """Makes the lease stale for good. On return, no staging copy uses the memory."""
        self._invalid = True
        if lease := self._lease():
            lease._invalidate()

    def before_move(self) -> None:
        lease = self._lease()
        if lease and self._storage.is_cuda and self._path == "dmabuf":
            # The allocator will give this memory to another tensor, so the NIC must let go of it.
            try:
                lease.release()
            except Error as error:
                raise Error(error.reason, f"the storage is registered: {error.message}") from None
        self.invalidate()

    @functools.cached_property
    def _path(self) -> str | None:
        try:
            return lease.path if (lease := self._lease()) else None
        except Error:  # It has been released, or is the parent process's.
            return None


def _stale() -> Error:
    return Error(
        "stale",
        "the object's memory has been moved or freed since it was registered, as by share_memory_, "
        "resize_, set_ or an assignment to .data; release the lease and register the object again",
    )


class _Target:
    """Exists for as long as some operation is to bring bytes to the guard's object."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard


_staged_targets: weakref.WeakValueDictionary[Guard, _Target] = weakref.WeakValueDictionary()


class Arrival:
    """Kept by an operation that brings bytes in, until its completion has been taken."""

    def __init__(self, guards: set[Guard]) -> None:
        self._targets = [
            _staged_targets.setdefault(guard, _Target(guard))
            if guard._path == "staged" else _Target(guard)
            for guard in guards
        ]

    def check(self) -> Error | None:
        """Call it before taking the completion, to stop the copy, and after, for the outcome."""
        moved = [target.guard for target in self._targets if target.guard.moved]
        for guard in moved:
            guard.invalidate()
        return _stale() if moved else None


class Departure:
    """Kept by an operation for which the NIC reads GPU memory where it lies."""

    def __init__(self, guards: set[Guard]) -> None:
        self._pins = [guard._pin() for guard in guards if guard._pin]
        storages = (guard._storage for guard in guards if guard._storage is not None)
        self._addresses = [(storage, storage.data_ptr()) for storage in storages]

    def check(self) -> Error | None:
        """If a storage was freed meanwhile, the peer may have been sent another tensor."""
        freed = any(storage.data_ptr() != address for storage, address in self._addresses)
        return _stale() if freed else None


def follow(leases: Iterable[Lease], inbound: bool) -> Arrival | Departure | None:
    """What an operation on these leases must keep, and check when it ends."""
    guards = {guard for lease in leases if (guard := lease._guard) and guard._in_place}
    if inbound:
        return Arrival(guards) if guards else None
    # Outgoing bytes are staged before the post returns, and a lease holds a memfd's.
    guards = {guard for guard in guards if guard._path == "dmabuf"}
    return Departure(guards) if guards else None


def check_arrivals() -> None:
    """Call it before taking whichever completions there are."""
    for reference in _staged_targets.valuerefs():
        if (target := reference()) and target.guard.moved:
            target.guard.invalidate()
