"""Registration of Python objects and descriptors, one at a time or as a batch."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterable, Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_size_t, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from .._gpu import order as _order
from .._errors import Error
from .lease import Lease, release
from .._native import Sized, checked, declare, error_of, unsigned
from .options import RegisterOptions
from .._objects.span import Span, span_of

if TYPE_CHECKING:
    from .._client import Client


class FdRange(NamedTuple):
    """A range of a dma-buf or sealed memfd, as an item of a batch. No length means to its end."""

    fd: Any
    offset: int = 0
    length: int | None = None


class _Item(Sized):
    _fields_ = [
        ("pointer", c_void_p),
        ("offset", c_uint64),
        ("length", c_uint64),
        ("options", POINTER(RegisterOptions)),
        ("fd", c_int32),
        ("reason", c_int32),
        ("lease", c_void_p),
        ("message", c_char_p),
    ]


_TAIL = (POINTER(RegisterOptions), POINTER(c_void_p))
_register = checked("register", c_void_p, c_void_p, c_size_t, *_TAIL)
_lookup = checked("lookup", c_void_p, c_void_p, c_size_t, *_TAIL)
_register_fd = checked("register_fd", c_void_p, c_int, c_uint64, c_uint64, *_TAIL)
_allocate = checked("allocate", c_void_p, c_size_t, *_TAIL)
_register_batch = declare("register_batch", c_int32, c_void_p, POINTER(_Item), c_size_t)


class _Placeholder:
    """A byte that is registered in the place of empty objects, so that their leases have keys."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._lease: Lease | None = None

    def stand_in(self, span: Span) -> Span:
        self._lease = self._lease or self._client.allocate(1, label="empty tensors")
        return span._replace(pointer=self._lease.pointer or 0, owner=(span.owner, self._lease))


def _locate(
    memory: Any, options: RegisterOptions, placeholder: _Placeholder
) -> tuple[Span, RegisterOptions]:
    span = span_of(memory, options.remote_write)
    if span.length == 0:
        return placeholder.stand_in(span), options
    if options.may_stage_for_peers:  # Then registration fills the twin.
        _order.wait_for_current(span)
    return span, options.for_read_only_memory() if span.read_only else options


def _numbers(item: FdRange) -> tuple[int, int, int]:
    fd = item.fd.fileno() if hasattr(item.fd, "fileno") else item.fd
    fd = unsigned(fd, "the descriptor", 31, "descriptor")
    offset = unsigned(item.offset, "the offset")
    if item.length is not None:
        return fd, offset, unsigned(item.length, "the length")
    try:
        return fd, offset, max(os.fstat(fd).st_size - offset, 0)
    except OSError as error:
        raise Error("descriptor", f"descriptor {fd}: {error.strerror}") from None


def _lease_of(client: Client, handle: int | None, span: Span | None = None) -> Lease:
    return Lease(client, handle or 0, span)


def one(client: Client, memory: Any, options: RegisterOptions, function: Any = _register) -> Lease:
    span, fitting = _locate(memory, options, _Placeholder(client))
    handle = c_void_p()
    function(client._handle, span.pointer, span.length or 1, fitting, byref(handle))
    return _lease_of(client, handle.value, span)


def lookup(client: Client, memory: Any, options: RegisterOptions) -> Lease | None:
    try:
        return one(client, memory, options, _lookup)
    except Error as error:
        if error.reason != "not_found":
            raise
        return None


def descriptor(client: Client, item: FdRange, options: RegisterOptions) -> Lease:
    handle = c_void_p()
    _register_fd(client._handle, *_numbers(item), options, byref(handle))
    return _lease_of(client, handle.value)


def allocate(client: Client, length: int, options: RegisterOptions) -> Lease:
    handle = c_void_p()
    length = unsigned(length, "the length", 8 * ctypes.sizeof(c_size_t))
    _allocate(client._handle, length, options, byref(handle))
    return _lease_of(client, handle.value)


def batch(client: Client, memories: Iterable[Any], options: RegisterOptions) -> list[Lease | Error]:
    """One result for each item, in order."""
    located: list[Span | Error | None] = []
    items = []
    placeholder = _Placeholder(client)
    for memory in memories:
        try:
            if isinstance(memory, FdRange):
                fd, offset, length = _numbers(memory)
                item = _Item(fd=fd, offset=offset, length=length, options=ctypes.pointer(options))
                located.append(None)
            else:
                span, fitting = _locate(memory, options, placeholder)
                item = _Item(pointer=span.pointer, length=span.length or 1, fd=-1)
                item.options = ctypes.pointer(fitting)
                located.append(span)
            items.append(item)
        except Error as error:
            located.append(error)

    array = (_Item * len(items))(*items)
    _register_batch(client._handle, array, len(array))
    answers = iter(array)

    def result(place: Span | Error | None) -> Lease | Error:
        if isinstance(place, Error):
            return place
        answer = next(answers)
        if answer.reason:
            return error_of(answer.reason, answer.message)
        return _lease_of(client, answer.lease, place)

    return [result(place) for place in located]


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
