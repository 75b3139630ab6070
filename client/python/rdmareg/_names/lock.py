"""Read and write locks, under which a name is updated in place."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import Error
from .._gpu import order as _order
from .._objects.span import DEFAULT_STREAM

if TYPE_CHECKING:
    from .buffers import NamedLease

# As in update.h.
_READ, _WRITE, _REWRITE = range(3)
_FINISHED, _UNCHANGED, _ABANDONED = range(3)
_MAX_METADATA = 4096


def _checked(metadata: bytes) -> bytes:
    """Finding out at the unlock would be too late."""
    metadata = _native.as_bytes(metadata, "the metadata")
    if len(metadata) > _MAX_METADATA:
        raise Error("invalid", f"the metadata has {len(metadata)} bytes, over the limit of "
                    f"{_MAX_METADATA}; put more than that in the buffer")
    return metadata


class NameLock:
    """A lock on all parts of a name, from `reading` or `updating`. Its `with` block unlocks it.

    If an exception ends a writer's block, the name is left incomplete.
    """

    def __init__(
        self, leases: Sequence[NamedLease], mode: int, metadata: bytes | None, **order: Any
    ) -> None:
        if not leases:
            raise Error("stale", "this model has been released")
        self._gpus = [lease._gpu for lease in leases]
        self._order = order
        self._new_metadata = metadata
        self._held = True
        self._handle = _native.name_lock(leases[0], mode, order["timeout"])

    def __enter__(self) -> NameLock:
        if not self._held:
            raise Error("stale", "this lock has ended; call `reading` or `updating` for each block")
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if self._handle.inherited:
            return
        try:
            if self._held and kind is None:
                self.unlock()
        finally:
            with contextlib.suppress(Error):  # The lock ends anyway, and the cause matters more.
                self.abandon()

    def __reduce__(self) -> Any:
        raise TypeError("a NameLock cannot be copied or pickled")

    @property
    def version(self) -> int:
        """The version that was in the memory. After an update, the one that it made."""
        return _native.lock_info(self._handle)[0]

    @property
    def metadata(self) -> bytes:
        """That of the version. A writer may set it, for the version that it is making."""
        new = self._new_metadata
        return _native.lock_info(self._handle)[1] if new is None else new

    @metadata.setter
    def metadata(self, value: bytes) -> None:
        self._new_metadata = _checked(value)

    def unlock(self) -> None:
        """Waits for the holder's GPU work and lets go. A writer thereby makes a new version.

        If it raises, the lock is still held. After a restart of the daemon, reconnect and repeat.
        """
        self._end(_FINISHED)

    def cancel(self) -> None:
        """For a writer that has written nothing: lets go, and leaves the name as it was."""
        self._end(_UNCHANGED)

    def abandon(self) -> None:
        """Lets go whatever happens. A writer leaves the name incomplete."""
        if not self._held:
            return
        try:
            self._end(_ABANDONED)
        finally:
            self._held = False
            _native.unlock(self._handle, _ABANDONED, None, None, None, 0)

    def _end(self, outcome: int) -> None:
        stream, event, timeout = (self._order[key] for key in ("stream", "event", "timeout"))
        given = stream is not None or event is not None
        # A stream that was given speaks for the first part's GPU.
        for gpu in set(self._gpus) - {self._gpus[0] if given else None}:
            if gpu is not None:
                for current in [*_order.framework_streams(gpu), DEFAULT_STREAM]:
                    _native.gpu_stream_wait(gpu, _order.stream_handle(current), timeout)
        order = _order.native([], stream, event, timeout)
        metadata = self._new_metadata if outcome == _FINISHED else None
        _native.unlock(self._handle, outcome, metadata, *order, timeout)
        self._held = False


class Lockable:
    """The locking methods of whatever has leases on a name."""

    def _leases_to_lock(self) -> Sequence[NamedLease]:
        raise NotImplementedError

    def reading(
        self, *, timeout: float | None = None, stream: Any = None, event: Any = None
    ) -> NameLock:
        """Takes the read lock, under which the memory holds one version whole.

        It raises "stale" if an update has failed. Unlocking waits for the framework's current
        stream, or for `stream` and `event`. The timeout is the client's by default.
        """
        leases = self._leases_to_lock()
        return NameLock(leases, _READ, None, stream=stream, event=event, timeout=timeout)

    def updating(
        self,
        metadata: bytes | None = None,
        *,
        rewrite: bool = False,
        timeout: float | None = None,
        stream: Any = None,
        event: Any = None,
    ) -> NameLock:
        """Takes the write lock. What is written before the unlock becomes a new version.

        metadata: that of the new version. By default it stays as it is.
        rewrite: a promise to write every byte, so that the name may be incomplete now.
        """
        metadata = None if metadata is None else _checked(metadata)
        leases, mode = self._leases_to_lock(), _REWRITE if rewrite else _WRITE
        return NameLock(leases, mode, metadata, stream=stream, event=event, timeout=timeout)
