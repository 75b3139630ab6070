from __future__ import annotations

from ctypes import POINTER, c_char, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass

from .._errors import Error
from .._native import Sized, checked, declare, decode, encode, unsigned

_VENDORS = {"cuda": 1, "hip": 2}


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


class _Runtime(Sized):
    _fields_ = [("major", c_uint32), ("minor", c_uint32), ("gpu_count", c_int32)]


class _Info(Sized):
    _fields_ = [
        ("vendor", c_uint32),
        ("ordinal", c_int32),
        ("memory_bytes", c_uint64),
        ("bar1_bytes", c_uint64),
        ("dmabuf", c_uint32),
        ("pci_address", c_char * 20),
        ("uuid", c_char * 48),
        ("name", c_char * 128),
        ("why_not", c_char * 256),
    ]


class _Link(Sized):
    _fields_ = [("type", c_uint32), ("peer_access", c_uint32)]


_get_runtime = checked("gpu_get_runtime", c_uint32, POINTER(_Runtime))
_count = declare("gpu_count", c_int32)
_get_info = checked("gpu_get_info", c_int32, POINTER(_Info))
_find = checked("gpu_find", c_char_p, POINTER(c_int32))
_get_link = checked("gpu_get_link", c_int32, c_int32, POINTER(_Link))
_link_name = declare("gpu_link_name", c_char_p, c_uint32)
_enable_peer = checked("gpu_enable_peer", c_int32, c_int32)
_primary_context = checked("gpu_primary_context", c_int32, POINTER(c_void_p))
_memory_info = checked("gpu_memory_info", c_int32, POINTER(c_uint64), POINTER(c_uint64))


def number(gpu: int) -> int:
    return unsigned(gpu, "the GPU's number", 31, "not_found")


def runtime(vendor: str) -> Runtime:
    """Starts "cuda" or "hip", or raises with the reason why it cannot."""
    if vendor not in _VENDORS:
        raise Error("invalid", f"the vendor is {vendor!r}; use 'cuda' or 'hip'")
    raw = _Runtime()
    _get_runtime(_VENDORS[vendor], raw)
    return Runtime((raw.major, raw.minor), raw.gpu_count)


def count() -> int:
    """The number of GPUs of both vendors: 0 where no runtime starts."""
    return int(_count())


def info(gpu: int = 0) -> Info:
    raw = _Info()
    _get_info(number(gpu), raw)
    return Info(
        vendor=next((name for name, code in _VENDORS.items() if code == raw.vendor), "unknown"),
        ordinal=raw.ordinal,
        name=decode(raw.name),
        uuid=decode(raw.uuid),
        pci_address=decode(raw.pci_address),
        memory_bytes=raw.memory_bytes,
        bar1_bytes=raw.bar1_bytes or None,
        dmabuf=bool(raw.dmabuf),
        why_not=decode(raw.why_not),
    )


def find(uuid: str) -> int:
    """The number that a GPU has in this process."""
    gpu = c_int32()
    _find(encode(uuid, "the UUID"), gpu)
    return gpu.value


def link(gpu: int, peer: int) -> Link:
    raw = _Link()
    _get_link(number(gpu), number(peer), raw)
    return Link(decode(_link_name(raw.type)), bool(raw.peer_access))


def enable_peer(gpu: int, peer: int) -> None:
    """Lets `gpu` reach the memory of `peer`."""
    _enable_peer(number(gpu), number(peer))


def primary_context(gpu: int = 0) -> int | None:
    """The CUcontext, retained for good. HIP has none."""
    context = c_void_p()
    _primary_context(number(gpu), context)
    return context.value


def memory_info(gpu: int = 0) -> tuple[int, int]:
    """Free and total bytes."""
    free, total = c_uint64(), c_uint64()
    _memory_info(number(gpu), free, total)
    return free.value, total.value
