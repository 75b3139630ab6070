"""RDMA memory registration through the host's rdmareg daemon.

    with rdmareg.connect() as client:
        lease = client.register(tensor, access="r")
        print(lease.address, lease.rkey)
"""

import importlib as _importlib
import sys as _sys
from typing import Any as _Any

from . import gpu
from ._client import Client, Event, Statistics, Verbs, connect
from ._describe import Description, Device, Host, Port, Usage, probe
from ._errors import Error
from ._memory.lease import Lease, Segment, release
from ._memory.register import FdRange
from ._names.buffers import NamedLease, NameInfo, NamePart
from ._names.draft import Draft
from ._names.lock import NameLock
from ._names.manifest import Manifest, ManifestPart
from ._names.model import Model
from ._native import version as _version
from ._objects.gpu_array import GpuArray
from ._objects.layout import Layout
from ._peers.peer import Peer, Rail, Transfer
from ._peers.server import Notice, Server
from ._transfer.endpoint import Endpoint, EndpointInfo
from ._transfer.operations import Operation, Pages
from ._transfer.peers import Address, Remote
from ._transfer.queue import Completion, Queue

__version__ = _version()

__all__ = [
    "Address",
    "Client",
    "Completion",
    "Description",
    "Device",
    "Draft",
    "Endpoint",
    "EndpointInfo",
    "Error",
    "Event",
    "FdRange",
    "GpuArray",
    "Host",
    "Layout",
    "Lease",
    "Manifest",
    "ManifestPart",
    "Model",
    "NameInfo",
    "NameLock",
    "NamePart",
    "NamedLease",
    "Notice",
    "Operation",
    "Pages",
    "Peer",
    "Port",
    "Queue",
    "Rail",
    "Remote",
    "Segment",
    "Server",
    "Statistics",
    "Transfer",
    "Usage",
    "Verbs",
    "connect",
    "gpu",
    "probe",
    "release",
]


def __getattr__(name: str) -> _Any:
    """The adapters are imported on first use, since most programs need none of them."""
    if name in ("pytorch", "transformers"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# A pickle names the module of each class. Ours name the public one, wherever the class is defined.
for _module in (_sys.modules[__name__], gpu):
    for _name in _module.__all__:
        if isinstance(_value := getattr(_module, _name), type):
            _value.__module__ = _module.__name__

# The pickles of the first release name the private modules that it had.
for _name in """
    direct endpoint gpu_memory gpu_topology layout lease manifest named operations peers queue
    register tensors
""".split():
    _sys.modules[f"{__name__}._{_name}"] = gpu if "gpu" in _name else _sys.modules[__name__]
