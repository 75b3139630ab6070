"""Intercepts the calls by which PyTorch moves a storage.

The methods are overridden on the one storage object, which PyTorch keeps for as long as the
storage lives. Nothing here refers to that object strongly, or its memory would have to wait for
the garbage collector.
"""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .guard import Guard

# A multiprocessing queue calls the last two from a thread of its own, at any time after `put`.
_MOVING_METHODS = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")


def report_moves(storage: Any, guard: Guard) -> None:
    """Calls `guard.before_move` before the storage moves, for as long as the guard lives."""
    attributes = vars(storage)
    guards = attributes.get("_rdmareg_guards")
    if guards is None:
        guards = attributes.setdefault("_rdmareg_guards", weakref.WeakValueDictionary())
        for name in _MOVING_METHODS:
            attributes[name] = functools.partial(_move, weakref.ref(storage), name)
    guards[id(guard)] = guard


def _move(reference: weakref.ref[Any], name: str, *arguments: Any, **options: Any) -> Any:
    storage: Any = reference()
    if storage.resizable() if name == "resize_" else not storage.is_shared():
        for weak in storage._rdmareg_guards.valuerefs():
            if guard := weak():
                guard.before_move()
    return getattr(type(storage), name)(storage, *arguments, **options)
