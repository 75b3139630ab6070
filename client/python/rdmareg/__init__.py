"""RDMA memory registration through the host's rdmareg daemon.

    with rdmareg.connect() as client:
        lease = client.register(tensor, access="r")
        print(lease.address, lease.rkey)
"""

from . import gpu
from ._client import Client, Event, Statistics, connect
from ._describe import Description, Device, Host, Port, Usage, probe
from ._direct import Verbs
from ._endpoint import Endpoint, EndpointInfo
from ._errors import Error
from ._layout import Layout
from ._lease import Lease, Segment, release
from ._manifest import Manifest, ManifestPart
from ._model import Model
from ._named import NamedLease, NameInfo, NamePart
from ._native import version as _version
from ._operations import Operation, Pages
from ._peers import Address, Remote
from ._queue import Completion, Queue
from ._register import FdRange
from ._tensors import GpuArray

__version__ = _version()

__all__ = [
    "Address",
    "Client",
    "Completion",
    "Description",
    "Device",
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
    "NamePart",
    "NamedLease",
    "Operation",
    "Pages",
    "Port",
    "Queue",
    "Remote",
    "Segment",
    "Statistics",
    "Usage",
    "Verbs",
    "connect",
    "gpu",
    "probe",
    "release",
]
