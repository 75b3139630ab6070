from __future__ import annotations

import functools
import _thread
import contextlib
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any

from .. import _native
from .._errors import Error
from .._names import pull as _pull
from .._names.buffers import Gpu, NamedLease
from .._names.progress import Progress
from .._objects.guard import Arrival, Departure
from .._transfer.operations import Local, Pages, admit, order_and_follow, slices_of
from .._transfer.peers import Remote
from .._transfer.queue import Completion
from .server import LIST, MAP
from .wakeups import Wakeups

_FOR_EVER = 1e9  # Seconds.


@dataclass(frozen=True)
class Rail:
    """One path to a peer."""

    kind: str  # "rdma" or "tcp".
    device: str  # The NIC at each end. Both are empty for TCP.
    peer_device: str
    state: str  # "up" or "down", or "idle" for TCP once RDMA is back.
    bytes: int  # Moved so far.
    message: str  # Why it is down, or why TCP is in use.


class Transfer:
    """A transfer to or from a peer. Wait for it or await it; it goes on if you do neither."""

    def __init__(
        self, peer: Peer, handle: _native.Transfer, operation: str,
        watch: Arrival | Departure | None
    ) -> None:
        self._peer = peer
        self._handle = handle
        self._operation = operation
        self._watch = watch
        self._moved: Error | None = None

    @property
    def done(self) -> bool:
        """Whether it has ended, so that `wait` would not."""
        return _native.transfer_test(self._handle) is not None

    def wait(self, timeout: float | None = None) -> Completion:
        """Returns its completion, or raises its failure. After "timeout" it is still under way."""
        if self._watch:
            self._watch.check()
        length, error = _native.transfer_wait(self._handle, timeout)
        self._peer._forget_ended()
        if watch := self._watch:
            self._moved, self._watch = watch.check(), None
        if error := error or self._moved:
            raise Error(error.reason, error.message)
        return Completion(0, 0, self._operation, length)

    def __await__(self) -> Generator[Any, None, Completion]:
        yield from self._peer._wakeups.until(self._peer.fileno(), lambda: self.done).__await__()
        return self.wait()

    def cancel(self) -> None:
        """Unless it is too late, it soon ends as "cancelled", and its notice is not delivered."""
        _native.transfer_cancel(self._handle)


