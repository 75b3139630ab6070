from __future__ import annotations

import select
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import _native
from .._errors import Error
from .._gpu import order as _order
from .._memory.lease import Lease
from .._transfer.operations import expect
from .wakeups import Wakeups

ONE, LIST, MAP = range(3)  # RDMAREG_OFFER_*


class Notice(NamedTuple):
    data: bytes
    peer: str  # The address and port that it came from.


class Server:
    """A listener, from `client.listen()`. Thread-safe.

    It ends with `close`, its `with` block, its client or its last reference.
    """

    def __init__(self, client: _native.Client, handle: _native.Server) -> None:
        self._handle = handle
        self._client = client
        self.address = _native.server_address(handle)
        self._offering = threading.RLock()
        self._offered: dict[str, list[Lease]] = {}
        self._wakeups = Wakeups()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Server cannot be copied or pickled; send a peer its address")

    def __repr__(self) -> str:
        return f"<rdmareg.Server on {self.address}>"

    def close(self) -> None:
        """Withdraws every offer and ends every connection. Queued notices can still be taken."""
        _native.server_shut_down(self._handle)
        self._offered = {}

    def offer(
        self, name: str, leases: Lease | Sequence[Lease] | Mapping[str, Lease], access: str = ""
    ) -> None:
        """Lets peers reach these leases, which are busy until the offer is withdrawn.

        A lookup gives remotes in the same shape: one, a list or a dict.
        access: "r", "w" or both. By default, the remote access of each lease.
        """
        keys: list[str] = []
        if isinstance(leases, Mapping):
            shape, keys, parts = MAP, list(leases), list(leases.values())
        elif isinstance(leases, (list, tuple)):
            shape, parts = LIST, list(leases)
        else:
            shape, parts = ONE, [expect(leases, Lease)]
        for lease in parts:
            expect(lease, Lease)._usable()
            if lease._guard and lease._guard.partial and "w" in (access or lease.access):
                lease._guard.admit(0, lease.length)
        # A peer may read at once, so the work that fills the memory must be over.
        for lease in parts:
            if stream := _order.native([lease], None, None, None)[0]:
                _order.wait_for(lease._handle.owner, stream)
        with self._offering:
            _native.server_offer(self._handle, name, parts, keys, shape, access)
            self._offered[name] = parts

    def offer_names(self, pattern: str | None = None) -> None:
        """Lets peers pull the tenant's named buffers, or those that match a shell pattern.

        It covers names that are committed later too. Each call adds a pattern.
        """
        _native.server_offer_names(self._handle, pattern)

    def withdraw(self, name: str) -> None:
        """On return, no peer can reach the memory through this offer."""
        with self._offering:
            _native.server_withdraw(self._handle, name)
            self._offered.pop(name, None)

    def next_notice(self, timeout: float | None = None) -> Notice:
        """Takes the oldest notice, or raises "timeout". The default is the client's timeout."""
        if notice := _native.server_take_notice(self._handle, timeout):
            return notice
        raise Error("timeout", "there is no notice")

    async def next_notice_async(self) -> Notice:
        """Like `next_notice`, for asyncio. Bound it with asyncio.wait_for."""
        while not (notice := _native.server_take_notice(self._handle, 0)):
            await self._wakeups.until(self.fileno(), self._readable)
        return notice

    def fileno(self) -> int:
        """A descriptor that polls readable while there is a notice, or the server is closed."""
        return _native.server_fd(self._handle)

    def _readable(self) -> bool:
        poll = select.poll()
        poll.register(self, select.POLLIN)
        return bool(poll.poll(0))
