"""Devices, quota and what the host can do."""

from __future__ import annotations

import os
from ctypes import POINTER, Structure, byref
from ctypes import c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from ._errors import Error
from ._native import checked, declare, decode, error_of
from ._memory.options import connect_options


@dataclass(frozen=True)
class Port:
    number: int
    active: bool
    mtu: int
    link_layer: str
    interface: str
    addresses: list[str]


@dataclass(frozen=True)
class Device:
    name: str
    provider: str
    health: str
    pci_address: str
    max_region_bytes: int
    numa_node: int | None
    draining: bool
    dmabuf: bool
    direct: bool
    ports: list[Port]


@dataclass(frozen=True)
class Usage:
    used: int
    limit: int


@dataclass(frozen=True)
class Description:
    """The daemon as one tenant sees it. `skipped` says why each unused NIC is not used."""

    release: str
    tenant: str
    epoch: int
    devices: list[Device]
    skipped: dict[str, str]
    quota: dict[str, Usage]
    direct_allowed: bool


@dataclass(frozen=True)
class Host:
    """What this host can do for this process. Either `daemon` or `error` is None."""

    directory: str
    daemon: Description | None
    error: Error | None
    memfd: bool
    udmabuf: bool
    cuda: bool
    hip: bool


class _Port(Structure):
    _fields_ = [
        ("number", c_uint32),
        ("active", c_uint32),
        ("mtu", c_uint32),
        ("link_layer", c_char_p),
        ("interface", c_char_p),
        ("addresses", POINTER(c_char_p)),
        ("address_count", c_size_t),
    ]

    def unpack(self) -> Port:
        return Port(
            self.number,
            bool(self.active),
            self.mtu,
            decode(self.link_layer),
            decode(self.interface),
            [decode(address) for address in self.addresses[: self.address_count]],
        )


class _Device(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("provider", c_char_p),
        ("health", c_char_p),
        ("pci_address", c_char_p),
        ("max_region_bytes", c_uint64),
        ("numa_node", c_int32),
        ("draining", c_uint32),
        ("dmabuf", c_uint32),
        ("direct", c_uint32),
        ("ports", POINTER(POINTER(_Port))),
        ("port_count", c_size_t),
    ]

    def unpack(self) -> Device:
        return Device(
            decode(self.name),
            decode(self.provider),
            decode(self.health),
            decode(self.pci_address),
            self.max_region_bytes,
            self.numa_node if self.numa_node >= 0 else None,
            bool(self.draining),
            bool(self.dmabuf),
            bool(self.direct),
            _unpack_all(self.ports, self.port_count),
        )


class _Skipped(Structure):
    _fields_ = [("name", c_char_p), ("why", c_char_p)]

    def unpack(self) -> tuple[str, str]:
        return decode(self.name), decode(self.why)


class _Usage(Structure):
    _fields_ = [("resource", c_char_p), ("used", c_uint64), ("limit", c_uint64)]

    def unpack(self) -> tuple[str, Usage]:
        return decode(self.resource), Usage(self.used, self.limit)


class _Description(Structure):
    _fields_ = [
        ("release", c_char_p),
        ("tenant", c_char_p),
        ("epoch", c_uint64),
        ("devices", POINTER(POINTER(_Device))),
        ("device_count", c_size_t),
        ("skipped", POINTER(POINTER(_Skipped))),
        ("skipped_count", c_size_t),
        ("usage", POINTER(POINTER(_Usage))),
        ("usage_count", c_size_t),
        ("direct_allowed", c_uint32),
    ]

    def unpack(self) -> Description:
        return Description(
            decode(self.release),
            decode(self.tenant),
            self.epoch,
            _unpack_all(self.devices, self.device_count),
            dict(_unpack_all(self.skipped, self.skipped_count)),
            dict(_unpack_all(self.usage, self.usage_count)),
            bool(self.direct_allowed),
        )


class _Host(Structure):
    _fields_ = [
        ("directory", c_char_p),
        ("daemon", POINTER(_Description)),
        ("message", c_char_p),
        ("reason", c_int32),
        ("memfd", c_uint32),
        ("udmabuf", c_uint32),
        ("cuda", c_uint32),
        ("hip", c_uint32),
    ]

    def unpack(self) -> Host:
        return Host(
            os.fsdecode(self.directory),
            self.daemon.contents.unpack() if self.daemon else None,
            error_of(self.reason, self.message) if self.reason else None,
            bool(self.memfd),
            bool(self.udmabuf),
            bool(self.cuda),
            bool(self.hip),
        )


def _unpack_all(pointers: Any, count: int) -> list[Any]:
    return [pointer.contents.unpack() for pointer in pointers[:count]]


_describe = checked("describe", c_void_p, c_char_p, c_void_p)
_free_description = declare("description_free", None, c_void_p)
_probe = checked("probe", c_void_p, c_void_p)
_free_host = declare("host_free", None, c_void_p)


def describe(client: int, near: bytes | None) -> Description:
    raw = POINTER(_Description)()
    _describe(client, near, byref(raw))
    try:
        return raw.contents.unpack()
    finally:
        _free_description(raw)


def probe(directory: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> Host:
    """Says what this host can do. It works without a daemon too."""
    raw = POINTER(_Host)()
    _probe(byref(connect_options(directory, timeout)), byref(raw))
    try:
        return raw.contents.unpack()
    finally:
        _free_host(raw)
