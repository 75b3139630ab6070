"""Named buffers: the C ABI of names.h as Python objects."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Union

from .._gpu import topology as _gpu_topology
from .._gpu import order as _order
from .._errors import Error
from .._gpu.memory import Memory
from .._memory.lease import Lease, _MemoryHold, borrow
from .._native import Sized, checked, declare, decode, encode, unsigned
from .._memory.options import access_letters, register_options
from .._transfer.peers import as_bytes
from .._objects.span import span_of

if TYPE_CHECKING:
    from .._client import Client

# A GPU's number in this process or its UUID. None is host memory.
Gpu = Union[int, str, None]

_KINDS = {1: "host", 2: "gpu", 3: "ipc"}
_REPLACE, _RELAXED_ORDERING = 1, 2
_WRITABLE = 1
_WAIT_SLICE = 1.0  # Seconds in one call, during which Python cannot handle a signal.


@dataclass(frozen=True)
class NamePart:
    length: int
    kind: str  # "host", "gpu" or "ipc".
    gpu: str | None  # Its UUID.


@dataclass(frozen=True)
class NameInfo:
    """One version of a name. Times are in seconds."""

    name: str
    version: int  # Rises with each replacement.
    metadata: bytes
    access: str
    parts: tuple[NamePart, ...]
    devices: tuple[str, ...]
    endpoints: tuple[int, ...]  # The ids of those kept with it.
    leases: int
    ttl: float  # As granted.
    age: float
    expires_in: float | None  # None while it has leases.
    stored: bool  # It survives a restart of the daemon.

    @property
    def length(self) -> int:
        return sum(part.length for part in self.parts)


class _Part(ctypes.Structure):
    _fields_ = [("length", c_uint64), ("gpu", c_char_p), ("kind", c_uint32)]

    def unpack(self) -> NamePart:
        return NamePart(self.length, _KINDS.get(self.kind, "unknown"), decode(self.gpu) or None)


class NativeInfo(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("version", c_uint64),
        ("metadata", c_void_p),
        ("metadata_length", c_size_t),
        ("ttl_ms", c_uint64),
        ("age_ms", c_uint64),
        ("expires_in_ms", c_uint64),
        ("leases", c_uint64),
        ("access", c_uint32),
        ("stored", c_uint32),
        ("parts", POINTER(POINTER(_Part))),
        ("part_count", c_size_t),
        ("devices", POINTER(c_char_p)),
        ("device_count", c_size_t),
        ("endpoints", POINTER(c_uint64)),
        ("endpoint_count", c_size_t),
    ]

    def unpack(self) -> NameInfo:
        return NameInfo(
            name=decode(self.name),
            version=self.version,
            metadata=ctypes.string_at(self.metadata, self.metadata_length),
            access=access_letters(self.access),
            parts=tuple(part.contents.unpack() for part in self.parts[: self.part_count]),
            devices=tuple(map(decode, self.devices[: self.device_count])),
            endpoints=tuple(self.endpoints[: self.endpoint_count]),
            leases=self.leases,
            ttl=self.ttl_ms / 1000,
            age=self.age_ms / 1000,
            expires_in=None if self.leases else self.expires_in_ms / 1000,
            stored=bool(self.stored),
        )


class _Listing(ctypes.Structure):
    _fields_ = [("names", POINTER(POINTER(NativeInfo))), ("count", c_size_t)]


class NameOptions(Sized):
    _fields_ = [
        ("access", c_uint32),
        ("flags", c_uint32),
        ("gpu", c_char_p),
        ("metadata", c_char_p),
        ("metadata_length", c_size_t),
        ("ttl_ms", c_uint64),
        ("devices", POINTER(c_char_p)),
        ("device_count", c_size_t),
    ]


class _CommitOptions(Sized):
    _fields_ = [
        ("stream", c_void_p),
        ("event", c_void_p),
        ("timeout_ms", c_uint32),
        ("reserved", c_uint32),
    ]


class _OpenOptions(Sized):
    _fields_ = [
        ("flags", c_uint32),
        ("wait_ms", c_uint32),
        ("gpu", c_char_p),
        ("version", c_uint64),
        ("part", c_uint32),
        ("reserved", c_uint32),
    ]


_OUT = POINTER(c_void_p)
_create = checked("name_create", c_void_p, c_char_p, c_size_t, POINTER(NameOptions), _OUT)
_add_part = checked("name_add_part", c_void_p, c_size_t, c_char_p, _OUT)
_commit = checked("name_commit", c_void_p, POINTER(_CommitOptions))
_share = checked("name_share", c_void_p, c_char_p, c_void_p, c_size_t, POINTER(NameOptions), _OUT)
_open = checked("name_open", c_void_p, c_char_p, POINTER(_OpenOptions), _OUT)
_hold_memory = checked("name_hold_memory", c_void_p, _OUT)
_name_of = checked("name_of", c_void_p, POINTER(POINTER(NativeInfo)), POINTER(c_uint32))
_list = checked("name_list", c_void_p, c_char_p, POINTER(POINTER(_Listing)))
_free_listing = declare("name_listing_free", None, POINTER(_Listing))


def encode_name(name: str) -> bytes | None:
    if not isinstance(name, str):
        raise Error("invalid", f"a name is a str, not a {type(name).__name__}")
    return encode(name.encode(errors="replace").decode(), "the name")


def _uuid(gpu: Gpu) -> bytes | None:
    if gpu is None or isinstance(gpu, str):
        return encode(gpu, "the GPU's UUID")
    return _gpu_topology.info(gpu).uuid.encode()


def _seconds(value: float, what: str) -> float:
    if isinstance(value, str) or not value >= 0:
        raise Error("invalid", f"{what} is {value!r}; it must be a number of seconds")
    return value


def name_options(
    access: str,
    *,
    ttl: float | None = None,
    metadata: bytes = b"",
    replace: bool = False,
    gpu: Gpu = None,
    devices: str | Sequence[str] | None = None,
    relaxed: bool = False,
) -> NameOptions:
    keys = register_options(access, devices=devices)
    blob = as_bytes(metadata, "the metadata")
    return NameOptions(
        access=keys.access,
        flags=(_REPLACE if replace else 0) | (_RELAXED_ORDERING if relaxed else 0),
        gpu=_uuid(gpu),
        metadata=blob,
        metadata_length=len(blob),
        ttl_ms=0 if ttl is None else max(math.ceil(min(_seconds(ttl, "ttl") * 1000, 2**63)), 1),
        devices=keys.devices,
        device_count=keys.device_count,
    )


class NamedLease(Lease):
    """A lease on one part of a name. `info` is the name as it was when the lease was granted."""

    def __init__(self, client: Client, handle: c_void_p, owner: Any = None) -> None:
        super().__init__(client, handle.value or 0, owner)
        info, part = POINTER(NativeInfo)(), c_uint32()
        _name_of(handle, info, part)
        self.info = info.contents.unpack()
        self.part = part.value
        self.name = self.info.name
        self.version = self.info.version
        self.metadata = self.info.metadata
        self.gpu = self.info.parts[self.part].gpu
        if self.gpu is not None and owner is None:
            self._gpu = _order.gpu_at(self.pointer or 0)

    def __repr__(self) -> str:
        return f"<rdmareg.NamedLease on {self.name!r}, part {self.part}, of {self.length} bytes>"

    @property
    def memory(self) -> Any:
        """A memoryview, or on a GPU a `gpu.Memory`. Either stays safe to use after release."""
        if self.gpu is None:
            return super().memory
        hold = _MemoryHold()
        with borrow(self) as (handle,):
            _hold_memory(handle, byref(hold))
            return Memory(self.pointer or 0, self.length, (hold, self._owner))

    def add_part(self, size: int, gpu: Gpu = None) -> NamedLease:
        """Allocates another buffer, which the commit publishes together with this one."""
        handle = c_void_p()
        with borrow(self) as (draft,):
            _add_part(draft, unsigned(size, "the size"), _uuid(gpu), handle)
        return NamedLease(self._client, handle)

    def commit(self, stream: Any = None, event: Any = None, timeout: float | None = None) -> None:
        """Waits for the GPU work that fills this part, then lets others open the name.

        With no stream or event, that is the work on PyTorch's or CuPy's current stream, and on the
        default one.
        """
        options = _CommitOptions(timeout_ms=_order.milliseconds(timeout))
        if stream is not None or event is not None:
            options.stream, options.event = _order.native([], stream, event, timeout)
        elif self.gpu is not None:
            for current in _order.framework_streams(_gpu_topology.find(self.gpu)):
                self.sync(stream=current, timeout=timeout)
        with borrow(self) as (draft,):
            _commit(draft, options)


def create(client: Client, name: str, size: int, options: NameOptions) -> NamedLease:
    handle = c_void_p()
    _create(client._handle, encode_name(name), unsigned(size, "the size"), options, handle)
    return NamedLease(client, handle)


def share(client: Client, name: str, memory: object, options: NameOptions) -> NamedLease:
    span = span_of(memory, remote_write=True)
    if stream := _order.current_stream([span]):
        _order.wait_for(span, stream)
    handle = c_void_p()
    _share(client._handle, encode_name(name), span.pointer, span.length, options, handle)
    return NamedLease(client, handle, span)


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
    options = _OpenOptions(
        flags=_WRITABLE if writable else 0,
        gpu=_uuid(gpu),
        version=unsigned(version or 0, "the version"),
        part=unsigned(part, "the part", 32),
    )
    handle = c_void_p()
    deadline = time.monotonic() + _seconds(wait, "wait")
    while True:
        left = max(deadline - time.monotonic(), 0.001) if wait else 0
        options.wait_ms = math.ceil(min(left, _WAIT_SLICE) * 1000)
        try:
            _open(client._handle, encode_name(name), options, handle)
            return NamedLease(client, handle)
        except Error as error:
            if error.reason != "timeout" or left <= _WAIT_SLICE:
                raise


def list_names(client: Client, prefix: str) -> list[NameInfo]:
    listing = POINTER(_Listing)()
    _list(client._handle, encode_name(prefix), listing)
    try:
        return [info.contents.unpack() for info in listing.contents.names[: listing.contents.count]]
    finally:
        _free_listing(listing)
