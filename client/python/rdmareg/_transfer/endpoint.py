from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable
from ctypes import POINTER, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable

from .._gpu import order as _order
from .._errors import Error
from .._memory.lease import Lease, borrow
from .._objects.guard import expect_bytes
from .._native import Sized, checked, declare, decode, encode, error_of, unsigned
from .operations import Local, NativeOperation, NativePages, NativeSlice, NativeTransfer
from .operations import Operation, Pages, Slice, _cancel, expect, native_pages, slices_of
from .peers import Address, NativeAddress, Remote, as_bytes, transport_number
from .queue import OPCODES, NativeCompletion, Queue, Record

if TYPE_CHECKING:
    from .._client import Client

MAX_NOTICE = 4096
_NOTICES_PER_LEASE = 64

_INBOUND = {OPCODES[name] for name in ("read", "receive", "compare_swap", "fetch_add")}
_STATES = {0: "unconnected", 1: "connected", 2: "failed"}
_SIZES = ["port", "gid_index", "path_mtu", "max_gather", "max_message"]
_SIZES += ["send_entries", "receive_entries"]
# In the order of rdmareg_endpoint_options, and for the latter of the RDMAREG_GIVEN_ bits too.
_PLAIN = ["port", "mtu", "hop_limit", "ack_timeout_us", "rnr_delay_us"]
_PLAIN += ["send_entries", "receive_entries"]
_GIVEN = ["gid_index", "pkey", "psn", "traffic_class", "service_level", "retries", "rnr_retries"]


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


class _Options(Sized):
    _fields_ = [
        ("device", c_char_p),
        ("near", c_void_p),
        ("queue", c_void_p),
        ("subnet", c_char_p),
        ("label", c_char_p),
        *((name, c_uint32) for name in ["transport", *_PLAIN, "given", *_GIVEN]),
    ]


class _Info(Sized):
    _fields_ = [
        ("id", c_uint64),
        ("device", c_char_p),
        ("failure", c_char_p),
        ("failure_reason", c_int32),
        *((name, c_uint32) for name in ["state", *_SIZES]),
    ]


_create = checked("endpoint_create", c_void_p, POINTER(_Options), POINTER(c_void_p))
_shut_down = checked("endpoint_shut_down", c_void_p)
_close = declare("endpoint_close", None, c_void_p)
_address = checked("endpoint_address", c_void_p, POINTER(NativeAddress))
_connect = checked("endpoint_connect", c_void_p, POINTER(NativeAddress))
_reset = checked("endpoint_reset", c_void_p)
_query = checked("endpoint_query", c_void_p, POINTER(_Info))
_queue_of = checked("endpoint_queue", c_void_p, POINTER(c_void_p))
_post = checked("post", c_void_p, POINTER(NativeOperation))
_post_transfer = checked("post_transfer", c_void_p, POINTER(NativeTransfer))

_numbers = itertools.count(1)


