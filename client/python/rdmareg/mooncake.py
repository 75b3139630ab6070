"""The Python interface of Mooncake's Transfer Engine, on top of peers. Both ends must be ours.

Each registered buffer is an offer whose name holds its address and length, which is how a caller's
raw pointer into a peer finds its remote. Failures are logged, and returned as Mooncake's codes.
"""

from __future__ import annotations

import bisect
import ctypes
import enum
import functools
import itertools
import json
import logging
import os
import re
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Callable, Generic, TypeVar, cast

from . import _native
from ._client import Client, connect
from ._errors import Error
from ._memory.lease import Lease, release
from ._peers.peer import Peer, Transfer
from ._peers.server import Server
from ._transfer.operations import Pages
from ._transfer.peers import Remote

__all__ = ["TransferEngine", "TransferNotify", "TransferOpcode"]

_FAILED, _NOT_REGISTERED, _OVERLAPPED = -1, -3, -7
_OFFER = re.compile("mooncake/([0-9a-f]+)/([0-9a-f]+)")
_BYTES_PER_SECOND = 10**9  # A transfer's time limit grows at this rate.
_FOR_EVER = 1e9  # Seconds.

_log = logging.getLogger(__name__)
_Value = TypeVar("_Value")
_Method = TypeVar("_Method", bound=Callable[..., Any])


class TransferOpcode(enum.IntEnum):
    Read = 0
    Write = 1


@dataclass
class TransferNotify:
    name: str = ""
    msg: str = ""


class _Buffers(Generic[_Value]):
    """Ranges of addresses that do not overlap, as (start, length, value). Immutable."""

    def __init__(self, buffers: Iterable[tuple[int, int, _Value]] = ()) -> None:
        self.all = sorted(buffers, key=lambda buffer: buffer[0])
        self._starts = [start for start, _, _ in self.all]

    def find(self, address: int, length: int, whose: str) -> tuple[_Value, int]:
        """The value of the one that has these bytes, and their offset in it."""
        if index := bisect.bisect_right(self._starts, address):
            start, size, value = self.all[index - 1]
            if address + length <= start + size:
                return value, address - start
        raise Error("not_found", f"{length} bytes at {address:#x} are not within a buffer that "
                    f"{whose} has registered")


