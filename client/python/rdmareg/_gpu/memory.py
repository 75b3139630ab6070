from __future__ import annotations

import ctypes
import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import Error
from .._memory.lease import Lease
from .._objects.gpu_array import Exportable
from .._objects.layout import Layout
from .._objects.span import DEFAULT_STREAM, span_of
from . import order as _order

if TYPE_CHECKING:
    from .._client import Client


class Memory(Exportable):
    """Bytes on a GPU, which `register`, PyTorch, CuPy and JAX accept. A slice is a view.

    Made directly, it names memory that something else owns, and keeps `owner` alive.
    """

    def __init__(self, pointer: int, length: int, owner: Any = None) -> None:
        self.pointer = _native.unsigned(pointer, "the pointer")
        self.length = _native.unsigned(length, "the length")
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
        self._owner = _native.gpu_event_create(gpu)
        self.gpu, self.handle = gpu, self._owner.address

    def record(self, stream: Any = 0) -> None:
        _native.gpu_event_record(self.gpu, self.handle, _order.stream_handle(stream))

    def wait(self, timeout: float | None = None) -> None:
        _native.gpu_event_wait(self.gpu, self.handle, timeout)


class Stream:
    """A queue of GPU work that does not synchronise with the default stream."""

    def __init__(self, gpu: int = 0) -> None:
        self._owner = _native.gpu_stream_create(gpu)
        self.gpu, self.handle = gpu, self._owner.address

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def follow(self, event: Any) -> None:
        """Holds back later work until the event has happened."""
        _native.gpu_stream_follow(self.gpu, self.handle, _order.event_handle(event))

    def wait(self, timeout: float | None = None) -> None:
        _native.gpu_stream_wait(self.gpu, self.handle, timeout)


def allocate(length: int, gpu: int = 0) -> Memory:
    """Device memory fit for RDMA, not zeroed. It is freed with its last view and lease."""
    owner = _native.gpu_allocate(gpu, length)
    return Memory(owner.address, length, owner)


def allocate_pinned(
    client: Client, length: int, access: str = "", *, gpu: int = 0, **options: Any
) -> tuple[Lease, Memory]:
    """`client.allocate`, pinned for the GPU too. Returns the lease and the GPU's view of it."""
    native = _native.register_options(access, options)
    handle, pointer = _native.gpu_allocate_pinned(client._handle, gpu, length, native)
    lease = Lease(handle)
    lease._gpu = gpu
    return lease, Memory(pointer, length, lease.memory)


def pinned_tensor(
    client: Client, shape: int | Sequence[int], dtype: Any = None, *, gpu: int = 0, **options: Any
) -> Any:
    """Like `torch.zeros(shape, dtype=dtype, pin_memory=True)`, but `client` never has to stage it.

    Its memory is freed with its last view and lease. `options` are those of `client.allocate`.
    """
    torch = importlib.import_module("torch")
    like = torch.empty(shape, dtype=dtype, device="meta")
    length = like.numel() * like.element_size()
    if length == 0:
        return torch.empty_like(like, device="cpu")
    if torch.cuda.is_available():
        torch.cuda.init()  # Until then, PyTorch takes no memory to be pinned.
    lease, _ = allocate_pinned(client, length, gpu=gpu, **options)
    # PyTorch keeps this array, whose addresses can be registered for as long as its lease lasts.
    owner: Any = (ctypes.c_byte * length).from_buffer(lease.memory)
    owner.lease = lease
    return torch.frombuffer(owner, dtype=like.dtype).view(like.shape)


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
        handle = _order.stream_handle(stream)
        _native.gpu_copy(target.pointer, origin.pointer, origin.length, handle)
        return
    _order.wait_for_current(target)
    _order.wait_for_current(origin)
    _native.gpu_copy(target.pointer, origin.pointer, origin.length, None)
