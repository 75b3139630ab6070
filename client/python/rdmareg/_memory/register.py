"""Registration of Python objects and descriptors, one at a time or as a batch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native
from .._errors import Error
from .._gpu import order as _order
from .._objects.span import Span, span_of
from .lease import Lease, release

if TYPE_CHECKING:
    from .._native import Client, RegisterOptions

_MAX_FD = 2**31 - 1


class FdRange(NamedTuple):
    """A range of a dma-buf or sealed memfd, as an item of a batch. No length means to its end."""

    fd: Any
    offset: int = 0
    length: int | None = None


def _locate(
    client: Client, memory: Any, options: RegisterOptions, placeholder: list[Lease]
) -> tuple[Span, RegisterOptions]:
    """Empty objects get one byte that they share, so that their leases have keys."""
    span = span_of(memory, options.remote_write)
    if not span.length:
        if not placeholder:
            own = _native.register_options("", {"label": "empty tensors"})
            placeholder.append(Lease(_native.allocate(client, 1, own)))
        byte = placeholder[0]
        return span._replace(pointer=byte.pointer or 0, owner=(span.owner, byte)), options
    if options.may_stage_for_peers:  # Then registration fills the staging copy.
        _order.wait_for_current(span)
    return span, _native.for_read_only_memory(options) if span.read_only else options


def _numbers(item: FdRange) -> tuple[int, int, int]:
    fd = item.fd.fileno() if hasattr(item.fd, "fileno") else item.fd
    if isinstance(fd, int) and not 0 <= fd <= _MAX_FD:
        raise Error("descriptor", f"the descriptor is {fd}; it must be from 0 to {_MAX_FD}")
    fd, offset = _native.unsigned(fd, "the descriptor"), _native.unsigned(item.offset, "the offset")
    if item.length is not None:
        return fd, offset, _native.unsigned(item.length, "the length")
    try:
        return fd, offset, max(os.fstat(fd).st_size - offset, 0)
    except OSError as error:
        raise Error("descriptor", f"descriptor {fd}: {error.strerror}") from None


def one(
    client: Client, memory: Any, options: RegisterOptions, how: Any = _native.register
) -> Lease:
    span, options = _locate(client, memory, options, [])
    return Lease(how(client, span.pointer, span.length or 1, options, span), span)


def lookup(client: Client, memory: Any, options: RegisterOptions) -> Lease | None:
    try:
        return one(client, memory, options, _native.lookup)
    except Error as error:
        if error.reason != "not_found":
            raise
        return None


def descriptor(client: Client, item: FdRange, options: RegisterOptions) -> Lease:
    return Lease(_native.register_fd(client, *_numbers(item), options))


def batch(client: Client, memories: Iterable[Any], options: RegisterOptions) -> list[Lease | Error]:
    """One result for each item, in order."""
    refusals: list[Error | None] = []
    items: list[_native._Item] = []
    placeholder: list[Lease] = []
    for memory in memories:
        try:
            if isinstance(memory, FdRange):
                items.append((None, *_numbers(memory), options, None))
            else:
                span, fitting = _locate(client, memory, options, placeholder)
                items.append((span.pointer, None, 0, span.length or 1, fitting, span))
            refusals.append(None)
        except Error as error:
            refusals.append(error)
    answers = iter(_native.register_batch(client, items))
    results = (refusal or next(answers) for refusal in refusals)
    return [each if isinstance(each, Error) else Lease(each, each.owner) for each in results]


def collection(client: Client, memories: Any, options: RegisterOptions) -> Any:
    """Registers all of a list or a mapping, or none of it."""
    named = memories if isinstance(memories, Mapping) else dict(enumerate(memories))
    results = dict(zip(named, batch(client, named.values(), options)))
    for key, result in results.items():
        if isinstance(result, Error):
            with contextlib.suppress(Error):
                release(lease for lease in results.values() if isinstance(lease, Lease))
            raise Error(result.reason, f"item {key!r}: {result.message}")
    return results if isinstance(memories, Mapping) else list(results.values())
