"""Finds the memory behind a Python object."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import re
import sys
import weakref
from typing import Any, Callable, NamedTuple, cast

from .. import _native
from .._errors import Error
from . import dlpack as _dlpack
from .guard import Guard
from .layout import Layout

DEFAULT_STREAM = 1

_FIELD_NAMES = re.compile(":[^:]*:")  # In a buffer's format.
_CTYPES_DATA = ctypes.Array.__mro__[1]
_NOTHING = None, None, None
# These keep their memory in place for as long as they export it. The last is our own.
_STEADY_EXPORTERS = {bytes, bytearray, mmap.mmap, type(_native.view(1, 0, False, None).obj)}


class Span(NamedTuple):
    pointer: int
    length: int
    read_only: bool
    owner: Any  # Keeps the memory where it is.
    layout: Layout
    # The stream that the object's framework would use now, if a GPU can write the memory.
    current_stream: Callable[[], int | None] | None
    guard: Guard | None


def _span(
    first: int,
    layout: Layout,
    read_only: bool,
    owner: Any,
    current_stream: Callable[[], int | None] | None = None,
    in_place: Callable[[], bool] | None = None,
    storage: Any = None,
    packed: int = 0,
) -> Span:
    """`packed` is the length of an object known to be in C order, which saves most of the work."""
    if packed:
        guard = in_place and Guard(layout, False, in_place, storage)
        return Span(first, packed, read_only, owner, layout, current_stream, guard)
    length, dense = layout.length, layout.dense
    if not length:
        return Span(first, 0, False, owner, layout, None, Guard(layout, True))
    guard = Guard(layout, not dense, in_place, storage) if in_place or not dense else None
    return Span(first - layout.offset, length, read_only, owner, layout, current_stream, guard)


def is_instance(value: Any, module: str, name: str) -> bool:
    """A program that has not imported a framework has none of its objects."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _holds_pointers() -> Error:
    return Error("invalid", "the object holds pointers to Python objects, which mean nothing to a "
                 "peer and would crash this process if overwritten")


def _check_torch(tensor: Any) -> None:
    torch: Any = sys.modules["torch"]
    if tensor.is_nested:
        raise Error("unsupported", "a nested tensor has no one layout; pass its unbind()")
    if tensor.layout != torch.strided:
        raise Error("unsupported", f"a {tensor.layout} tensor has no address; pass its indices and "
                    "values, or its to_dense()")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise Error("unsupported", f"a tensor on {tensor.device} has no address")
    if tensor.is_conj() or tensor.is_neg():
        raise Error("unsupported", "the tensor's memory holds the conjugates or the negatives of "
                    "its values; pass its resolve_conj().resolve_neg()")
    if tensor.is_quantized and tensor.dtype in (torch.quint4x2, torch.quint2x4):
        raise Error("unsupported", "the elements are not whole bytes; pass its int_repr()")


def _of_torch(tensor: Any) -> Span:
    """PyTorch's protocols refuse parameters, its newer types, and any GPU but the current one."""
    torch: Any = sys.modules["torch"]
    _check_torch(tensor)
    shape, strides, itemsize = tensor.shape, tensor.stride(), tensor.element_size()
    layout = Layout(tuple(shape), tuple([step * itemsize for step in strides]), itemsize)
    if not (count := tensor.numel()):
        return _span(0, layout, False, tensor)
    packed = count * itemsize if tensor.is_contiguous() else 0
    storage = tensor.untyped_storage()
    end = tensor.storage_offset() * itemsize + (packed or layout.length)
    if storage.nbytes() < end:
        raise Error("stale", f"the tensor needs {end} bytes, but its storage has been resized to "
                    f"{storage.nbytes()}; give it memory first")
    try:
        first = storage.data_ptr() and tensor.data_ptr()
    except RuntimeError:
        first = 0
    if not first:
        raise Error("unsupported", f"this {type(tensor).__name__} only wraps others; pass those")

    def current_stream() -> int | None:
        if tensor.is_cuda or (torch.cuda.is_initialized() and tensor.is_pinned()):
            device = tensor.device if tensor.is_cuda else None
            return torch.cuda.current_stream(device).cuda_stream or DEFAULT_STREAM
        return None

    def in_place() -> bool:
        if storage.nbytes() < end or tensor.data_ptr() != first:
            return False
        if tensor.shape == shape and tensor.stride() == strides:
            return True
        # Such calls as `unsqueeze_` and `t_` leave a tensor all of its bytes.
        size = tensor.element_size()
        now = Layout.of(tensor.shape, [step * size for step in tensor.stride()], size)
        same = sorted(now._axes()) == sorted(layout._axes()) and size == itemsize
        return now.length >= layout.length and (now.dense or same)

    # The storage too, since assigning to `tensor.data` would let go of it.
    return _span(first, layout, False, (tensor, storage), current_stream, in_place, storage, packed)


def _of_jax(array: Any) -> Span:
    """JAX's arrays are immutable once computed, but none of its protocols says both."""
    if array.is_deleted():
        raise Error("stale", "the array has been deleted or donated")
    if len(array.devices()) > 1:
        raise Error("unsupported", "the array is on several devices; pass the `data` of each of "
                    "its addressable_shards")
    if not is_instance(array.dtype, "numpy", "dtype"):
        raise Error("unsupported", "JAX hides the memory of random keys; pass their key_data")
    array.block_until_ready()
    pointer, layout, _, _ = _dlpack.export(array)
    if not layout.length:
        return _span(0, layout, True, array)
    # A capsule keeps the memory through `delete`, but on a GPU it makes donation an error. So only
    # operations in flight have one.
    pin = functools.partial(_dlpack.capsule_of, array)
    guard = Guard(layout, not layout.dense, lambda: not array.is_deleted(), pin=pin)
    return Span(pointer, layout.length, True, array, layout, None, guard)


