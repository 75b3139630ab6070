from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import Error
from .._memory.lease import Lease
from .._native import MAX_NOTICE
from .operations import Local, Operation, Pages, Slice, admit, order_and_follow, slices_of
from .peers import Address, Remote
from .queue import Queue

if TYPE_CHECKING:
    from .._client import Client

_NOTICES_PER_LEASE = 64
_INBOUND = {_native.READ, _native.RECEIVE, _native.COMPARE_SWAP, _native.FETCH_ADD}


@dataclass(frozen=True)
class EndpointInfo:
    state: str  # "unconnected", "connected" or "failed".
    failure: Error | None
    port: int
    gid_index: int
    path_mtu: int
    max_gather: int  # Slices in a send or receive.
    max_message: int  # Bytes in one.
    send_entries: int
    receive_entries: int


class Endpoint:
    """A queue pair in the daemon, from `client.endpoint()`. Thread-safe.

    Each operation takes local memory: a lease, (lease, offset, length), a list of those, or None.
    It returns an Operation, and takes these options:

    tag: a number that its completion carries.
    signalled: if false, only a failure gives a completion. Post a signalled one now and then.
    solicited, fence: as in verbs.
    wait: if false, a full queue raises "busy". Otherwise the call waits, for up to `timeout`.
    lazy: a receive returns before the NIC has it.
    stream, event: the GPU work to wait for first. By default, the framework's current stream.
    """

    def __init__(self, client: Client, handle: _native.Endpoint, queue: Queue | None) -> None:
        self._handle = handle
        self._client = client
        self.queue = queue or Queue(handle.queue)
        self.id = handle.id
        self.device = handle.device
        self._free_notices: list[tuple[Lease, int, int]] = []

    def __enter__(self) -> Endpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("an Endpoint cannot be copied or pickled; send a peer its address")

    def __repr__(self) -> str:
        return f"<rdmareg.Endpoint {self.id} on {self.device}>"

    def close(self) -> None:
        """Ends the endpoint. Its operations complete as "flushed". A second call does nothing."""
        try:
            _native.endpoint_shut_down(self._handle)
        except Error as error:
            if error.reason != "forked":
                raise
        self._free_notices = []

    @property
    def address(self) -> Address:
        return Address._of(_native.endpoint_address(self._handle))

    def connect(self, peer: Address | bytes) -> None:
        """Both sides do this. An endpoint that is connected or has failed is reset first."""
        address = peer if isinstance(peer, Address) else Address.parse(peer)
        _native.endpoint_connect(self._handle, address._fields())

    def reset(self) -> None:
        """Flushes its operations and leaves it unconnected, ready for new receives."""
        _native.endpoint_reset(self._handle)

    def query(self) -> EndpointInfo:
        """Its state, why it has failed, and its limits."""
        return _native.endpoint_query(self._handle)

    def write(
        self, local: Local, remote: Remote | None, offset: int = 0, *,
        immediate: int | None = None, **options: Any
    ) -> Operation:
        """Writes to the peer's memory at `offset`. An `immediate` uses up one of its receives."""
        opcode = _native.WRITE if immediate is None else _native.WRITE_IMMEDIATE
        return self._post(opcode, local, options, remote, offset, immediate)

    def read(
        self, local: Local, remote: Remote | None, offset: int = 0, **options: Any
    ) -> Operation:
        return self._post(_native.READ, local, options, remote, offset)

    def send(self, local: Local, *, immediate: int | None = None, **options: Any) -> Operation:
        opcode = _native.SEND if immediate is None else _native.SEND_IMMEDIATE
        return self._post(opcode, local, options, immediate=immediate)

    def receive(self, local: Local, **options: Any) -> Operation:
        """Takes the peer's next send, notice or write with immediate."""
        return self._post(_native.RECEIVE, local, options)

    def compare_swap(
        self, local: Slice, remote: Remote, offset: int, expected: int, new: int, **options: Any
    ) -> Operation:
        """The 8 local bytes receive the old value."""
        return self._post(_native.COMPARE_SWAP, local, options, remote, offset, 0, expected, new)

    def fetch_add(
        self, local: Slice, remote: Remote, offset: int, amount: int, **options: Any
    ) -> Operation:
        """The 8 local bytes receive the old value. A negative amount subtracts."""
        operand = amount + (1 << 64) if -(1 << 63) <= amount < 0 else amount
        return self._post(_native.FETCH_ADD, local, options, remote, offset, 0, operand)

    def write_pages(
        self, lists: Pages | Iterable[Pages], notice: bytes | None = None, **options: Any
    ) -> Operation:
        """Writes lists of pages as one operation. The peer receives `notice` after all of them."""
        return self._transfer(_native.WRITE, lists, notice, options)

    def read_pages(
        self, lists: Pages | Iterable[Pages], notice: bytes | None = None, **options: Any
    ) -> Operation:
        return self._transfer(_native.READ, lists, notice, options)

    def receive_notice(self, **options: Any) -> Operation:
        """A receive of up to 4,096 bytes that needs no lease: see its completion's `notice`."""
        free = self._free_notices  # A completion puts its slice back here.
        local = self._free_notice(free)
        try:
            return self._post(_native.RECEIVE, local, options, free_slices=free)
        except Error as error:
            # After any other failure, the NIC may have had the receive and may still write there.
            if error.reason == "busy":
                free.append(local)
            raise

    def cancel(self, tag: int) -> None:
        """Cancels the operations with this tag, even one that another thread is still posting."""
        _native.cancel_tag(self._handle, tag)

    def _free_notice(self, free: list[tuple[Lease, int, int]]) -> tuple[Lease, int, int]:
        while True:
            try:
                local = free.pop()
            except IndexError:
                size = _NOTICES_PER_LEASE * MAX_NOTICE
                lease = self._client.allocate(size, devices=self.device, label="notices")
                free += [(lease, at, MAX_NOTICE) for at in range(MAX_NOTICE, size, MAX_NOTICE)]
                return lease, 0, MAX_NOTICE
            if local[0].valid:
                return local

    def _post(
        self, opcode: int, local: Local, options: dict[str, Any], remote: Remote | None = None,
        offset: int = 0, immediate: int | None = None, operand: int = 0, swap: int = 0,
        free_slices: list[tuple[Lease, int, int]] | None = None
    ) -> Operation:
        slices = slices_of(local)
        record = _native.post(
            self._handle, _prepare(opcode, slices, **options), slices, opcode, remote, offset,
            0 if immediate is None else immediate, operand, swap, free_slices
        )
        return Operation(self, record)

    def _transfer(self, opcode: int, lists: Any, notice: Any, options: dict[str, Any]) -> Operation:
        lists = [admit(pages) for pages in ([lists] if isinstance(lists, Pages) else lists)]
        prepared = _prepare(opcode, lists, **options)
        return Operation(self, _native.post_pages(self._handle, prepared, lists, opcode, notice))

    def _explain(self, error: Error) -> Error:
        """A new exception, which for a flushed operation says what made the endpoint fail."""
        try:
            failure = self.query().failure if error.reason == "flushed" else None
            cause = f": {failure.message}" if failure else ""
        except Error as ended:
            cause = f": {ended.message}"
        return Error(error.reason, error.message + cause)


def _prepare(
    opcode: int, parts: Iterable[Any], /, *, tag: int = 0, signalled: bool = True,
    solicited: bool = False, fence: bool = False, wait: bool = True, lazy: bool = False,
    timeout: float | None = None, stream: Any = None, event: Any = None
) -> _native._PostOptions:
    stream, event, arrival = order_and_follow(parts, opcode in _INBOUND, stream, event, timeout)
    return tag, signalled, solicited, fence, wait, lazy, timeout, stream, event, arrival
