from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, Structure, byref
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, Callable, TypeVar, overload

from . import _describe
from . import _direct
from ._transfer import endpoint as _endpoint
from ._transfer import queue as _queue
from ._memory import register as _register
from ._errors import Error
from ._memory.lease import Lease
from ._names.methods import NameMethods
from ._native import Sized, checked, declare, decode, encode
from ._memory.options import connect_options, register_options

_Key = TypeVar("_Key")

_DEFAULT_TIMEOUT = 30.0

_EVENT_KINDS = {
    1: "lease_revoked",
    2: "port_down",
    3: "port_up",
    4: "gid_changed",
    5: "device_added",
    6: "device_removed",
    7: "device_failed",
    8: "endpoint_failed",
    9: "events_lost",
    1000: "disconnected",
    1001: "reconnected",
}


@dataclass(frozen=True)
class Event:
    """Something that happened. `id` is that of the lease or endpoint concerned."""

    kind: str
    id: int
    device: str
    port: int
    message: str


@dataclass(frozen=True)
class Statistics:
    hits: int
    misses: int
    evictions: int
    registrations: int
    kept_count: int
    kept_bytes: int


class _Event(Structure):
    _fields_ = [
        ("kind", c_uint32),
        ("port", c_uint32),
        ("id", c_uint64),
        ("device", c_char_p),
        ("message", c_char_p),
    ]

    def unpack(self) -> Event:
        kind = _EVENT_KINDS.get(self.kind, "unknown")
        return Event(kind, self.id, decode(self.device), self.port, decode(self.message))


class _Statistics(Sized):
    _fields_ = [(name, c_uint64) for name in Statistics.__annotations__]


_EventHandler = CFUNCTYPE(None, POINTER(_Event), c_void_p)

_connect = checked("connect", c_void_p, POINTER(c_void_p))
_disconnect = declare("disconnect", None, c_void_p)
_close = declare("close", None, c_void_p)
_reconnect = checked("reconnect", c_void_p)
_epoch = checked("client_epoch", c_void_p, POINTER(c_uint64))
_flush = checked("flush", c_void_p)
_get_statistics = checked("get_statistics", c_void_p, POINTER(_Statistics))
_event_fd = checked("event_fd", c_void_p, POINTER(c_int))
_process_events = checked("process_events", c_void_p, _EventHandler, c_void_p)

_clients: weakref.WeakSet[Client] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Spares the interpreter's shutdown a round trip for each lease that it collects."""
    for client in list(_clients):
        client.close()


