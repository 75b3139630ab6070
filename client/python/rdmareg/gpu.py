"""GPUs: their topology, and enough memory, streams and copies for a program with no framework.

Registering a tensor needs nothing from here. These functions load and start CUDA or HIP.
"""

from ._gpu.memory import Event, Memory, Stream, allocate, allocate_pinned, copy, pinned_tensor
from ._gpu.rocm import prefer_pytorchs_copy as _prefer_pytorchs_copy
from ._gpu.topology import (
    Info,
    Link,
    Runtime,
    count,
    enable_peer,
    find,
    info,
    link,
    memory_info,
    primary_context,
    runtime,
)

_prefer_pytorchs_copy()

__all__ = [
    "Event",
    "Info",
    "Link",
    "Memory",
    "Runtime",
    "Stream",
    "allocate",
    "allocate_pinned",
    "copy",
    "count",
    "enable_peer",
    "find",
    "info",
    "link",
    "memory_info",
    "pinned_tensor",
    "primary_context",
    "runtime",
]
