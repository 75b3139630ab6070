"""Completion queues.

C is given a fresh number for each operation's tag. Its Record keeps the program's tag, and keeps
the leases and their objects alive until the completion has been taken.
"""

from __future__ import annotations

import threading
import time
from ctypes import POINTER, Structure, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_uint64
from ctypes import c_void_p
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from .._errors import Error
from .._objects.guard import Arrival, check_arrivals
from .._native import checked, declare, error_of, unsigned
from .._gpu.order import milliseconds

if TYPE_CHECKING:
    import asyncio

    from .._client import Client

_T = TypeVar("_T")

OPCODES = {
    "write": 1,
    "write_immediate": 2,
    "read": 3,
    "send": 4,
    "send_immediate": 5,
    "receive": 6,
    "compare_swap": 7,
    "fetch_add": 8,
}
_OPCODE_NAMES = {number: name for name, number in OPCODES.items()}
_IMMEDIATE = 1 << 0
_BY_WRITE = 1 << 1

_BATCH = 64
_SIGNAL_INTERVAL = 0.25  # Python runs signal handlers only between calls into C.


@dataclass(frozen=True)
class Completion:
    """The end of an operation: the NIC has let go of its memory."""

    tag: int
    endpoint: int  # Its id.
    operation: str
    length: int  # The bytes moved or received.
    error: Error | None = None
    immediate: int | None = None
    by_write: bool = False  # A peer's write with immediate used up this receive.
    notice: bytes | None = None  # For `receive_notice`.

    @property
    def ok(self) -> bool:
        return self.error is None


class NativeCompletion(Structure):
    _fields_ = [
        ("tag", c_uint64),
        ("endpoint", c_uint64),
        ("bytes", c_uint64),
        ("message", c_char_p),
        ("reason", c_int32),
        ("opcode", c_uint32),
        ("flags", c_uint32),
        ("immediate", c_uint32),
        ("reserved", c_uint64 * 2),
    ]

    @property
    def by_write(self) -> bool:
        return bool(self.flags & _BY_WRITE)


@dataclass
class Record:
    number: int
    tag: int
    opcode: int
    holds: Any
    # Runs when the completion is taken, and returns its notice.
    finish: Callable[[NativeCompletion], bytes | None] | None = None
    completion: Completion | None = None
    arrival: Arrival | None = None


_create = checked("queue_create", c_void_p, c_uint32, POINTER(c_void_p))
_close = declare("queue_close", None, c_void_p)
_poll = checked("queue_poll", c_void_p, c_void_p, c_size_t, POINTER(c_size_t))
_wait = checked("queue_wait", c_void_p, c_void_p, c_size_t, POINTER(c_size_t), c_uint32)
_fd = checked("queue_fd", c_void_p, POINTER(c_int))


class Queue:
    """Where endpoints' completions go, from `client.queue()` or `endpoint.queue`. Thread-safe.

    It ends with its last reference and its last endpoint.
    """

    def __init__(self, client: Client, make: Callable[..., None], *arguments: Any) -> None:
        self._handle = c_void_p()
        make(*arguments, self._handle)
        self._client = client
        self._records: dict[int, Record] = {}
        self._taken: dict[int, Completion] = {}  # By coroutines or interrupted calls; unclaimed.
        self._sleepers: list[asyncio.Future[None]] = []

    def __del__(self, close: Callable[..., None] = _close) -> None:
        close(self._handle)

    def __reduce__(self) -> Any:
        raise TypeError("a Queue cannot be copied or pickled")

    def poll(self) -> list[Completion]:
        """Takes completions, without waiting. It has taken all when it returns none."""
        return self._claim() or list(self._take(_poll).values())

    def wait(self, timeout: float | None = None) -> list[Completion]:
        """Takes at least one completion, or raises "timeout". The default is the client's."""
        return self._claim() or list(self._within(timeout, self._take, _wait).values())

    async def wait_async(self) -> list[Completion]:
        """Like `wait`, for one asyncio loop. Bound it with asyncio.wait_for."""
        await self._until(lambda: bool(self._taken))
        return self._claim()

    def fileno(self) -> int:
        """A descriptor for select or epoll. When it is readable, poll until that gives nothing."""
        fd = c_int()
        _fd(self._handle, fd)
        return fd.value

    def _take(self, function: Callable[..., None], *timeout: int) -> dict[int, Completion]:
        batch, count = (NativeCompletion * _BATCH)(), c_size_t()
        taken = self._taken  # If Ctrl-C comes as C returns, they wait there for the next call.
        check_arrivals()
        try:
            function(self._handle, batch, len(batch), count, *timeout)
            taken = {}
        finally:
            for native in batch[: count.value]:
                taken[native.tag] = self._resolve(native)
        return taken

    def _claim(self) -> list[Completion]:
        claimed = (self._taken.pop(number, None) for number in list(self._taken))
        return [completion for completion in claimed if completion]

    def _resolve(self, native: NativeCompletion) -> Completion:
        record = self._records.pop(native.tag, None) or Record(0, 0, 0, None)
        error = error_of(native.reason, native.message) if native.reason else None
        if record.arrival and (error is None or error.reason == "stale"):
            error = record.arrival.check() or error
        record.completion = Completion(
            tag=record.tag,
            endpoint=native.endpoint,
            operation=_OPCODE_NAMES.get(native.opcode, "unknown"),
            length=native.bytes,
            error=error,
            immediate=native.immediate if native.flags & _IMMEDIATE else None,
            by_write=native.by_write,
            notice=record.finish(native) if record.finish else None,
        )
        record.holds = record.finish = record.arrival = None
        return record.completion

    def _within(self, timeout: float | None, call: Callable[..., _T], *arguments: Any) -> _T:
        """Calls with a last argument in milliseconds, in slices that let Ctrl-C through."""
        milliseconds(timeout)
        deadline = time.monotonic() + (self._client._timeout if timeout is None else timeout)
        main = threading.current_thread() is threading.main_thread()
        while True:
            left = max(deadline - time.monotonic(), 0)
            try:
                return call(*arguments, milliseconds(min(left, _SIGNAL_INTERVAL) if main else left))
            except Error as error:
                if error.reason != "timeout" or time.monotonic() >= deadline:
                    raise

    async def _until(self, done: Callable[[], bool]) -> None:
        import asyncio

        loop, fd = asyncio.get_running_loop(), self.fileno()
        while not done():
            if taken := self._take(_poll):
                self._taken.update(taken)
                self._wake_sleepers()
                continue
            if not self._sleepers:
                loop.add_reader(fd, self._wake_sleepers)
            self._sleepers.append(sleeper := loop.create_future())
            try:
                await sleeper
            finally:
                self._sleepers.remove(sleeper)
                if not self._sleepers:
                    loop.remove_reader(fd)

    def _wake_sleepers(self) -> None:
        for sleeper in self._sleepers:
            if not sleeper.done():
                sleeper.set_result(None)


def create(client: Client, entries: int) -> Queue:
    return Queue(client, _create, client._handle, unsigned(entries, "entries", 32, "invalid"))
