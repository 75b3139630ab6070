"""Tensors and arrays, taken apart into memory and a description, and put together again."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple, Union

from .._errors import Error
from .._gpu.memory import Memory
from .._gpu.order import gpu_at
from . import dlpack as _dlpack
from .gpu_array import GpuArray
from .host_part import HostPart
from .layout import Layout
from .span import Span, is_instance, span_of

FRAMEWORKS = ("torch", "numpy", "bytes")
ANY_FRAMEWORK = "any"  # Of a tensor that was read from a file.

Part = Union[HostPart, Memory]

_SUB_BYTE_TYPES = re.compile(r"u?int[124]$|float[46]_")


class Source(NamedTuple):
    span: Span
    framework: str
    dtype: str
    gpu: int | None


class Stored(NamedTuple):
    """A tensor in a block. `first` is the offset of its first element."""

    framework: str
    dtype: str
    first: int
    layout: Layout


def _module(name: str, why: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Error("unsupported", f"{why} needs {name}; install it ({error})") from None


def _numpy_name(dtype: Any) -> str:
    """PyTorch has the same names for the types that it shares."""
    if dtype.hasobject or dtype.fields or not dtype.itemsize:
        raise Error("unsupported", f"its type, {dtype}, is not plain data; use one array a field")
    named = dtype.isnative and dtype.kind in "biufcV" and not dtype.name.startswith("void")
    return str(dtype.name if named else dtype.str)


def _needs_ml_dtypes(name: str) -> bool:
    return name.startswith(("bfloat", "float8_")) or bool(_SUB_BYTE_TYPES.match(name))


def _numpy_type(name: str) -> Any:
    numpy = _module("numpy", "an array")
    if name == "float4_e2m1fn_x2":  # Only PyTorch has a type for a packed pair.
        name = "uint8"
    if _needs_ml_dtypes(name):
        _module("ml_dtypes", f"a NumPy array of {name}")
    dtype = numpy.dtype(name)
    _numpy_name(dtype)
    return dtype


def take_apart(value: Any) -> Source:
    if is_instance(value, "torch", "Tensor"):
        if value.is_quantized:
            raise Error("unsupported", "it is quantized; publish its integers and scales")
        lazy = value.is_conj() or value.is_neg()
        span = span_of(value.detach().resolve_conj().resolve_neg() if lazy else value)
        gpu = value.device.index if value.is_cuda else None
        return Source(span, "torch", str(value.dtype).rpartition(".")[2], gpu)
    if is_instance(value, "numpy.ma", "MaskedArray") and value.mask.any():
        raise Error("unsupported", "it is masked; publish its data and its mask")
    if is_instance(value, "numpy", "ndarray") or is_instance(value, "numpy", "generic"):
        dtype = _numpy_name(value.dtype)
        return Source(span_of(sys.modules["numpy"].asarray(value)), "numpy", dtype, None)
    if is_instance(value, "jax", "Array"):
        return _take_jax_apart(value)
    if interface := getattr(value, "__cuda_array_interface__", None):
        span = span_of(value)
        own = is_instance(getattr(value, "dtype", None), "numpy", "dtype")
        dtype = _numpy_name(value.dtype if own else _numpy_type(interface["typestr"]))
        return Source(span, "numpy", dtype, gpu_at(span.pointer))
    raise Error("invalid", f"a {type(value).__name__} is not a tensor or an array; leave it out")


def _take_jax_apart(array: Any) -> Source:
    if not array.is_deleted():
        if _SUB_BYTE_TYPES.match(array.dtype.name):  # JAX packs these, and NumPy does not.
            return take_apart(sys.modules["numpy"].asarray(array))
        if len(devices := array.devices()) > 1 and array.is_fully_addressable:
            array = sys.modules["jax"].device_put(array, min(devices, key=attrgetter("id")))
    span = span_of(array)
    gpu = gpu_at(span.pointer) if _dlpack.on_gpu(array) else None
    return Source(span, "numpy", _numpy_name(array.dtype), gpu)


def without_gaps(value: Any, source: Source) -> Source:
    """A copy of a view, so that what lies between its elements is not published."""
    if source.framework == "torch":
        return take_apart(value.detach().contiguous())
    if not hasattr(value, "copy"):
        raise Error("invalid", "it has gaps, and no copy() to pack it with; pass a contiguous copy")
    return take_apart(value.copy())


@functools.cache
def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _framework_for(dtype: str) -> str:
    """PyTorch if the program uses it, and otherwise the lightest thing that can hold the type."""
    if sys.modules.get("torch"):
        return "torch"
    usable = _installed("numpy") and (not _needs_ml_dtypes(dtype) or _installed("ml_dtypes"))
    return "numpy" if usable else "bytes"


def put_together(
    part: Part, offset: int, length: int, tensors: Mapping[str, Stored]
) -> dict[str, Any]:
    """The tensors of a block, which is a range of a part. Each of them keeps the part alive."""
    if not 0 <= offset <= len(part) - length:
        raise ValueError("a block leaves its buffer")
    made, for_torch = {}, {}
    for key, stored in tensors.items():
        layout = stored.layout
        if not 0 <= stored.first - layout.offset <= length - layout.length:
            raise ValueError("a tensor leaves its block")
        stored = stored._replace(first=offset + stored.first)
        if stored.framework == ANY_FRAMEWORK:
            stored = stored._replace(framework=_framework_for(stored.dtype))
        if stored.framework == "torch":
            for_torch[key] = stored
        elif stored.framework == "bytes":
            made[key] = _bytes(part, stored.first - layout.offset, layout.length)
        else:
            made[key] = _array(part, stored)
    return {**made, **_torch_tensors(part, for_torch)} if for_torch else made


def _bytes(part: Part, offset: int, length: int) -> Any:
    if isinstance(part, Memory):
        return part[offset:offset + length]
    view = part.view(offset, length)
    return view.toreadonly() if part.read_only else view


def _array(part: Part, stored: Stored) -> Any:
    dtype, layout = _numpy_type(stored.dtype), stored.layout
    if dtype.itemsize != layout.itemsize:
        raise ValueError(f"{stored.dtype} does not have {layout.itemsize} bytes")
    if isinstance(part, Memory):
        return GpuArray(part, stored.first, layout, dtype)
    view = part.view(stored.first - layout.offset, layout.length or 1)
    array = sys.modules["numpy"].ndarray(layout.shape, dtype, view, layout.offset, layout.strides)
    array.flags.writeable = not part.read_only
    return array


def _torch_tensors(part: Part, tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """They share a storage with no byte to spare, since safetensors saves no other."""
    torch = sys.modules.get("torch") or _module("torch", "a tensor")
    # Naming the device keeps a default one, such as "meta", from causing a copy.
    device = torch.device(f"cuda:{gpu_at(part.pointer)}" if isinstance(part, Memory) else "cpu")

    def storage_at(start: int, length: int) -> Any:
        if isinstance(part, HostPart):
            return part.storage(start, length)
        return torch.as_tensor(part[start:start + length], device=device).untyped_storage()

    bounds = [(t.first, t.first + t.layout.length) for t in tensors.values() if t.layout.length]
    start = min((first for first, _ in bounds), default=0)
    shared = storage_at(start, max(end for _, end in bounds) - start) if bounds else None
    made = {}
    for key, (_, name, first, layout) in tensors.items():
        dtype = getattr(torch, name, None)
        if not isinstance(dtype, torch.dtype):
            raise Error("unsupported", f"this PyTorch has no type {name}; upgrade it, or use NumPy")
        if dtype.itemsize != layout.itemsize:
            raise ValueError(f"{name} does not have {layout.itemsize} bytes")
        if not layout.length:
            made[key] = torch.empty(layout.shape, dtype=dtype, device=device)
            continue
        axes = zip(layout.shape, layout.strides)
        if any(size > 1 and (step < 0 or step % layout.itemsize) for size, step in axes):
            raise Error("unsupported", "PyTorch cannot express an array's strides; use NumPy")
        strides = [abs(step) // layout.itemsize for step in layout.strides]
        index, misaligned = divmod(first - start, layout.itemsize)
        place = (storage_at(first, layout.length), 0) if misaligned else (shared, index)
        made[key] = torch.empty(0, dtype=dtype, device=device).set_(*place, layout.shape, strides)
    return made