def _of_numpy(array: Any) -> Span:
    dtype = array.dtype
    if dtype.hasobject:
        raise _holds_pointers()
    if dtype.names and is_instance(array.base, "numpy", "ndarray"):
        all_fields = array.base.dtype.fields or {}
        if set(dtype.names) < set(all_fields) and dtype.itemsize == array.base.itemsize:
            hidden = {at for _, at, *_ in all_fields.values()}
            if hidden - {at for _, at, *_ in dtype.fields.values()}:
                raise Error("invalid", "the view leaves out fields that lie between its own; pass "
                            "one field, the whole array, or a copy from repack_fields")
    try:
        return _of_view(memoryview(array))
    except (TypeError, ValueError):
        # The buffer protocol has no word for some types, such as bfloat16 and datetime64.
        raw = sys.modules["numpy"].asarray(array).view(f"V{dtype.itemsize}")
        raw.flags.writeable &= is_instance(array, "numpy", "ndarray")  # A scalar was copied.
        return _of_view(memoryview(raw))


def _exporter(memory: Any) -> Any:
    """The object at the end of a chain of views, whose memory they all show."""
    while True:
        if is_instance(memory, "numpy", "ndarray"):
            base = memory.base
        elif isinstance(memory, memoryview):
            base = memory.obj
        elif isinstance(memory, _CTYPES_DATA):
            base = getattr(memory, "_b_base_")
        elif type(memory).__module__.startswith("numpy"):  # As `as_strided` puts in the chain.
            base = getattr(memory, "base", None)
        else:
            base = None
        if base is None:
            return memory
        memory = base


def _has_objects(kind: Any) -> bool:
    """For a ctypes type. The buffer format of a union or a packed structure is just "B"."""
    if issubclass(kind, ctypes.Array):
        return _has_objects(kind._type_)
    fields = (field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
    return issubclass(kind, ctypes.py_object) or any(_has_objects(field[1]) for field in fields)


def _of_view(view: memoryview) -> Span:
    if view.suboffsets or ("O" in view.format and "O" in _FIELD_NAMES.sub("", view.format)):
        raise _holds_pointers()
    hold, in_place, storage = _NOTHING if type(view.obj) in _STEADY_EXPORTERS else _steady(view)
    layout = Layout(view.shape or (), view.strides or (), view.itemsize)
    first, packed = _native.address_of(view), view.nbytes if view.c_contiguous else 0
    return _span(first, layout, view.readonly, (view, hold), None, in_place, storage, packed)


def _steady(view: memoryview) -> tuple[Any, Callable[[], bool] | None, Any]:
    """What keeps a view's memory in place; or else a check of that, and any PyTorch storage."""
    exporter = _exporter(view.obj)
    if is_instance(exporter, "numpy", "ndarray"):
        # `resize(refcheck=False)` ignores views and buffer exports, but not weak references.
        return weakref.ref(exporter), None, None
    if isinstance(exporter, _CTYPES_DATA):
        if isinstance(view.obj, _CTYPES_DATA) and _has_objects(type(view.obj)):
            raise _holds_pointers()
        return None, _stays(exporter, ctypes.addressof), None  # ctypes.resize moves it.
    if is_instance(exporter, "torch", "Tensor"):
        storage = exporter.untyped_storage()
        return None, _stays(storage, type(storage).data_ptr), storage
    try:
        # NumPy gives up its buffer export at once, and only that keeps an mmap from being closed.
        return memoryview(exporter), None, None
    except (BufferError, TypeError, ValueError):
        return _NOTHING


def _stays(owner: Any, address: Callable[[Any], int]) -> Callable[[], bool]:
    before = address(owner)
    return lambda: address(owner) == before


def _of_buffer(memory: Any) -> Span | None:
    try:
        view = memoryview(memory)
    except TypeError:
        return None
    return _of_view(view)


def _of_cuda_array(array: Any) -> Span | None:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        return None
    if interface.get("mask") is not None:
        raise Error("unsupported", "the array is masked; register its data")
    kind, size = interface["typestr"][1], interface["typestr"][2:].partition("[")[0]
    if kind == "O":
        raise _holds_pointers()

    def current_stream() -> int | None:
        now = array.__cuda_array_interface__
        if now["version"] >= 3:
            return cast("int | None", now.get("stream"))
        if hasattr(array, "__dlpack__"):  # Before version 3, only this orders the owner's work.
            with contextlib.suppress(BufferError):
                _dlpack.capsule_of(array)
        return DEFAULT_STREAM

    pointer, read_only = interface["data"]
    itemsize = int(size) * (4 if kind == "U" else 1)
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


def _readers(memory: Any) -> tuple[Callable[[Any], Span | None], ...]:
    if isinstance(memory, (memoryview, bytes, bytearray)):
        return (_of_buffer,)
    if is_instance(memory, "torch", "Tensor"):
        return (_of_torch,)
    if is_instance(memory, "numpy", "ndarray") or is_instance(memory, "numpy", "generic"):
        return (_of_numpy,)
    if is_instance(memory, "jax", "Array"):
        return (_of_jax,)
    return _of_buffer, _of_cuda_array, _of_dlpack


def span_of(memory: Any, remote_write: bool = False) -> Span:
    refusal = None
    for read in _readers(memory):
        try:
            span = read(memory)
        except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
            # An object may have a protocol that cannot describe its type, and another that can.
            refusal = refusal or error
            continue
        if span is None:
            continue
        if remote_write and span.guard and span.guard.partial and not span.layout.dense:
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
