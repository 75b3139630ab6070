"""Devices, quota and what the host can do."""

from __future__ import annotations

import os
from dataclasses import dataclass

from . import _native
from ._errors import Error


@dataclass(frozen=True)
class Port:
    number: int
    active: bool
    mtu: int
    link_layer: str
    interface: str
    addresses: list[str]
    speed_mbps: int | None = None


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
    guid: int = 0  # The system image GUID, which all functions of one card share.
    gpudirect: bool = False  # It can move the bytes of a GPU's dma-buf. Software NICs cannot.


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


def probe(directory: str | os.PathLike[str] | None = None, *, timeout: float | None = None) -> Host:
    """Says what this host can do. It works without a daemon too."""
    return _native.probe(directory, timeout)
