"""Which of the program's GPU work an operation waits for."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import Error
from .._objects.span import DEFAULT_STREAM, Span

if TYPE_CHECKING:
    from .._memory.lease import Lease


def _handle(value: Any, what: str) -> int:
    """Takes a number, or the object of PyTorch, CuPy, cuda.core or rdmareg.gpu."""
    if what == "stream" and hasattr(value, "__cuda_stream__"):
        value = value.__cuda_stream__()[1]
    for name in ("cuda_" + what, "ptr", "handle"):
        value = getattr(value, name, value)
    if isinstance(value, bool) or not hasattr(value, "__int__"):
        raise Error("invalid", f"a {type(value).__name__} is not a CUDA or HIP {what}")
    return int(value)


def stream_handle(stream: Any) -> int:
    return _handle(stream, "stream") or DEFAULT_STREAM


def event_handle(event: Any) -> int:
    return _handle(event, "event")


def gpu_at(pointer: int) -> int:
    return max(_native.gpu_of(pointer), 0)


def framework_streams(gpu: int) -> list[Any]:
    """The current streams of the frameworks that the program has loaded."""
    streams = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        streams.append(torch.cuda.current_stream(gpu))
    if cupy := sys.modules.get("cupy"):
        streams.append(cupy.cuda.get_current_stream(gpu))
    return streams


def wait_for(span: Span, stream: int) -> None:
    _native.gpu_stream_wait(gpu_at(span.pointer), stream, None)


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
        spans = []
        for lease in leases:
            if (span := lease._handle.owner) and span.current_stream:
                spans.append(span)
            elif lease._gpu is not None:
                for current in framework_streams(lease._gpu) or [DEFAULT_STREAM]:
                    _native.gpu_stream_wait(lease._gpu, stream_handle(current), timeout)
        return current_stream(spans) if spans else None, None
    return (
        None if stream is None or stream is False else stream_handle(stream),
        None if event is None else event_handle(event),
    )
