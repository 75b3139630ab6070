"""Finds the memory behind a Python object."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, Callable, NamedTuple

from . import dlpack as _dlpack
from .._errors import Error
from .layout import Layout

DEFAULT_STREAM = 1


class Span(NamedTuple):
    pointer: int
    length: int
    read_only: bool
    owner: Any  # Keeps the memory where it is.
    layout: Layout
    # The stream that the object's framework would use now, if a GPU can write the memory.
    current_stream: Callable[[], int | None] | None


class _PyBuffer(ctypes.Structure):
    _fields_ = [
        ("buf", ctypes.c_void_p),
        ("obj", ctypes.c_void_p),
        ("len", ctypes.c_ssize_t),
        ("itemsize", ctypes.c_ssize_t),
        ("readonly", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("format_shape_strides_suboffsets_internal", ctypes.c_void_p * 5),
    ]


_PYBUF_STRIDES = 0x18
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


def address_of(view: memoryview) -> int:
    """The address of a view's first element. ctypes alone cannot tell for read-only memory."""
    buffer = _PyBuffer()
    _get_buffer(view, ctypes.byref(buffer), _PYBUF_STRIDES)
    address = int(buffer.buf or 0)
    _release_buffer(ctypes.byref(buffer))
    return address


def _span(
    first: int,
    layout: Layout,
    read_only: bool,
    owner: Any,
    current_stream: Callable[[], int | None] | None = None,
) -> Span:
    return Span(first - layout.offset, layout.length, read_only, owner, layout, current_stream)


def _of_torch(tensor: Any) -> Span | None:
    """PyTorch's protocols refuse parameters, its newer types, and any GPU but the current one."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return None
    if tensor.layout != torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        raise Error("unsupported", f"a {tensor.layout} tensor on {tensor.device} has no address")
    if tensor.numel() and not tensor.data_ptr():
        raise Error("unsupported", f"this {type(tensor).__name__} only wraps others; pass those")

    def current_stream() -> int | None:
        if tensor.is_cuda or (torch.cuda.is_initialized() and tensor.is_pinned()):
            device = tensor.device if tensor.is_cuda else None
            return torch.cuda.current_stream(device).cuda_stream or DEFAULT_STREAM
        return None

    itemsize = tensor.element_size()
    layout = Layout.of(tensor.shape, (step * itemsize for step in tensor.stride()), itemsize)
    # The storage too, since assigning to `tensor.data` would let go of it.
    owner = (tensor, tensor.untyped_storage())
    return _span(tensor.data_ptr(), layout, False, owner, current_stream)


def _of_buffer(memory: Any) -> Span | None:
    try:
        view = memoryview(memory)
    except TypeError:
        return None
    if view.format == "O" or view.suboffsets:
        raise Error("invalid", "the array holds pointers, which mean nothing to a peer")
    layout = Layout.of(view.shape or (), view.strides, view.itemsize)
    return _span(address_of(view), layout, view.readonly, view)


def _of_cuda_array(array: Any) -> Span | None:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        return None
    if interface.get("mask") is not None:
        raise Error("unsupported", "the array is masked; register its data")

    def current_stream() -> int | None:
        now = array.__cuda_array_interface__
        return now.get("stream") if now["version"] >= 3 else DEFAULT_STREAM

    pointer, read_only = interface["data"]
    itemsize = int(interface["typestr"][2:].partition("[")[0])
    layout = Layout.of(interface["shape"], interface.get("strides"), itemsize)
    return _span(pointer or 0, layout, read_only, array, current_stream)


def _of_dlpack(producer: Any) -> Span | None:
    if not hasattr(producer, "__dlpack__"):
        return None

    def current_stream() -> int:
        _dlpack.capsule_of(producer)
        return DEFAULT_STREAM

    on_gpu = _dlpack.on_gpu(producer)
    pointer, layout, read_only, capsule = _dlpack.export(producer)
    owner = (producer, capsule)
    return _span(pointer, layout, read_only, owner, current_stream if on_gpu else None)


def span_of(memory: Any, remote_write: bool = False) -> Span:
    refusal = None
    for protocol in (_of_torch, _of_buffer, _of_cuda_array, _of_dlpack):
        try:
            span = protocol(memory)
        except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
            # An object may have a protocol that cannot describe its type, and another that can.
            refusal = refusal or error
            continue
        if span is None:
            continue
        if remote_write and span.length and not span.layout.dense:
            raise Error(
                "invalid",
                "the view has gaps, so a peer could write bytes outside it; register a contiguous "
                "copy, or the array that it is cut from",
            )
        return span
    cause = f": {refusal}" if refusal else "; pass a tensor, an array or a buffer"
    raise Error(
        "invalid", f"a {type(memory).__name__} does not expose memory that can be registered{cause}"
    ) from refusal
