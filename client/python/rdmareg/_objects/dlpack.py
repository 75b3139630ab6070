"""Reads and makes DLPack capsules. We never consume one: it keeps the memory while it lives."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_uint64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any, NamedTuple

from .._errors import Error
from .layout import Layout

_HOST_DEVICES = {1, 3, 11}  # Ordinary, and pinned by CUDA or by ROCm.
# By device type (CUDA, ROCm, CUDA managed), the number that stands for the default stream.
_DEFAULT_STREAMS = {2: 1, 10: 0, 13: 1}
GPU_DEVICES = {"cuda": 2, "hip": 10}
# DLDataTypeCode, by NumPy's name for a type, or by that name without its number of bits.
_TYPE_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "complex": 5,
    "bool": 6,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_READ_ONLY = 1
_COPIED = 2


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


class _VersionedTensor(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("manager_and_deleter", c_void_p * 2),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    ]


class Export(NamedTuple):
    pointer: int  # Of the first element.
    layout: Layout
    read_only: bool
    capsule: Any


_is_valid = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def on_gpu(producer: Any) -> bool:
    device = int(producer.__dlpack_device__()[0])
    if device not in _HOST_DEVICES and device not in _DEFAULT_STREAMS:
        raise Error("unsupported", f"DLPack device type {device} is not the host, CUDA or ROCm")
    return device in _DEFAULT_STREAMS


def capsule_of(producer: Any) -> Any:
    """The producer also makes its GPU's default stream wait for its work on the memory."""
    stream = _DEFAULT_STREAMS.get(int(producer.__dlpack_device__()[0]))
    try:
        return producer.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # From before DLPack 1.0.
        return producer.__dlpack__(stream=stream)


def export(producer: Any) -> Export:
    capsule = capsule_of(producer)
    flags = 0
    if _is_valid(capsule, b"dltensor_versioned"):
        versioned = _VersionedTensor.from_address(_contents(capsule, b"dltensor_versioned"))
        if versioned.version[0] != 1:
            raise Error("version", f"the object speaks DLPack {versioned.version[0]}, and we 1")
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor = _Tensor.from_address(_contents(capsule, b"dltensor"))
    if flags & _COPIED:
        raise Error("unsupported", "the object exported a copy of its memory, not the memory")
    itemsize, spare_bits = divmod(tensor.bits * tensor.lanes, 8)
    if spare_bits:
        raise Error("unsupported", "the elements are not whole bytes; register a view as bytes")
    rank = tensor.ndim
    strides = [step * itemsize for step in tensor.strides[:rank]] if tensor.strides else None
    layout = Layout.of(tensor.shape[:rank], strides, itemsize)
    pointer = (tensor.data or 0) + tensor.byte_offset
    return Export(pointer, layout, bool(flags & _READ_ONLY), capsule)


def wrap(
    first: int, device: tuple[int, int], dtype: str, layout: Layout, versioned: bool, owner: Any
) -> Any:
    """A capsule that keeps `owner` alive. `dtype` is NumPy's name."""
    bits = 8 * layout.itemsize
    code = _TYPE_CODES.get(dtype, _TYPE_CODES.get(dtype.removesuffix(str(bits))))
    if code is None or any(step % layout.itemsize for step in layout.strides):
        raise BufferError(f"DLPack cannot describe {dtype} with strides of {layout.strides} bytes")
    strides = [step // layout.itemsize for step in layout.strides]
    flags = 0 if versioned else None
    return _capsule(first, device, (code, bits, 1), layout.shape, strides, flags, owner)


def _capsule(
    first: int, device: tuple[int, int], kind: tuple[int, int, int], shape: tuple[int, ...],
    strides: list[int], flags: int | None, owner: Any
) -> Any:
    """NumPy supplies the capsule, since its deleter is safe on any thread. It reads no element."""
    import numpy

    interface = {"version": 3, "data": (first, False), "typestr": "|u1", "shape": shape}
    interface["strides"] = tuple(strides)
    array = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    capsule = array.__dlpack__()
    tensor = _Tensor.from_address(_contents(capsule, b"dltensor"))
    tensor.device[:] = device
    tensor.code, tensor.bits, tensor.lanes = kind
    return capsule