class Client(NameMethods):
    """A connection to the daemon, from `connect`. Thread-safe; all that it holds ends with it."""

    def __init__(self, handle: int, timeout: float | None = None) -> None:
        # Valid for this object's whole life, so that `close` cannot pull it from under a thread.
        self._handle = handle
        self._timeout = timeout or _DEFAULT_TIMEOUT
        _clients.add(self)

    def __del__(self, close: Callable[..., None] = _close) -> None:
        close(self._handle)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Client cannot be copied or pickled; each process connects by itself")

    def close(self) -> None:
        """Releases everything. Leases turn stale, and later calls raise "unavailable"."""
        _disconnect(self._handle)

    def reconnect(self) -> None:
        """Connects again if need be, and gives stale leases new keys. Revoked ones stay so."""
        _reconnect(self._handle)

    @overload
    def register(  # type: ignore[misc]
        self, memory: Mapping[_Key, Any], access: str = "", **options: Any
    ) -> dict[_Key, Lease]:
        ...

    @overload
    def register(  # type: ignore[misc]
        self, memory: list[Any] | tuple[Any, ...], access: str = "", **options: Any
    ) -> list[Lease]:
        ...

    @overload
    def register(self, memory: object, access: str = "", **options: Any) -> Lease:
        ...

    def register(self, memory: Any, access: str = "", **options: Any) -> Any:
        """Registers a tensor or buffer. A list or a mapping is one batch: all of it or none.

        access: remote access, any of "r", "w" and "a" (atomic).
        exact: whether the keys must reach no other bytes. By default, with "w" or "a".
        exclusive: a region of its own.
        relaxed: relaxed PCI ordering.
        keep: after release the registration stays cached, and its keys valid.
        local_write: by default, wherever the memory is writable.
        devices: the NICs' names. By default, the nearest one.
        label: shown to the operator.
        require_direct, force_staging, allow_staging: whether memory goes through a twin.
        """
        native = register_options(access, **options)
        if isinstance(memory, _register.FdRange):
            return _register.descriptor(self, memory, native)
        if isinstance(memory, (list, tuple, Mapping)):
            return _register.collection(self, memory, native)
        return _register.one(self, memory, native)

    def register_fd(
        self,
        fd: Any,
        offset: int = 0,
        length: int | None = None,
        access: str = "",
        *,
        exact: bool | None = None,
        devices: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Lease:
        """Registers a range of a dma-buf or sealed memfd, which the caller may then close."""
        native = register_options(access, exact=exact, devices=devices, **options)
        return _register.descriptor(self, _register.FdRange(fd, offset, length), native)

    def register_batch(
        self, items: Iterable[Any], access: str = "", **options: Any
    ) -> list[Lease | Error]:
        """Registers objects and FdRanges in few round trips, with a result for each."""
        return _register.batch(self, items, register_options(access, **options))

    def allocate(self, length: int, access: str = "", **options: Any) -> Lease:
        """Allocates and registers zeroed host memory: the lease's `memory`."""
        return _register.allocate(self, length, register_options(access, **options))

    def lookup(self, memory: object, access: str = "", **options: Any) -> Lease | None:
        """What `register` would return if the cache has it, else None."""
        return _register.lookup(self, memory, register_options(access, **options))

    def endpoint(
        self,
        device: str | None = None,
        *,
        near: Lease | None = None,
        transport: str = "rc",
        queue: _queue.Queue | None = None,
        **settings: Any,
    ) -> _endpoint.Endpoint:
        """Makes an endpoint, which takes receives at once and other operations once connected.

        device: a NIC's name, an IP address or a network interface.
        near: the device is to be one on which this lease has keys.
        transport: "rc" or "uc".
        queue: one to share. By default, a queue of its own.
        settings: port, gid_index, subnet, pkey, psn, mtu, traffic_class, service_level, hop_limit,
            ack_timeout_us, retries, rnr_delay_us, rnr_retries, send_entries, receive_entries and
            label.
        """
        return _endpoint.create(self, device, near, queue, transport=transport, **settings)

    def queue(self, entries: int = 0) -> _queue.Queue:
        """Makes a completion queue for endpoints to share."""
        return _queue.create(self, entries)

    def verbs(self, device: str | None = None) -> _direct.Verbs:
        """In direct mode, this client's own context and protection domain on a device."""
        return _direct.verbs(self._handle, device)

    def flush(self) -> None:
        """Drops what `keep` has retained."""
        _flush(self._handle)

    def statistics(self) -> Statistics:
        raw = _Statistics()
        _get_statistics(self._handle, byref(raw))
        return Statistics(*(getattr(raw, name) for name in Statistics.__annotations__))

    @property
    def epoch(self) -> int:
        """Changes at each start of the daemon. Raises if the connection has ended."""
        epoch = c_uint64()
        _epoch(self._handle, byref(epoch))
        return epoch.value

    def describe(self, near: str | None = None) -> _describe.Description:
        """The daemon as this tenant sees it, with the devices nearest to a PCI address first."""
        return _describe.describe(self._handle, encode(near, "the PCI address"))

    def devices(self, near: str | None = None) -> list[_describe.Device]:
        return self.describe(near).devices

    def quota(self) -> dict[str, _describe.Usage]:
        """The tenant's use and limit of each resource."""
        return self.describe().quota

    def fileno(self) -> int:
        """A descriptor that polls readable when `process_events` has work."""
        fd = c_int()
        _event_fd(self._handle, byref(fd))
        return fd.value

    def process_events(self) -> list[Event]:
        """Returns the pending events, without waiting for any."""
        events: list[Event] = []
        collect = _EventHandler(lambda event, _: events.append(event.contents.unpack()))
        try:
            _process_events(self._handle, collect, None)
        except Error:
            if not events:
                raise
        return events


def connect(
    directory: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = None,
    direct: bool = False,
    keep_count: int | None = None,
    keep_bytes: int | None = None,
) -> Client:
    """Connects to the daemon.

    directory: of its sockets. By default $RDMAREG_DIR, else /run/rdmareg/client.
    timeout: in seconds, for each call to the daemon. By default 30.
    direct: ask for a verbs context of this client's own.
    keep_count, keep_bytes: bounds on what `keep` retains. By default 4,096 and 16 GiB.
    """
    handle = c_void_p()
    _connect(byref(connect_options(directory, timeout, direct, keep_count, keep_bytes)), handle)
    return Client(handle.value or 0, timeout)
