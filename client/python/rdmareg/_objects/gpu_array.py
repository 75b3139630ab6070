"""Hands GPU memory to the frameworks without a copy, so that what they make of it keeps it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import _native
from .._gpu import order as _order
from .._gpu import topology as _topology
from . import dlpack as _dlpack
from .layout import Layout
from .span import DEFAULT_STREAM

if TYPE_CHECKING:
    from .._gpu.memory import Memory

_NO_WAIT = -1  # As a consumer's stream.


class Exportable:
    """Adds DLPack to a class that has `__cuda_array_interface__`, which names no owner."""

    def _elements(self) -> tuple[int, Layout, str]:
        """The address of the first, their layout, and NumPy's name for their type."""
        raise NotImplementedError

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = _topology.info(_order.gpu_at(self._elements()[0]))
        return _dlpack.GPU_DEVICES[gpu.vendor], gpu.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        first, layout, dtype = self._elements()
        device = self.__dlpack_device__()
        if copy or tuple(dl_device or device) != device:
            raise BufferError("rdmareg exports memory only where it lies; copy the result")
        if stream != _NO_WAIT:
            _native.gpu_stream_wait(_order.gpu_at(first), DEFAULT_STREAM, None)
        versioned = max_version is not None and max_version[0] >= 1
        return _dlpack.wrap(first, device, dtype, layout, versioned, self)

    def __jax_array__(self) -> Any:
        """Without this, `jnp.asarray` takes the address alone, whether or not DLPack is offered."""
        import jax.dlpack

        return jax.dlpack.from_dlpack(self)


class GpuArray(Exportable):
    """An array in GPU memory that is not PyTorch's.

    `cupy.asarray`, `jax.numpy.asarray` and any `from_dlpack` take it without a copy, and keep it.
    """

    def __init__(self, memory: Memory, first: int, layout: Layout, dtype: Any) -> None:
        self.memory = memory[first - layout.offset:][: layout.length]
        self.shape = layout.shape
        self.dtype = dtype
        self._layout = layout
        self.__cuda_array_interface__ = {
            **memory.__cuda_array_interface__,
            "data": (memory.pointer + first, False),
            "shape": layout.shape,
            "strides": None if layout.contiguous else layout.strides,
            "typestr": dtype.str,
        }

    def _elements(self) -> tuple[int, Layout, str]:
        name = self.dtype.name if self.dtype.isnative else self.dtype.str
        return self.__cuda_array_interface__["data"][0], self._layout, name
