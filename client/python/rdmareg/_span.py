"""Finds the memory behind a Python object."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from ._errors import Error


class Span(NamedTuple):
    pointer: int
    length: int
    read_only: bool
    owner: Any  # Keeps the memory where it is.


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


def span_of(memory: Any, remote_write: bool) -> Span:
    try:
        view = memoryview(memory)
    except TypeError:
        raise Error(
            "invalid", f"a {type(memory).__name__} does not expose memory that can be registered"
        ) from None
    if not view.contiguous:
        raise Error("invalid", "the view is not contiguous; register the object that it is cut from")
    return Span(address_of(view), view.nbytes, view.readonly, view)
