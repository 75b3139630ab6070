"""Named buffers: what is known of them, and leases on their parts."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Union

from .. import _native
from .._gpu import order as _order
from .._gpu.memory import Memory
from .._memory.lease import Lease
from .._objects.span import Span, span_of
from .lock import Lockable

if TYPE_CHECKING:
    from .._client import Client

# A GPU's number in this process or its UUID. None is host memory.
Gpu = Union[int, str, None]


@dataclass(frozen=True)
class NamePart:
    length: int
    kind: str  # "host", "gpu" or "ipc".
    gpu: str | None  # Its UUID.


@dataclass(frozen=True)
class NameInfo:
    """One version of a name. Times are in seconds."""

    name: str
    version: int  # Rises with each replacement and update. A pull takes its source's.
    metadata: bytes
    access: str
    parts: tuple[NamePart, ...]
    devices: tuple[str, ...]
    endpoints: tuple[int, ...]  # The ids of those kept with it.
    leases: int
    ttl: float  # As granted. It may be infinite.
    age: float
    expires_in: float | None  # None while it has leases or is held.
    stored: bool  # It survives a restart of the daemon.
    instance: int = 0  # Stands for the memory: a replacement changes it, and an update does not.
    state: str = "whole"  # Or "updating", or "incomplete" after an update has failed.

    @property
    def length(self) -> int:
        return sum(part.length for part in self.parts)


def _uuid(gpu: Gpu) -> str | None:
    return gpu if gpu is None or isinstance(gpu, str) else _native.gpu_info(gpu).uuid


def name_options(
    access: str,
    *,
    ttl: float | None = None,
    metadata: bytes = b"",
    replace: bool = False,
    gpu: Gpu = None,
    devices: str | Sequence[str] | None = None,
    relaxed: bool = False,
) -> _native._NameOptions:
    return access, ttl, metadata, replace, _uuid(gpu), devices, relaxed


class NamedLease(Lease, Lockable):
    """A lease on one part of a name. `info` is the name as it was when the lease was granted."""

    _hold: _native.Hold | None = None  # A model's.

    def __init__(self, handle: _native.Lease, span: Span | None = None) -> None:
        super().__init__(handle, span)
        self.info, self.part = _native.name_of(handle)
        self.name = self.info.name
        self.version = self.info.version
        self.metadata = self.info.metadata
        self.gpu = self.info.parts[self.part].gpu
        if self.gpu is not None and span is None:
            self._gpu = _order.gpu_at(self.pointer or 0)

    def __repr__(self) -> str:
        return f"<rdmareg.NamedLease on {self.name!r}, part {self.part}, of {self.length} bytes>"

    def _leases_to_lock(self) -> Sequence[NamedLease]:
        return [self]

    @property
    def memory(self) -> Any:
        """A memoryview, or on a GPU a `gpu.Memory`. Either stays safe to use after release."""
        if self.gpu is None:
            return super().memory
        hold = _native.name_hold_memory(self._usable())
        return Memory(self.pointer or 0, self.length, (hold, self._handle.owner))

    def add_part(self, size: int, gpu: Gpu = None) -> NamedLease:
        """Allocates another buffer, which the commit publishes together with this one."""
        return NamedLease(_native.name_add_part(self._handle, size, _uuid(gpu)))

    def commit(self, stream: Any = None, event: Any = None, timeout: float | None = None) -> None:
        """Waits for the GPU work that fills this part, then lets others open the name.

        With no stream or event, that is the work on PyTorch's or CuPy's current stream, and on the
        default one.
        """
        order: tuple[int | None, int | None] = None, None
        if stream is not None or event is not None:
            order = _order.native([], stream, event, timeout)
        elif self.gpu is not None:
            for current in _order.framework_streams(_native.gpu_find(self.gpu)):
                self.sync(stream=current, timeout=timeout)
        _native.name_commit(self._usable(), *order, timeout)


def create(client: Client, name: str, size: int, options: _native._NameOptions) -> NamedLease:
    lease = NamedLease(_native.name_create(client._handle, name, size, options))
    return checked_ttl(lease, options)


def checked_ttl(lease: NamedLease, options: _native._NameOptions) -> NamedLease:
    """Warns if the name was granted less time than the options asked for."""
    asked, granted = options[1], lease.info.ttl
    if asked is not None and asked - granted > 0.001:
        warnings.warn(f"{lease.name} will outlive its last holder by {granted:g} s, not {asked} s; "
                      "ask the operator to raise max_name_ttl", RuntimeWarning, stacklevel=4)
    return lease


def share(client: Client, name: str, memory: object, options: _native._NameOptions) -> NamedLease:
    span = span_of(memory, remote_write=True)
    if stream := _order.current_stream([span]):
        _order.wait_for(span, stream)
    handle = _native.name_share(client._handle, name, span.pointer, span.length, options, span)
    return NamedLease(handle, span)


def open_part(
    client: Client,
    name: str,
    *,
    wait: float = 0,
    writable: bool = False,
    gpu: Gpu = None,
    version: int | None = None,
    part: int = 0,
) -> NamedLease:
    handle = _native.name_open(client._handle, name, wait, writable, _uuid(gpu), version, part)
    return NamedLease(handle)
