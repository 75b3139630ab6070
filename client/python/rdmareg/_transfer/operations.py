"""Operations, from the program's arguments to their completions."""

from __future__ import annotations

import array
import time
from collections.abc import Generator, Sequence
from ctypes import POINTER, Structure, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple, Union

from .._errors import Error
from .._memory.lease import Lease
from .._native import Sized, checked, unsigned
from .peers import Remote
from .queue import Completion, NativeCompletion, Record

if TYPE_CHECKING:
    from .endpoint import Endpoint

# A whole lease, or (lease, offset, length).
Slice = Union[Lease, tuple[Lease, int, int]]
# A list of slices is gathered from or scattered to. None is no bytes.
Local = Union[Slice, Sequence[Slice], None]


class Pages(NamedTuple):
    """Pages of one lease, and where each is in the peer's memory.

    The offsets are sequences or arrays. `length` is that of every page, or has one for each.
    """

    lease: Lease
    remote: Remote
    local_offsets: Any
    remote_offsets: Any
    length: Any


class NativeSlice(Structure):
    _fields_ = [("lease", c_void_p), ("offset", c_uint64), ("length", c_uint64)]


class NativeOperation(Sized):
    _fields_ = [
        ("opcode", c_uint32),
        ("flags", c_uint32),
        ("tag", c_uint64),
        ("local", POINTER(NativeSlice)),
        ("local_count", c_size_t),
        ("remote", c_void_p),
        ("remote_offset", c_uint64),
        ("operand", c_uint64),
        ("swap", c_uint64),
        ("stream", c_void_p),
        ("event", c_void_p),
        ("immediate", c_uint32),
        ("timeout_ms", c_uint32),
    ]


class NativePages(Structure):
    _fields_ = [
        ("lease", c_void_p),
        ("remote", c_void_p),
        ("local_offsets", POINTER(c_uint64)),
        ("remote_offsets", POINTER(c_uint64)),
        ("lengths", POINTER(c_uint64)),
        ("page_bytes", c_uint64),
        ("count", c_size_t),
    ]


class NativeTransfer(Sized):
    _fields_ = [
        ("opcode", c_uint32),
        ("flags", c_uint32),
        ("tag", c_uint64),
        ("lists", POINTER(NativePages)),
        ("list_count", c_size_t),
        ("notice", c_char_p),
        ("notice_length", c_size_t),
        ("stream", c_void_p),
        ("event", c_void_p),
        ("timeout_ms", c_uint32),
        ("reserved", c_uint32),
    ]


_await = checked("await", c_void_p, c_uint64, POINTER(NativeCompletion), c_uint32)
_cancel = checked("cancel", c_void_p, c_uint64)


def expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise Error("invalid", f"expected an rdmareg.{kind.__name__}, not a {type(value).__name__}")
    return value


def slices_of(local: Any) -> list[tuple[Lease, int, int]]:
    if local is None:
        return []
    if isinstance(local, Lease):
        return [(local, 0, local.length)]
    if not isinstance(local, (list, tuple)):
        raise Error("invalid", f"a {type(local).__name__} is not a lease; register it first")
    if len(local) == 3 and hasattr(local[1], "__index__"):
        lease, offset, length = local
        return [(expect(lease, Lease), unsigned(offset, "offset"), unsigned(length, "length"))]
    return [part for item in local for part in slices_of(item)]


def _numbers(values: Any, what: str) -> Any:
    try:
        view = memoryview(values)
        if view.ndim == 1 and view.itemsize == 8 and view.format in ("q", "Q", "l", "L"):
            return (c_uint64 * len(view)).from_buffer_copy(view.tobytes())
    except TypeError:
        pass
    try:
        numbers = array.array("Q", values.tolist() if hasattr(values, "tolist") else list(values))
    except (OverflowError, TypeError) as error:
        raise Error("invalid", f"{what} must be a flat list of offsets or sizes: {error}") from None
    return (c_uint64 * len(numbers)).from_buffer(numbers)


def native_pages(pages: Pages) -> NativePages:
    """All but the lease."""
    local = _numbers(pages.local_offsets, "local_offsets")
    others = {"remote_offsets": _numbers(pages.remote_offsets, "remote_offsets")}
    uniform = getattr(pages.length, "ndim", 0) == 0 and hasattr(pages.length, "__index__")
    if not uniform:
        others["lengths"] = _numbers(pages.length, "length")
    for name, numbers in others.items():
        if len(numbers) != len(local):
            raise Error("invalid", f"{len(local)} local_offsets came with {len(numbers)} {name}")
    return NativePages(
        remote=expect(pages.remote, Remote)._handle,
        local_offsets=local,
        page_bytes=unsigned(pages.length, "length") if uniform else 0,
        count=len(local),
        **others,
    )


class Operation:
    """Something that has been posted. Wait for it, await it, or find its tag in the queue."""

    def __init__(self, endpoint: Endpoint, record: Record, signalled: bool) -> None:
        self._endpoint = endpoint
        self._record = record
        self._signalled = signalled

    def wait(self, timeout: float | None = None) -> Completion:
        """Returns its completion, or raises its failure. After "timeout" it may be under way."""
        if self._record.completion is None:
            self._endpoint.queue._within(timeout, self._take)
        return self._result()

    def __await__(self) -> Generator[Any, None, Completion]:
        if not self._signalled:
            raise Error("invalid", "an unsignalled operation has no completion to await")
        yield from self._endpoint.queue._until(lambda: bool(self._record.completion)).__await__()
        return self._result()

    def cancel(self) -> None:
        """Withdraws what the NIC has not been given. Unless too late, it ends as "cancelled"."""
        _cancel(self._endpoint._handle, self._record.number)

    def _take(self, timeout_ms: int) -> None:
        record, queue = self._record, self._endpoint.queue
        native = NativeCompletion()
        if arrival := record.arrival:
            arrival.check()
        try:
            _await(self._endpoint._handle, record.number, native, timeout_ms)
        except Error as error:
            if error.reason != "not_found":
                raise
            if self._signalled:
                self._await_taker(timeout_ms)
            else:
                queue._records.setdefault(record.number, record)
                native = NativeCompletion(record.number, self._endpoint.id, opcode=record.opcode)
        finally:
            if native.opcode:  # C gives a completion only once, so Ctrl-C must not lose it.
                queue._resolve(native)

    def _await_taker(self, timeout_ms: int) -> None:
        """Another thread has just taken the completion, and is about to record it."""
        deadline = time.monotonic() + timeout_ms / 1000
        while self._record.completion is None:
            if time.monotonic() >= deadline:
                raise Error("timeout", "the completion was taken by a call that was interrupted")
            time.sleep(0.0001)

    def _result(self) -> Completion:
        completion = self._record.completion
        assert completion is not None
        self._endpoint.queue._taken.pop(self._record.number, None)
        if completion.error is None:
            return completion
        raise self._endpoint._explain(completion.error)