class Peer:
    """A connection to a server, from `client.dial()`. Thread-safe.

    It ends with `close`, its `with` block or its client. If you drop it instead, it ends once its
    transfers have.

    Each transfer takes a `notice` of up to 4,096 bytes, which the server gets after all of the
    bytes. It first waits for `stream` and `event`, by default the framework's current stream, for
    up to `timeout`.
    """

    def __init__(self, client: _native.Client, address: str, handle: _native.Peer) -> None:
        self._handle = handle
        self._client = client
        self.address = address
        self.id = _native.peer_describe(handle)[0]
        self._wakeups = Wakeups()
        # What each transfer needs kept, since the program may drop it and its leases.
        self._under_way: deque[tuple[_native.Transfer, object]] = deque()

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError, Error, RuntimeError):  # Unborn, forked or exiting.
            self._forget_ended()
            if self._under_way:
                # Unlike `threading`, this takes no lock that the collector may have interrupted.
                _thread.start_new_thread(_outlast, (self._under_way, self._handle, self._client))

    def __enter__(self) -> Peer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Peer cannot be copied or pickled; each process dials by itself")

    def __repr__(self) -> str:
        return f"<rdmareg.Peer {self.address}>"

    def close(self) -> None:
        """Ends the connection. Transfers that are still under way end as "flushed"."""
        _native.peer_shut_down(self._handle)
        self._under_way.clear()

    def lookup(self, name: str) -> Any:
        """A Remote for what the server offers by this name, or a list or dict of them."""
        shape, parts = _native.peer_lookup(self._handle, name)
        if shape == MAP:
            return {key: Remote(handle) for key, handle in parts}
        remotes = [Remote(handle) for _, handle in parts]
        return remotes if shape == LIST else remotes[0]

    def offers(self) -> list[str]:
        """The names of the server's offers."""
        return _native.peer_offers(self._handle)

    def write(
        self, local: Local, remote: Remote, offset: int = 0, notice: bytes | None = None,
        **options: Any
    ) -> Transfer:
        """Writes a lease, (lease, offset, length) or a list of those to the offer at `offset`."""
        return self._post("write", _pages_of(local, remote, offset), notice, **options)

    def read(
        self, local: Local, remote: Remote, offset: int = 0, notice: bytes | None = None,
        **options: Any
    ) -> Transfer:
        return self._post("read", _pages_of(local, remote, offset), notice, **options)

    def write_pages(
        self, lists: Pages | Iterable[Pages], notice: bytes | None = None, **options: Any
    ) -> Transfer:
        """Writes lists of pages as one transfer."""
        return self._post("write", _admitted(lists), notice, **options)

    def read_pages(
        self, lists: Pages | Iterable[Pages], notice: bytes | None = None, **options: Any
    ) -> Transfer:
        return self._post("read", _admitted(lists), notice, **options)

    def pull(
        self, name: str, *, rename: str | None = None, into: _pull.Into = None,
        tensors: _pull.Tensors = None, to: Gpu = None, access: str = "r", wait: float = 0,
        seen: int = 0, progress: Progress = None, chunk_bytes: int | None = None,
        timeout: float | None = None, **options: Any
    ) -> NamedLease:
        """Copies one version of a name that the server offers. Returns a lease on its first part.

        The copy has the source's version. If the source changes meanwhile, this raises "stale".

        rename: the name of a new copy. By default, the source's.
        into: a name, Model or NamedLease to update in place, under its write lock.
        tensors: the keys of a model's tensors, or shell patterns. By default, all.
        to: a GPU or "host" for a new copy. By default, the source's first GPU becomes GPU 0.
        wait, seen: the seconds to wait for the name, in a version other than `seen`.
        progress: a function of the bytes done and the total, or whether to show them. By default
            they are shown if standard error is a terminal.
        timeout: the seconds for each read of `chunk_bytes`, and for the write lock.
        The other options are those of `create`.
        """
        return _pull.pull(
            functools.partial(_native.peer_pull, self._client, self._handle, name), name, rename,
            access, into=into, tensors=tensors, to=to, progress=progress, chunk_bytes=chunk_bytes,
            timeout=timeout, seen=seen, wait=wait, **options
        )

    def notify(self, data: bytes, timeout: float | None = None) -> None:
        """Sends a notice, and waits until the server's queue has taken it.

        After "timeout" it has not been delivered, and never will be.
        """
        _native.peer_notify(self._handle, data, timeout)

    @property
    def rails(self) -> list[Rail]:
        """The paths that are up, or have been."""
        return _native.peer_describe(self._handle)[1]

    def fileno(self) -> int:
        """An eventfd that counts the transfers as they end."""
        return _native.peer_fd(self._handle)

    def _post(
        self, operation: str, lists: list[Pages], notice: bytes | None, *, stream: Any = None,
        event: Any = None, timeout: float | None = None
    ) -> Transfer:
        self._forget_ended()
        reads = operation == "read"
        stream, event, watch = order_and_follow(lists, reads, stream, event, timeout)
        opcode = _native.READ if reads else _native.WRITE
        handle = _native.peer_post(self._handle, opcode, lists, notice, stream, event, timeout)
        self._under_way.append((handle, (watch, [pages.lease for pages in lists])))
        return Transfer(self, handle, operation, watch)

    def _forget_ended(self) -> None:
        """Transfers end roughly in order. Other threads may be doing the same."""
        while True:
            try:
                oldest = self._under_way.popleft()
            except IndexError:
                return
            if _native.transfer_test(oldest[0]) is None:
                return self._under_way.appendleft(oldest)


def _outlast(under_way: Iterable[tuple[_native.Transfer, object]], *handles: object) -> None:
    for transfer, _ in under_way:
        _native.transfer_wait(transfer, _FOR_EVER)


def _pages_of(local: Local, remote: Remote, offset: int) -> list[Pages]:
    lists = []
    for lease, start, length in slices_of(local):
        lists.append(Pages(lease, remote, (start,), (offset,), (length,)))
        offset = _native.unsigned(offset, "the offset") + _native.unsigned(length, "the length")
    return lists


def _admitted(lists: Any) -> list[Pages]:
    return [admit(pages) for pages in ([lists] if isinstance(lists, Pages) else lists)]
