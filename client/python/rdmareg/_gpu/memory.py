from __future__ import annotations

import os
import weakref
from ctypes import POINTER, c_int32, c_size_t, c_uint32, c_void_p
from typing import TYPE_CHECKING, Any, Callable

from . import order as _order
from .._errors import Error
from .topology import number
from .._memory.lease import Lease
from .._native import checked, declare, unsigned
from .._memory.options import RegisterOptions, register_options
from .._objects.gpu_array import Exportable
from .._objects.layout import Layout
from .._objects.span import DEFAULT_STREAM, span_of

if TYPE_CHECKING:
    from .._client import Client

_OUT = POINTER(c_void_p)
_allocate = checked("gpu_allocate", c_int32, c_size_t, _OUT)
_free = declare("gpu_free", c_int32, c_void_p)
_allocate_pinned = checked(
    "gpu_allocate_pinned", c_void_p, c_int32, c_size_t, POINTER(RegisterOptions), _OUT, _OUT
)
_copy = checked("gpu_copy", c_void_p, c_void_p, c_size_t, c_void_p)
_stream_create = checked("gpu_stream_create", c_int32, _OUT)
_stream_destroy = declare("gpu_stream_destroy", c_int32, c_int32, c_void_p)
_stream_follow = checked("gpu_stream_follow", c_int32, c_void_p, c_void_p)
_event_create = checked("gpu_event_create", c_int32, _OUT)
_event_destroy = declare("gpu_event_destroy", c_int32, c_int32, c_void_p)
_event_record = checked("gpu_event_record", c_int32, c_void_p, c_void_p)
_event_wait = checked("gpu_event_wait", c_int32, c_void_p, c_uint32)


def _end_with(owner: object, destroy: Callable[..., Any], *arguments: int) -> None:
    """Not in the child of a fork, and not at exit, when the runtime frees everything."""
    pid = os.getpid()
    weakref.finalize(owner, lambda: os.getpid() == pid and destroy(*arguments)).atexit = False


class Memory(Exportable):
    """Bytes on a GPU, which `register`, PyTorch, CuPy and JAX accept. A slice is a view.

    Made directly, it names memory that something else owns, and keeps `owner` alive.
    """

    def __init__(self, pointer: int, length: int, owner: Any = None) -> None:
        self.pointer = unsigned(pointer, "the pointer")
        self.length = unsigned(length, "the length")
        self._owner = owner

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice) -> Memory:
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError("GPU memory can only be sliced, with no step; copy() reads it")
        span = range(self.length)[part]
        return Memory(self.pointer + span.start, len(span), self)

    def __setitem__(self, part: slice, source: Any) -> None:
        copy(self[part], source)

    def __reduce__(self) -> Any:
        raise TypeError("GPU memory cannot be pickled; share it under a name")

    def __repr__(self) -> str:
        return f"<rdmareg.gpu.Memory of {self.length} bytes at {self.pointer:#x}>"

    def _elements(self) -> tuple[int, Layout, str]:
        return self.pointer, Layout((self.length,), (1,), 1), "uint8"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "data": (self.pointer, False),
            "shape": (self.length,),
            "typestr": "|u1",
            "stream": DEFAULT_STREAM,
        }


class Event:
    """A point in a stream's work."""

    def __init__(self, gpu: int = 0) -> None:
        handle = c_void_p()
        _event_create(number(gpu), handle)
        self.gpu, self.handle = gpu, handle.value or 0
        _end_with(self, _event_destroy, gpu, self.handle)

    def record(self, stream: Any = 0) -> None:
        _event_record(self.gpu, self.handle, _order.stream_handle(stream))

    def wait(self, timeout: float | None = None) -> None:
        _event_wait(self.gpu, self.handle, _order.milliseconds(timeout))


class Stream:
    """A queue of GPU work that does not synchronise with the default stream."""

    def __init__(self, gpu: int = 0) -> None:
        handle = c_void_p()
        _stream_create(number(gpu), handle)
        self.gpu, self.handle = gpu, handle.value or 0
        _end_with(self, _stream_destroy, gpu, self.handle)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def follow(self, event: Any) -> None:
        """Holds back later work until the event has happened."""
        _stream_follow(self.gpu, self.handle, _order.event_handle(event))

    def wait(self, timeout: float | None = None) -> None:
        _order.stream_wait(self.gpu, self.handle, _order.milliseconds(timeout))


def allocate(length: int, gpu: int = 0) -> Memory:
    """Device memory fit for RDMA, not zeroed. It is freed with its last view and lease."""
    pointer = c_void_p()
    _allocate(number(gpu), unsigned(length, "the length"), pointer)
    memory = Memory(pointer.value or 0, length)
    _end_with(memory, _free, memory.pointer)
    return memory


def allocate_pinned(
    client: Client, length: int, access: str = "", *, gpu: int = 0, **options: Any
) -> tuple[Lease, Memory]:
    """`client.allocate`, pinned for the GPU too. Returns the lease and the GPU's view of it."""
    handle, pointer = c_void_p(), c_void_p()
    native = register_options(access, **options)
    length = unsigned(length, "the length")
    _allocate_pinned(client._handle, number(gpu), length, native, handle, pointer)
    lease = Lease(client, handle.value or 0)
    lease._gpu = gpu
    return lease, Memory(pointer.value or 0, length, lease.memory)


def copy(to: Any, source: Any, stream: Any = None) -> None:
    """Copies between host and GPU objects of one length, in any combination.

    With a stream, the copy is queued there, and both objects must outlive it. With none, it
    follows their framework's current stream and has finished on return.
    """
    target, origin = span_of(to), span_of(source)
    if target.read_only:
        raise Error("denied", "the object to copy to is read-only")
    if not (target.layout.contiguous and origin.layout.contiguous):
        raise Error("invalid", "copy takes contiguous objects only")
    if target.length != origin.length:
        raise Error("range", f"cannot copy {origin.length} bytes into {target.length}")
    if stream is not None:
        _copy(target.pointer, origin.pointer, origin.length, _order.stream_handle(stream))
        return
    _order.wait_for_current(target)
    _order.wait_for_current(origin)
    _copy(target.pointer, origin.pointer, origin.length, None)
