from __future__ import annotations

from dataclasses import dataclass

from .. import _native


@dataclass(frozen=True)
class Runtime:
    version: tuple[int, int]
    gpu_count: int


@dataclass(frozen=True)
class Info:
    vendor: str  # "cuda" or "hip".
    ordinal: int  # In that runtime.
    name: str
    uuid: str
    pci_address: str
    memory_bytes: int
    bar1_bytes: int | None  # The window through which a NIC reaches that memory.
    dmabuf: bool
    why_not: str  # Without dma-buf: the cause and the remedy.


@dataclass(frozen=True)
class Link:
    type: str  # "self", "pcie", "nvlink", "nvswitch" or "xgmi".
    peer_access: bool


def runtime(vendor: str) -> Runtime:
    """Starts "cuda" or "hip", or raises with the reason why it cannot."""
    return _native.gpu_runtime(vendor)


def count() -> int:
    """The number of GPUs of both vendors: 0 where no runtime starts."""
    return _native.gpu_count()


def info(gpu: int = 0) -> Info:
    return _native.gpu_info(gpu)


def find(uuid: str) -> int:
    """The number that a GPU has in this process."""
    return _native.gpu_find(uuid)


def link(gpu: int, peer: int) -> Link:
    return _native.gpu_link(gpu, peer)


def enable_peer(gpu: int, peer: int) -> None:
    """Lets `gpu` reach the memory of `peer`."""
    _native.gpu_enable_peer(gpu, peer)


def primary_context(gpu: int = 0) -> int | None:
    """The CUcontext, retained for good. HIP has none."""
    return _native.gpu_primary_context(gpu)


def memory_info(gpu: int = 0) -> tuple[int, int]:
    """Free and total bytes."""
    return _native.gpu_memory_info(gpu)
