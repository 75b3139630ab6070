"""Operations, from the program's arguments to their completions."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Union

from .. import _native
from .._errors import Error
from .._gpu import order as _order
from .._memory.lease import Lease
from .._objects.guard import Arrival, Departure, follow
from .peers import Remote
from .queue import Completion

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


def expect(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise Error("invalid", f"expected an rdmareg.{kind.__name__}, not a {type(value).__name__}")
    return value


def slices_of(local: Any) -> list[tuple[Lease, int, int]]:
    """Refuses bytes that are not the registered object's own."""
    if isinstance(local, Lease):
        lease, offset, length = local, 0, local._length
    elif local is None:
        return []
    elif not isinstance(local, (list, tuple)):
        raise Error("invalid", f"a {type(local).__name__} is not a lease; register it first")
    elif len(local) == 3 and hasattr(local[1], "__index__"):
        lease, offset, length = expect(local[0], Lease), local[1], local[2]
    else:
        return [part for item in local for part in slices_of(item)]
    if lease._guard and lease._guard.partial:
        lease._guard.admit(_native.unsigned(offset, "offset"), _native.unsigned(length, "length"))
    return [(lease, offset, length)]


def admit(pages: Pages) -> Pages:
    """The same for pages. Their numbers may be iterators, so the result takes their place."""
    guard = expect(expect(pages, Pages).lease, Lease)._guard
    if not (guard and guard.partial):
        return pages
    offsets = _native.numbers(pages.local_offsets, "local_offsets")
    if getattr(pages.length, "ndim", 0) == 0 and hasattr(pages.length, "__index__"):
        lengths = [_native.unsigned(pages.length, "length")] * len(offsets)
    else:
        lengths = _native.numbers(pages.length, "length")
    for offset, length in zip(offsets, lengths):
        guard.admit(offset, length)
    return pages._replace(local_offsets=offsets, length=lengths)


def order_and_follow(
    parts: Iterable[Any], inbound: bool, stream: Any, event: Any, timeout: float | None
) -> tuple[int | None, int | None, Arrival | Departure | None]:
    """Checks an operation's memory and orders it after the GPU. Each part starts with a lease."""
    # Memory that the library mapped can neither move nor, unless it is a GPU's, have a stream.
    leases = []
    for part in parts:
        if (lease := part[0])._usable().owner is not None or lease._gpu is not None:
            leases.append(lease)
    if not leases and stream is None and event is None:
        return None, None, None
    return (*_order.native(leases, stream, event, timeout), follow(leases, inbound))


class Operation:
    """Something that has been posted. Wait for it, await it, or find its tag in the queue."""

    def __init__(self, endpoint: Endpoint, record: _native.Record) -> None:
        self._endpoint = endpoint
        self._record = record

    def wait(self, timeout: float | None = None) -> Completion:
        """Returns its completion, or raises its failure. After "timeout" it may be under way."""
        if arrival := self._record.arrival:
            arrival.check()
            del arrival  # It may pin memory, and an exception would keep this frame.
        completion = _native.wait(self._endpoint._handle, self._record, timeout)
        if completion.error is None:
            return completion
        raise self._endpoint._explain(completion.error)

    def __await__(self) -> Generator[Any, None, Completion]:
        if not self._record.signalled:
            raise Error("invalid", "an unsignalled operation has no completion to await")
        yield from self._endpoint.queue._until_ended(self._record).__await__()
        return self.wait()

    def cancel(self) -> None:
        """Withdraws what the NIC has not been given. Unless too late, it ends as "cancelled"."""
        _native.cancel(self._endpoint._handle, self._record)
