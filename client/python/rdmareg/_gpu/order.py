"""Which of the program's GPU work an operation waits for."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterable
from ctypes import POINTER, c_int32, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from .._errors import Error
from .._native import Sized, checked, declare, unsigned
from .._objects.span import DEFAULT_STREAM, Span

if TYPE_CHECKING:
    from .._memory.lease import Lease

_DIRECTIONS = {"to_peer": 1, "from_peer": 2}


class _SyncOptions(Sized):
    _fields_ = [
        ("offset", c_uint64),
        ("length", c_uint64),
        ("stream", c_void_p),
        ("event", c_void_p),
        ("timeout_ms", c_uint32),
        ("reserved", c_uint32),
    ]


_sync = checked("sync", c_void_p, c_uint32, POINTER(_SyncOptions))
_gpu_of = declare("gpu_of", c_int32, c_void_p)
stream_wait = checked("gpu_stream_wait", c_int32, c_void_p, c_uint32)


def _handle(value: Any, what: str) -> int:
    """Takes a number, or the object of PyTorch, CuPy, cuda.core or rdmareg.gpu."""
    if what == "stream" and hasattr(value, "__cuda_stream__"):
        value = value.__cuda_stream__()[1]
    for name in ("cuda_" + what, "ptr", "handle"):
        value = getattr(value, name, value)
    if isinstance(value, bool) or not hasattr(value, "__int__"):
        raise Error("invalid", f"a {type(value).__name__} is not a CUDA or HIP {what}")
    return unsigned(int(value), f"the {what}", reason="invalid")


def stream_handle(stream: Any) -> int:
    return _handle(stream, "stream") or DEFAULT_STREAM


def event_handle(event: Any) -> int:
    return _handle(event, "event")


def milliseconds(timeout: float | None) -> int:
    """For C, where 0 means the default."""
    if timeout is not None and not timeout >= 0:
        raise Error("invalid", f"timeout is {timeout}; it must be a number of seconds")
    return 0 if timeout is None else max(math.ceil(min(timeout * 1000, 2**32 - 1)), 1)


def gpu_at(pointer: int) -> int:
    return max(int(_gpu_of(pointer)), 0)


def framework_streams(gpu: int) -> list[Any]:
    """The current streams of the frameworks that the program has loaded."""
    streams = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream(gpu))
    if cupy := sys.modules.get("cupy"):
        streams.append(cupy.cuda.get_current_stream(gpu))
    return streams


def wait_for(span: Span, stream: int) -> None:
    stream_wait(gpu_at(span.pointer), stream, 0)


def wait_for_current(span: Span) -> None:
    if stream := current_stream([span]):
        wait_for(span, stream)


def current_stream(spans: Iterable[Any]) -> int | None:
    """C takes one stream. If the spans' frameworks or GPUs have more, this waits for the rest."""
    streams: dict[int, Span] = {}
    for span in spans:
        if isinstance(span, Span) and span.current_stream and (stream := span.current_stream()):
            streams.setdefault(stream, span)
    # C waits for the default stream of every GPU concerned, so that is the one to leave to it.
    for stream in sorted(streams)[1:]:
        wait_for(streams[stream], stream)
    return min(streams, default=None)


def native(
    leases: Collection[Lease], stream: Any, event: Any, timeout: float | None
) -> tuple[int | None, int | None]:
    """The stream and event for C. With neither given, the framework's current stream counts."""
    if stream is None and event is None:
        for gpu in {lease._gpu for lease in leases if lease._gpu is not None}:
            for current in framework_streams(gpu) or [DEFAULT_STREAM]:
                stream_wait(gpu, stream_handle(current), milliseconds(timeout))
        return current_stream(lease._owner for lease in leases), None
    return (
        None if stream is None or stream is False else stream_handle(stream),
        None if event is None else event_handle(event),
    )


def sync(
    lease: int,
    direction: str,
    offset: int,
    length: int | None,
    order: tuple[int | None, int | None],
    timeout: float | None,
) -> None:
    if direction not in _DIRECTIONS:
        raise Error("invalid", f"the direction is {direction!r}; use 'to_peer' or 'from_peer'")
    if length == 0:
        return
    options = _SyncOptions(
        offset=unsigned(offset, "the offset"),
        length=unsigned(length or 0, "the length"),
        stream=order[0],
        event=order[1],
        timeout_ms=milliseconds(timeout),
    )
    _sync(lease, _DIRECTIONS[direction], options)
