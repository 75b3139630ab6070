"""Completion queues, and the coroutines that wait on them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import Error
from .._objects.guard import check_arrivals

if TYPE_CHECKING:
    import asyncio

_ANY = 0  # In the place of an operation's number: a wait for whatever completes.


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


class Queue:
    """Where endpoints' completions go, from `client.queue()` or `endpoint.queue`. Thread-safe.

    It ends with its last reference and its last endpoint.
    """

    def __init__(self, handle: _native.Queue) -> None:
        self._handle = handle
        self._watchers: dict[asyncio.AbstractEventLoop, _Watcher] = {}

    def __reduce__(self) -> Any:
        raise TypeError("a Queue cannot be copied or pickled")

    def poll(self) -> list[Completion]:
        """Takes completions, without waiting. It has taken all when it returns none."""
        check_arrivals()
        return _native.queue_poll(self._handle)

    def wait(self, timeout: float | None = None) -> list[Completion]:
        """Takes at least one completion, or raises "timeout". The default is the client's."""
        return _native.queue_wait(self._handle, timeout, check_arrivals)

    async def wait_async(self) -> list[Completion]:
        """Like `wait`, for asyncio. Bound it with asyncio.wait_for."""
        while not (completions := self.poll()):
            await self._sleep(None)
        return completions

    def fileno(self) -> int:
        """A descriptor for select or epoll. When it is readable, poll until that gives nothing."""
        return _native.queue_fds(self._handle)[2]

    async def _until_ended(self, record: _native.Record) -> None:
        while not record.ended:
            _collect(self._handle)
            if not record.ended:
                await self._sleep(record)

    async def _sleep(self, record: _native.Record | None) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        if loop not in self._watchers:
            self._watchers[loop] = _Watcher(self._handle, loop)
        watcher = self._watchers[loop]
        try:
            with watcher.future(record) as future:
                await future
        finally:
            if not watcher.futures:
                self._watchers.pop(loop).close()


def _collect(queue: _native.Queue) -> None:
    """Ends the operations that the library has completions for, and leaves those for `poll`."""
    check_arrivals()
    _native.queue_collect(queue)


class _Watcher:
    """Wakes the coroutines of one event loop, each only for what it awaits.

    Whoever takes an operation's completion rings the alarm, so it need not be this loop.
    """

    def __init__(self, queue: _native.Queue, loop: asyncio.AbstractEventLoop) -> None:
        self._queue = queue
        self._loop = loop
        self._alarm = _native.alarm()
        self._to_collect, self._to_poll, _ = _native.queue_fds(queue)
        # By the number of the operation. Each is a set that keeps its order.
        self.futures: dict[int, dict[asyncio.Future[None], None]] = {}
        loop.add_reader(self._to_collect, self._on_completions)
        loop.add_reader(self._alarm.fd, self._on_alarm)

    def close(self) -> None:
        self._loop.remove_reader(self._to_collect)
        self._loop.remove_reader(self._alarm.fd)

    @contextlib.contextmanager
    def future(self, record: _native.Record | None) -> Iterator[asyncio.Future[None]]:
        """One that is done when the operation has ended, or with none, when `poll` has work."""
        number, future = record.number if record else _ANY, self._loop.create_future()
        futures = self.futures.setdefault(number, {})
        try:
            futures[future] = None
            if record:
                _native.alarm_notify(self._alarm, record)
            elif len(futures) == 1:
                self._loop.add_reader(self._to_poll, self._on_ready)
            yield future
        finally:
            futures.pop(future, None)
            if not futures:
                del self.futures[number]
                if not record:
                    self._loop.remove_reader(self._to_poll)

    def _on_completions(self) -> None:
        try:
            _collect(self._queue)
        except Error:  # The queue has ended, as each coroutine now finds out for itself.
            for number in self.futures:
                self._wake(number)
        self._on_alarm()

    def _on_alarm(self) -> None:
        ended = self._alarm.ended[:]
        for number in ended:
            self._wake(number)
        _native.alarm_acknowledge(self._alarm, len(ended))

    def _on_ready(self) -> None:
        """One is enough, since it takes all. If it does not, the loop calls this again."""
        if future := next((each for each in self.futures[_ANY] if not each.done()), None):
            future.set_result(None)

    def _wake(self, number: int) -> None:
        for future in self.futures.get(number, ()):
            if not future.done():
                future.set_result(None)
