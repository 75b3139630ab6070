"""Tensors and arrays, taken apart into memory and a description, and put together again."""

from __future__ import annotations

import ctypes
import importlib
import sys
from typing import Any, NamedTuple

from .._errors import Error
from .._gpu.memory import Memory
from .layout import Layout
from .._gpu.order import gpu_at
from .span import Span, span_of

FRAMEWORKS = ("torch", "numpy")


class Source(NamedTuple):
    span: Span
    framework: str
    dtype: str
    gpu: int | None


class GpuArray:
    """An array in GPU memory that is not PyTorch's. `cupy.asarray` takes it without a copy."""

    def __init__(self, memory: Memory, first: int, layout: Layout, dtype: Any) -> None:
        self.memory = memory[first - layout.offset:][: layout.length]
        self.shape = layout.shape
        self.dtype = dtype
        self.__cuda_array_interface__ = {
            **memory.__cuda_array_interface__,
            "data": (memory.pointer + first, False),
            "shape": layout.shape,
            "strides": None if layout.contiguous else layout.strides,
            "typestr": dtype.str,
        }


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


def _numpy_type(name: str) -> Any:
    numpy = _module("numpy", "an array")
    if name.startswith(("bfloat", "float8_", "float6_", "float4_", "int4", "uint4")):
        _module("ml_dtypes", f"a NumPy array of {name}")
    dtype = numpy.dtype(name)
    _numpy_name(dtype)
    return dtype


def take_apart(value: Any) -> Source:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        if value.is_quantized:
            raise Error("unsupported", "it is quantized; publish its integers and scales")
        span = span_of(value.detach().resolve_conj().resolve_neg())
        gpu = value.device.index if value.is_cuda else None
        return Source(span, "torch", str(value.dtype).rpartition(".")[2], gpu)
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
        dtype = _numpy_name(value.dtype)
        # The buffer protocol has no word for some types.
        raw = numpy.asarray(value).view(f"V{value.dtype.itemsize}")
        return Source(span_of(raw), "numpy", dtype, None)
    if interface := getattr(value, "__cuda_array_interface__", None):
        span = span_of(value)
        dtype = _numpy_name(getattr(value, "dtype", None) or _numpy_type(interface["typestr"]))
        return Source(span, "numpy", dtype, gpu_at(span.pointer))
    raise Error("invalid", f"a {type(value).__name__} is not a tensor or an array; leave it out")


def without_gaps(value: Any, source: Source) -> Source:
    """A copy of a view, so that what lies between its elements is not published."""
    if source.framework == "torch":
        return take_apart(value.detach().contiguous())
    return take_apart(value.copy()) if hasattr(value, "copy") else source


class Block:
    """The bytes behind one tensor, or behind several that share memory."""

    def __init__(self, memory: Any, keep: object) -> None:
        """`memory` is a memoryview or a gpu.Memory. The tensors keep it and `keep` alive."""
        self._read_only = False
        self._torch_bytes: Any = None
        if isinstance(memory, Memory):
            self._memory: Any = Memory(memory.pointer, memory.length, (memory, keep))
        else:
            # PyTorch takes only buffers that claim to be writable.
            self._memory = (ctypes.c_ubyte * len(memory)).from_address(span_of(memory).pointer)
            vars(self._memory)["owners"] = (memory, keep)
            self._read_only = memory.readonly

    def tensor(self, framework: str, dtype: str, first: int, layout: Layout) -> Any:
        """`first` is the offset of the first element."""
        start = first - layout.offset
        if layout.length and not 0 <= start <= len(self._memory) - layout.length:
            raise ValueError("a tensor leaves its buffer")
        return (self._torch if framework == "torch" else self._numpy)(dtype, first, layout)

    def _numpy(self, name: str, first: int, layout: Layout) -> Any:
        dtype = _numpy_type(name)
        if dtype.itemsize != layout.itemsize:
            raise ValueError(f"{name} does not have {layout.itemsize} bytes")
        if isinstance(self._memory, Memory):
            return GpuArray(self._memory, first, layout, dtype)
        ndarray = sys.modules["numpy"].ndarray
        array = ndarray(layout.shape, dtype, self._memory, first, layout.strides)
        array.flags.writeable = not self._read_only
        return array

    def _torch(self, name: str, first: int, layout: Layout) -> Any:
        torch = sys.modules.get("torch") or _module("torch", "a tensor")
        dtype = getattr(torch, name, None)
        if not isinstance(dtype, torch.dtype):
            raise Error("unsupported", f"this PyTorch has no type {name}; upgrade it")
        if any(step < 0 or step % layout.itemsize for step in (first, *layout.strides)):
            raise Error("unsupported", "PyTorch cannot express an array's strides; use NumPy")
        if self._torch_bytes is None:
            if isinstance(self._memory, Memory):
                # Naming the device keeps a default one, such as "meta", from causing a copy.
                device = torch.device("cuda", gpu_at(self._memory.pointer))
                self._torch_bytes = torch.as_tensor(self._memory, device=device)
            else:
                self._torch_bytes = torch.frombuffer(self._memory, dtype=torch.uint8)
        strides = [step // layout.itemsize for step in layout.strides]
        elements = self._torch_bytes.view(dtype)
        return elements.as_strided(layout.shape, strides, first // layout.itemsize).detach()