def create(
    client: Client, device: str | None, near: Lease | None, queue: Queue | None, **settings: Any
) -> Endpoint:
    options = _Options(
        device=encode(device, "the device"),
        queue=None if queue is None else expect(queue, Queue)._handle,
        transport=transport_number(settings.pop("transport")),
        **{name: encode(settings.pop(name, None), name) for name in ("subnet", "label")},
    )
    for name, value in settings.items():
        if name not in _PLAIN + _GIVEN:
            raise TypeError(f"endpoint() has no setting {name!r}")
        if value is not None:
            setattr(options, name, unsigned(value, name, 32, "invalid"))
            options.given |= 1 << _GIVEN.index(name) if name in _GIVEN else 0
    handle = c_void_p()
    with borrow(*([] if near is None else [expect(near, Lease)])) as handles:
        options.near = handles[0] if handles else None
        _create(client._handle, options, handle)
    return Endpoint(client, handle, queue)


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

    def __init__(self, client: Client, handle: c_void_p, queue: Queue | None = None) -> None:
        # Valid for this object's whole life, so that `close` cannot pull it from under a thread.
        self._handle = handle
        self._client = client
        self.queue = queue or Queue(client, _queue_of, handle)
        info = _Info()
        _query(handle, info)
        self.id = int(info.id)
        self.device = decode(info.device)
        self._unsignalled: collections.deque[tuple[int, int]] = collections.deque()
        self._free_notices: list[tuple[Lease, int]] = []

    def __del__(self, close: Callable[..., None] = _close) -> None:
        close(self._handle)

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
            _shut_down(self._handle)
        except Error as error:
            if error.reason != "forked":
                raise
        self._free_notices = []

    @property
    def address(self) -> Address:
        native = NativeAddress()
        _address(self._handle, native)
        return native.unpack()

    def connect(self, peer: Address | bytes) -> None:
        """Both sides do this. An endpoint that is connected or has failed is reset first."""
        address = peer if isinstance(peer, Address) else Address.parse(peer)
        _connect(self._handle, address._native())

    def reset(self) -> None:
        """Flushes its operations and leaves it unconnected, ready for new receives."""
        _reset(self._handle)

    def query(self) -> EndpointInfo:
        """Its state, why it has failed, and its limits."""
        info = _Info()
        _query(self._handle, info)
        return EndpointInfo(
            _STATES.get(info.state, "unknown"),
            error_of(info.failure_reason, info.failure) if info.failure_reason else None,
            *(getattr(info, name) for name in _SIZES),
        )

    def write(
        self, local: Local, remote: Remote | None, offset: int = 0, *,
        immediate: int | None = None, **options: Any
    ) -> Operation:
        """Writes to the peer's memory at `offset`. An `immediate` uses up one of its receives."""
        name = "write" if immediate is None else "write_immediate"
        return self._post(name, local, options, remote, offset, immediate=immediate or 0)

    def read(
        self, local: Local, remote: Remote | None, offset: int = 0, **options: Any
    ) -> Operation:
        return self._post("read", local, options, remote, offset)

    def send(self, local: Local, *, immediate: int | None = None, **options: Any) -> Operation:
        name = "send" if immediate is None else "send_immediate"
        return self._post(name, local, options, immediate=immediate or 0)

    def receive(self, local: Local, **options: Any) -> Operation:
        """Takes the peer's next send, notice or write with immediate."""
        return self._post("receive", local, {**options, "signalled": True})

    def compare_swap(
        self, local: Slice, remote: Remote, offset: int, expected: int, new: int, **options: Any
    ) -> Operation:
        """The 8 local bytes receive the old value."""
        operands = {"operand": expected, "swap": new}
        return self._post("compare_swap", local, options, remote, offset, **operands)

    def fetch_add(
        self, local: Slice, remote: Remote, offset: int, amount: int, **options: Any
    ) -> Operation:
        """The 8 local bytes receive the old value. A negative amount subtracts."""
        operand = amount + (1 << 64) if -(1 << 63) <= amount < 0 else amount
        return self._post("fetch_add", local, options, remote, offset, operand=operand)

    def write_pages(
        self, lists: Pages | Iterable[Pages], notice: bytes | None = None, **options: Any
    ) -> Operation:
        """Writes lists of pages as one operation. The peer receives `notice` after all of them."""
        return self._transfer("write", lists, notice, options)

    def read_pages(
        self, lists: Pages | Iterable[Pages], notice: bytes | None = None, **options: Any
    ) -> Operation:
        return self._transfer("read", lists, notice, options)

    def receive_notice(self, **options: Any) -> Operation:
        """A receive of up to 4,096 bytes that needs no lease: see its completion's `notice`."""
        free = self._free_notices
        try:
            lease, offset = free.pop()
        except IndexError:
            size = _NOTICES_PER_LEASE * MAX_NOTICE
            lease, offset = self._client.allocate(size, devices=self.device, label="notices"), 0
            free += [(lease, start) for start in range(MAX_NOTICE, size, MAX_NOTICE)]
        memory = lease.memory

        def finish(done: NativeCompletion) -> bytes | None:
            # A write with immediate reports its own length, and leaves these bytes alone.
            sent = not done.reason and not done.by_write
            notice = bytes(memory[offset:offset + done.bytes]) if sent else None
            if lease.valid:
                free.append((lease, offset))
            return notice

        try:
            return self.receive((lease, offset, MAX_NOTICE), _finish=finish, **options)
        except Error:
            finish(NativeCompletion(reason=-1))
            raise

    def cancel(self, tag: int) -> None:
        """Cancels the operations with this tag, even one that another thread is still posting."""
        for record in list(self.queue._records.values()):
            if record.tag == tag:
                _cancel(self._handle, record.number)

    def _post(
        self, name: str, local: Local, options: dict[str, Any], remote: Remote | None = None,
        offset: int = 0, immediate: int = 0, operand: int = 0, swap: int = 0
    ) -> Operation:
        slices = slices_of(local)
        for lease, start, length in slices:
            if lease._guard and lease._guard.partial:
                lease._guard.admit(start, length)
        array = (NativeSlice * len(slices))(*(NativeSlice(None, *part[1:]) for part in slices))
        native = NativeOperation(
            opcode=OPCODES[name],
            local=array,
            local_count=len(array),
            remote=None if remote is None else expect(remote, Remote)._handle,
            remote_offset=unsigned(offset, "the remote offset"),
            operand=unsigned(operand, "the operand"),
            swap=unsigned(swap, "the new value"),
            immediate=unsigned(immediate, "the immediate", 32),
        )
        return self._launch(_post, native, array, [part[0] for part in slices], **options)

    def _transfer(self, name: str, lists: Any, notice: Any, options: dict[str, Any]) -> Operation:
        lists = [lists] if isinstance(lists, Pages) else [expect(item, Pages) for item in lists]
        array = (NativePages * len(lists))(*map(native_pages, lists))
        notice = None if notice is None else as_bytes(notice, "a notice")
        native = NativeTransfer(
            opcode=OPCODES[name],
            lists=array,
            list_count=len(array),
            notice=notice,
            notice_length=len(notice or b""),
        )
        leases = [expect(pages.lease, Lease) for pages in lists]
        for lease, pages in zip(leases, array):
            if lease._guard and lease._guard.partial:
                for i in range(pages.count):
                    length = pages.lengths[i] if pages.lengths else pages.page_bytes
                    lease._guard.admit(pages.local_offsets[i], length)
        return self._launch(_post_transfer, native, array, leases, **options)

    def _launch(
        self, post: Callable[..., None], native: Any, array: Any, leases: list[Lease], /, *,
        tag: int = 0, signalled: bool = True, solicited: bool = False, fence: bool = False,
        wait: bool = True, lazy: bool = False, timeout: float | None = None, stream: Any = None,
        event: Any = None, _finish: Callable[[NativeCompletion], bytes | None] | None = None
    ) -> Operation:
        """`array` has an entry for each of `leases`, whose handles it still lacks."""
        flags = (not signalled, solicited, fence, wait, lazy)  # In the order of RDMAREG_POST_.
        native.flags = sum(1 << bit for bit, wanted in enumerate(flags) if wanted)
        native.timeout_ms = _order.milliseconds(timeout)
        native.stream, native.event = _order.native(leases, stream, event, timeout)
        record = Record(next(_numbers), unsigned(tag, "the tag"), native.opcode, leases, _finish)
        if signalled and native.opcode != OPCODES["receive"] and self._unsignalled:
            record.finish = self._forgetter(record.number)
        if native.opcode in _INBOUND:
            record.arrival = expect_bytes(leases)
        native.tag = record.number
        self.queue._records[record.number] = record
        try:
            with borrow(*leases) as handles:
                for entry, handle in zip(array, handles):
                    entry.lease = handle
                post(self._handle, native)
        except Error:
            del self.queue._records[record.number]
            raise
        if not signalled:
            self._unsignalled.append((next(_numbers), record.number))
        return Operation(self, record, signalled)

    def _forgetter(self, moment: int) -> Callable[[NativeCompletion], None]:
        """A success shows that the unsignalled operations from before `moment` have ended too."""
        unsignalled, records = self._unsignalled, self.queue._records

        def forget(done: NativeCompletion) -> None:
            while not done.reason and unsignalled and unsignalled[0][0] < moment:
                records.pop(unsignalled.popleft()[1], None)

        return forget

    def _explain(self, error: Error) -> Error:
        """A new exception, which for a flushed operation says what made the endpoint fail."""
        try:
            failure = self.query().failure if error.reason == "flushed" else None
            cause = f": {failure.message}" if failure else ""
        except Error as ended:
            cause = f": {ended.message}"
        return Error(error.reason, error.message + cause)
