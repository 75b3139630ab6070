"""The arguments that both kinds of pull take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Callable, Union

from .. import _native
from .._errors import Error
from . import model as _model
from .buffers import Gpu, NamedLease, checked_ttl, name_options
from .model import Model
from .progress import Progress, meter

# The copy to update in place: by its name, or exactly the memory of a model or lease.
Into = Union[str, Model, NamedLease, None]
Tensors = Union[str, Iterable[str], None]


def _target(into: Into) -> tuple[str, int]:
    if isinstance(into, str):
        return into, 0
    if isinstance(into, (Model, NamedLease)):
        return into.info.name, into.info.instance
    raise Error("invalid", f"`into` is a name, Model or NamedLease, not a {type(into).__name__}")


def _patterns(tensors: Tensors) -> list[str]:
    if tensors is None:
        return []
    patterns = [tensors] if isinstance(tensors, str) else list(tensors)
    if not patterns:
        raise Error("invalid", "`tensors` is empty; name at least one, or pass None for all")
    return patterns


def pull(
    run: Callable[[_native._PullOptions], _native.Lease],
    source: str,
    name: str | None,
    access: str,
    /,
    *,
    into: Into,
    tensors: Tensors,
    to: Gpu,
    progress: Progress,
    chunk_bytes: int | None,
    timeout: float | None,
    seen: int,
    wait: float,
    **options: Any,
) -> NamedLease:
    if chunk_bytes is not None and chunk_bytes < 1:
        raise Error("invalid", f"chunk_bytes is {chunk_bytes}; it must be at least 1")
    instance = 0
    if into is not None:
        if name is not None or to is not None or options.keys() - {"metadata"}:
            raise Error("invalid", "`into` keeps the copy's name, place and settings; of those "
                        "options give only `metadata`")
        name, instance = _target(into)
    copy = name_options(access, gpu=_model.place_of(to, None), **options)
    show = meter(progress, f"pulling {source if name is None else name}")
    leases: list[NamedLease] = []
    try:
        leases.append(NamedLease(run((
            name, copy, "metadata" in options, into is not None, to == "host", instance,
            _patterns(tensors), show, chunk_bytes or 0, seen, wait, timeout,
        ))))
        return checked_ttl(leases[0], copy)
    except BaseException as error:
        _model.abandon(leases, error)
        raise