class _Target:
    """Another engine, and what is known of its buffers."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.buffers: _Buffers[str] = _Buffers()
        self.remote: Callable[[str], Remote] = peer.lookup

    def refresh(self) -> None:
        self.remote = functools.lru_cache(maxsize=None)(self.peer.lookup)
        names = filter(None, map(_OFFER.fullmatch, self.peer.offers()))
        self.buffers = _Buffers((int(name[1], 16), int(name[2], 16), name[0]) for name in names)


@dataclass
class _Batch:
    start: Callable[[bool], Transfer]  # With true, it first forgets what it knew of the target.
    seconds: float
    transfer: Transfer

    def wait(self) -> None:
        """Whatever the outcome, the transfer no longer uses the memory on return."""
        try:
            self._finish()
        except Error as error:
            if error.reason != "stale":
                raise
            self.transfer = self.start(True)  # The buffer may have been registered anew.
            self._finish()

    def _finish(self) -> None:
        try:
            self.transfer.wait(self.seconds)
        finally:
            if not self.transfer.done:
                self.transfer.cancel()
                self.transfer.wait(_FOR_EVER)


def _on_failure(result: object) -> Callable[[_Method], _Method]:
    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                return method(*arguments, **keywords)
            except Error as error:
                _log.error("%s failed: %s", method.__name__, error)
                return result
        return cast(_Method, call)
    return decorate


def _offer_name(start: int, length: int) -> str:
    return f"mooncake/{start:x}/{length:x}"


def _host_port(text: str, port: int | None = None) -> str:
    """Engines write IPv6 hosts with and without brackets. With `port`, the text need have none."""
    host, _, given = text.rpartition(":")
    if port is not None and (not host or ":" in host and not host.endswith("]")):
        host = text
    host = host.strip("[]")
    return f"{f'[{host}]' if ':' in host else host}:{given if port is None else port}"


class TransferEngine:
    """Thread-safe. Its secret is the file that $RDMAREG_SECRET_FILE names."""

    TransferOpcode = TransferOpcode

    def __init__(self) -> None:
        self._session: tuple[Client, Server] | None = None
        self._devices: list[str] | None = None
        self._seconds = 30
        self._registering = threading.Lock()
        self._buffers: _Buffers[Lease] = _Buffers()
        self._targets: dict[str, _Target] = {}
        self._dialling: dict[str, threading.Lock] = {}
        self._batches: dict[int, _Batch] = {}
        self._batch_ids = itertools.count(1)

    @_on_failure(_FAILED)
    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str | None
    ) -> int:
        """Listens on a free port. The NICs in `device_name` are preferred to the others."""
        if metadata_server != "P2PHANDSHAKE":
            raise Error("unsupported", f"there is no metadata server such as {metadata_server!r}; "
                        "pass \"P2PHANDSHAKE\"")
        if protocol not in ("rdma", "tcp", ""):
            raise Error("unsupported", f"the protocol is {protocol!r}; pass \"rdma\" or \"tcp\"")
        if (seconds := os.environ.get("MC_TRANSFER_TIMEOUT", "").strip()).isdecimal():
            self._seconds = max(int(seconds), 5)
        client = connect()
        wanted = re.findall(r"[^,\s]+", device_name or "")
        known = [device.name for device in client.devices()]
        if unknown := [name for name in wanted if name not in known]:
            _log.warning("ignoring the NICs %s, since the daemon offers only %s", unknown, known)
        self._devices = [name for name in known if name in wanted] or None
        self._session = client, client.listen(_host_port(local_hostname, 0))
        return 0

    def initialize_ext(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str | None,
        metadata_type: str
    ) -> int:
        return self.initialize(local_hostname, metadata_server, protocol, device_name)

    @_on_failure(_FAILED)
    def get_rpc_port(self) -> int:
        return int(self._started()[1].address.rpartition(":")[2])

    @_on_failure(_FAILED)
    def send_probe(self, peer_server_name: str) -> int:
        self._target(peer_server_name).refresh()
        return 0

    # Memory

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        return self.batch_register_memory([buffer_addr], [capacity])

    @_on_failure(_FAILED)
    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """All of them or none. Memory that the NIC cannot reach is staged."""
        client = self._connected()
        if len(buffer_addresses) != len(capacities):
            raise Error("invalid", "the lists of addresses and capacities differ in length")
        added = [(int(start), int(size)) for start, size in zip(buffer_addresses, capacities)]
        # Only the offers have keys for peers, so these need no more than local write.
        options = _native.register_options("", {"local_write": True, "devices": self._devices})
        with self._registering:
            ranges = sorted(added + [buffer[:2] for buffer in self._buffers.all])
            for (start, size), (following, _) in zip(ranges, ranges[1:]):
                if following < start + size:
                    _log.error("the buffers at %#x and %#x overlap", start, following)
                    return _OVERLAPPED
            items = [(start, None, 0, size, options, None) for start, size in added]
            buffers = []
            for (start, size), result in zip(added, _native.register_batch(client._handle, items)):
                if isinstance(result, Error):
                    raise Error(result.reason, f"the buffer at {start:#x}: {result.message}")
                buffers.append((start, size, Lease(result)))
            self._add(buffers)
        return 0

    def unregister_memory(self, buffer_addr: int) -> int:
        return self.batch_unregister_memory([buffer_addr])

    @_on_failure(_FAILED)
    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        starts = set(map(int, buffer_addresses))
        with self._registering:
            found = [buffer for buffer in self._buffers.all if buffer[0] in starts]
            self._buffers = _Buffers(each for each in self._buffers.all if each[0] not in starts)
            self._remove(found)
        return 0 if len(found) == len(starts) else _NOT_REGISTERED

    @_on_failure(0)
    def allocate_managed_buffer(self, length: int) -> int:
        lease = self._connected().allocate(max(length, 1), devices=self._devices)
        start = lease.pointer or 0
        with self._registering:
            self._add([(start, lease.length, lease)])
        return start

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        return self.unregister_memory(buffer_addr)

    def write_bytes_to_buffer(self, dest_address: int, src: bytes | str, length: int) -> int:
        data = src.encode() if isinstance(src, str) else bytes(src)
        if not 0 <= length <= len(data):
            _log.error("write_bytes_to_buffer was given %d bytes, not %d", len(data), length)
            return _FAILED
        ctypes.memmove(dest_address, data, length)
        return 0

    def read_bytes_from_buffer(self, source_address: int, length: int) -> bytes:
        return bytes(_native.view(source_address, length, False, None)) if length else b""

    @_on_failure(0)
    def get_first_buffer_address(self, segment_name: str) -> int:
        target = self._target(segment_name)
        target.refresh()
        return target.buffers.all[0][0] if target.buffers.all else 0

    # Transfers. When one of the synchronous ones returns 0, the bytes are in place.

    def transfer_sync_write(
        self, target_hostname: str, buffer: int, peer_buffer_address: int, length: int,
        transport_hint: str = ""
    ) -> int:
        return self.transfer_sync(
            target_hostname, buffer, peer_buffer_address, length, TransferOpcode.Write)

    def transfer_sync_read(
        self, target_hostname: str, buffer: int, peer_buffer_address: int, length: int,
        transport_hint: str = ""
    ) -> int:
        return self.transfer_sync(
            target_hostname, buffer, peer_buffer_address, length, TransferOpcode.Read)

    def transfer_sync(
        self, target_hostname: str, buffer: int, peer_buffer_address: int, length: int,
        opcode: int, notify: TransferNotify | None = None, transport_hint: str = ""
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], opcode, notify)

    def batch_transfer_sync_write(
        self, target_hostname: str, buffers: Sequence[int], peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int], transport_hint: str = ""
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, buffers, peer_buffer_addresses, lengths, TransferOpcode.Write)

    def batch_transfer_sync_read(
        self, target_hostname: str, buffers: Sequence[int], peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int], transport_hint: str = ""
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, buffers, peer_buffer_addresses, lengths, TransferOpcode.Read)

    @_on_failure(_FAILED)
    def batch_transfer_sync(
        self, target_hostname: str, buffers: Sequence[int], peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int], opcode: int, notify: TransferNotify | None = None,
        transport_hint: str = ""
    ) -> int:
        lists = buffers, peer_buffer_addresses, lengths
        self._submit(target_hostname, *lists, opcode, notify).wait()
        return 0

    def batch_transfer_async_write(
        self, target_hostname: str, buffers: Sequence[int], peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int], transport_hint: str = ""
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, TransferOpcode.Write)

    def batch_transfer_async_read(
        self, target_hostname: str, buffers: Sequence[int], peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int], transport_hint: str = ""
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, TransferOpcode.Read)

    def transfer_submit_write(
        self, target_hostname: str, buffer: int, peer_buffer_address: int, length: int,
        transport_hint: str = ""
    ) -> int:
        return self.batch_transfer_async_write(
            target_hostname, [buffer], [peer_buffer_address], [length])

    @_on_failure(0)
    def batch_transfer_async(
        self, target_hostname: str, buffers: Sequence[int], peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int], opcode: int, transport_hint: str = ""
    ) -> int:
        """Returns the batch's id."""
        batch = self._submit(target_hostname, buffers, peer_buffer_addresses, lengths, opcode, None)
        self._batches[batch_id := next(self._batch_ids)] = batch
        return batch_id

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Waits for all of them."""
        return min([self._wait(batch_id) for batch_id in batch_ids], default=0)

    def transfer_check_status(self, batch_id: int) -> int:
        """0 while it is under way, and then 1 or -1."""
        if (batch := self._batches.get(batch_id)) and not batch.transfer.done:
            return 0
        return self._wait(batch_id) or 1

    @_on_failure(())
    def get_notifies(self) -> Sequence[TransferNotify]:
        handle = self._started()[1]._handle
        notices = iter(lambda: _native.server_take_notice(handle, 0), None)
        return [TransferNotify(*json.loads(notice.data)) for notice in notices if notice]

    def _started(self) -> tuple[Client, Server]:
        if self._session is None:
            raise Error("invalid", "the engine has not been initialized")
        return self._session

    def _connected(self) -> Client:
        """The library reconnects by itself after a restart, but may not have done so yet."""
        client = self._started()[0]
        try:
            client.epoch
        except Error as error:
            if error.reason != "unavailable":
                raise
            client.reconnect()
        return client

    def _add(self, buffers: list[tuple[int, int, Lease]]) -> None:
        for count, (start, size, lease) in enumerate(buffers):
            try:
                self._started()[1].offer(_offer_name(start, size), lease, "rw")
            except BaseException:
                self._remove(buffers[:count])
                raise
        self._buffers = _Buffers(self._buffers.all + buffers)

    def _remove(self, buffers: list[tuple[int, int, Lease]]) -> None:
        # The caller may free the memory next, even if something here fails.
        for _, _, lease in buffers:
            lease._invalidate()
        for start, size, _ in buffers:
            self._started()[1].withdraw(_offer_name(start, size))
        release(lease for _, _, lease in buffers)

    def _target(self, name: str) -> _Target:
        if name not in self._targets:
            with self._dialling.setdefault(name, threading.Lock()):
                if name not in self._targets:
                    self._targets[name] = _Target(self._started()[0].dial(_host_port(name)))
        return self._targets[name]

    def _submit(
        self, name: str, buffers: Sequence[int], peer_addresses: Sequence[int],
        lengths: Sequence[int], opcode: int, notify: TransferNotify | None
    ) -> _Batch:
        if not len(buffers) == len(peer_addresses) == len(lengths):
            raise Error("invalid", "the lists of buffers, addresses and lengths differ in length")
        pieces = [(int(here), int(there), int(length))
                  for here, there, length in zip(buffers, peer_addresses, lengths) if length]
        notice = json.dumps([notify.name, notify.msg]).encode() if notify else None
        target = self._target(name)

        def start(refresh: bool) -> Transfer:
            if refresh:
                target.refresh()
            lists: dict[tuple[Lease, str], Pages] = {}
            for here, there, length in pieces:
                lease, offset = self._buffers.find(here, length, "this engine")
                offer, remote_offset = target.buffers.find(there, length, name)
                if not (pages := lists.get((lease, offer))):
                    pages = lists[lease, offer] = Pages(lease, target.remote(offer), [], [], [])
                pages.local_offsets.append(offset)
                pages.remote_offsets.append(remote_offset)
                pages.length.append(length)
            peer = target.peer
            post = peer.write_pages if opcode == TransferOpcode.Write else peer.read_pages
            return post(lists.values(), notice)

        try:
            transfer = start(False)
        except Error as error:
            if error.reason not in ("not_found", "stale"):
                raise
            transfer = start(True)
        return _Batch(start, self._seconds + sum(lengths) / _BYTES_PER_SECOND, transfer)

    @_on_failure(_FAILED)
    def _wait(self, batch_id: int) -> int:
        if not (batch := self._batches.pop(batch_id, None)):
            raise Error("not_found", f"there is no batch {batch_id}, or it has been waited for")
        batch.wait()
        return 0
