"""Lets coroutines wait for a condition that the library signals with an eventfd."""

from __future__ import annotations

import select
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncio


class _Watcher:
    """The waits of one event loop. It watches for edges and never reads, so loops can share."""

    def __init__(self, fd: int, loop: asyncio.AbstractEventLoop) -> None:
        self.waits: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self.epoll = select.epoll()
        self.epoll.register(fd, select.EPOLLIN | select.EPOLLET)
        loop.add_reader(self.epoll.fileno(), self._on_edge)

    def _on_edge(self) -> None:
        self.epoll.poll(0)
        for future, ready in self.waits.items():
            if not future.done() and ready():
                future.set_result(None)


class Wakeups:
    """For one descriptor."""

    def __init__(self) -> None:
        self._watchers: dict[asyncio.AbstractEventLoop, _Watcher] = {}

    async def until(self, fd: int, ready: Callable[[], bool]) -> None:
        import asyncio

        if ready():
            return
        loop = asyncio.get_running_loop()
        if loop not in self._watchers:
            self._watchers[loop] = _Watcher(fd, loop)
        watcher, future = self._watchers[loop], loop.create_future()
        try:
            watcher.waits[future] = ready
            await future
        finally:
            del watcher.waits[future]
            if not watcher.waits:
                loop.remove_reader(self._watchers.pop(loop).epoll.fileno())
                watcher.epoll.close()
