"""Reads and makes DLPack capsules. We never consume one: it keeps the memory while it lives."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import _native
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


class Export(NamedTuple):
    pointer: int  # Of the first element.
    layout: Layout
    read_only: bool
    capsule: Any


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
    pointer, shape, steps, _, bits, lanes, flags = _native.dlpack_read(capsule)
    if flags & _COPIED:
        raise Error("unsupported", "the object exported a copy of its memory, not the memory")
    itemsize, spare_bits = divmod(bits * lanes, 8)
    if spare_bits:
        raise Error("unsupported", "the elements are not whole bytes; register a view as bytes")
    layout = Layout.of(shape, [step * itemsize for step in steps] if steps else None, itemsize)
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
    kind, flags = (code, bits, 1), 0 if versioned else None
    return _native.dlpack_capsule(first, device, kind, layout.shape, strides, flags, owner)
