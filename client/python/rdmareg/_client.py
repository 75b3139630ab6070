from __future__ import annotations

import atexit
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, overload

from . import _describe, _native
from ._errors import Error
from ._memory import register as _register
from ._memory.lease import Lease
from ._names.methods import NameMethods
from ._native import register_options
from ._peers.peer import Peer
from ._peers.server import Server
from ._transfer.endpoint import Endpoint
from ._transfer.queue import Queue

_Key = TypeVar("_Key")

# This spares the interpreter's shutdown a release for each lease that it collects.
atexit.register(_native.disconnect_at_exit)


@dataclass(frozen=True)
class Event:
    """Something that happened. `id` is that of the lease or endpoint concerned.

    For "name_changed", `message` is the name, and `id` its version, or 0 if none is whole.
    """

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


class Verbs(NamedTuple):
    """The addresses of a direct client's `struct ibv_context` and `struct ibv_pd`."""

    context: int
    pd: int


class Client(NameMethods):
    """A connection to the daemon, from `connect`. Thread-safe; all that it holds ends with it."""

    def __init__(self, handle: _native.Client) -> None:
        self._handle = handle

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Client cannot be copied or pickled; each process connects by itself")

    def close(self) -> None:
        """Releases everything. Leases turn stale, and later calls raise "unavailable".

        If it raises "timeout" or "device", the client is closed, but the daemon has not confirmed
        that the NIC has let go, so peers may still reach the memory.
        """
        _native.disconnect(self._handle)

    def reconnect(self) -> None:
        """Connects again if need be, and gives stale leases new keys. Revoked ones stay so."""
        _native.reconnect(self._handle)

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
        require_direct, force_staging, allow_staging: whether memory goes through a staging copy.
        """
        native = register_options(access, options)
        if isinstance(memory, _register.FdRange):
            return _register.descriptor(self._handle, memory, native)
        # Asking the abstract class is slow, and most objects can be told from a mapping sooner.
        if isinstance(memory, (list, tuple)) or (
            hasattr(memory, "keys") and isinstance(memory, Mapping)
        ):
            return _register.collection(self._handle, memory, native)
        return _register.one(self._handle, memory, native)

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
        native = register_options(access, {"exact": exact, "devices": devices, **options})
        return _register.descriptor(self._handle, _register.FdRange(fd, offset, length), native)

    def register_batch(
        self, items: Iterable[Any], access: str = "", **options: Any
    ) -> list[Lease | Error]:
        """Registers objects and FdRanges in few round trips, with a result for each."""
        return _register.batch(self._handle, items, register_options(access, options))

    def allocate(self, length: int, access: str = "", **options: Any) -> Lease:
        """Allocates and registers zeroed host memory: the lease's `memory`."""
        return Lease(_native.allocate(self._handle, length, register_options(access, options)))

    def lookup(self, memory: object, access: str = "", **options: Any) -> Lease | None:
        """What `register` would return if the cache has it, else None."""
        return _register.lookup(self._handle, memory, register_options(access, options))

    def listen(
        self, address: str, *, secret: str | bytes | None = None, tcp: bool = True,
        insecure: bool = False
    ) -> Server:
        """Listens for peers on "host:port". Port 0 takes a free one: see the server's `address`.

        secret: what a peer must know. By default, the file that $RDMAREG_SECRET_FILE names.
        tcp: whether bytes may go over TCP when there is no RDMA path.
        insecure: allow an address beyond loopback with no secret.
        """
        return Server(self._handle, _native.listen(
            self._handle, address, _encoded(secret), not tcp, insecure, 0, None
        ))

    def dial(
        self, address: str, *, secret: str | bytes | None = None, tcp: bool = True,
        queue_pairs: int = 1, retry: float | None = None
    ) -> Peer:
        """Connects to the server at "host:port". `secret` and `tcp` are as for `listen`.

        queue_pairs: how many to use for each pair of NICs.
        retry: for how many seconds to keep trying if no server answers. By default it tries once.
        """
        return Peer(self._handle, address, _native.dial(
            self._handle, address, _encoded(secret), not tcp, False, queue_pairs, retry
        ))

    def endpoint(
        self,
        device: str | None = None,
        *,
        near: Lease | None = None,
        transport: str = "rc",
        queue: Queue | None = None,
        **settings: Any,
    ) -> Endpoint:
        """Makes an endpoint, which takes receives at once and other operations once connected.

        device: a NIC's name, an IP address or a network interface.
        near: the device is to be one on which this lease has keys.
        transport: "rc" or "uc".
        queue: one to share. By default, a queue of its own.
        settings: port, gid_index, subnet, pkey, psn, mtu, traffic_class, service_level, hop_limit,
            ack_timeout_us, retries, rnr_delay_us, rnr_retries, send_entries, receive_entries and
            label.
        """
        handle = _native.endpoint_create(self._handle, device, near, transport, queue, settings)
        return Endpoint(self, handle, queue)

    def queue(self, entries: int = 0) -> Queue:
        """Makes a completion queue for endpoints to share."""
        return Queue(_native.queue_create(self._handle, entries))

    def verbs(self, device: str | None = None) -> Verbs:
        """In direct mode, this client's own context and protection domain on a device."""
        return _native.verbs(self._handle, device)

    def flush(self) -> None:
        """Drops what `keep` has retained."""
        _native.flush(self._handle)

    def statistics(self) -> Statistics:
        return _native.statistics(self._handle)

    @property
    def epoch(self) -> int:
        """Changes at each start of the daemon. Raises if the connection has ended."""
        return _native.epoch(self._handle)

    def describe(self, near: str | None = None) -> _describe.Description:
        """The daemon as this tenant sees it, with the devices nearest to a PCI address first."""
        return _native.describe(self._handle, near)

    def devices(self, near: str | None = None) -> list[_describe.Device]:
        return self.describe(near).devices

    def quota(self) -> dict[str, _describe.Usage]:
        """The tenant's use and limit of each resource."""
        return self.describe().quota

    def fileno(self) -> int:
        """A descriptor that polls readable when `process_events` has work."""
        return _native.event_fd(self._handle)

    def process_events(self) -> list[Event]:
        """Returns the pending events, without waiting for any."""
        return _native.process_events(self._handle)


def _encoded(secret: str | bytes | None) -> bytes | None:
    return os.fsencode(secret) if isinstance(secret, str) else secret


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
    return Client(_native.connect(directory, timeout, direct, keep_count, keep_bytes))
