"""RDMA memory registration through the host's rdmareg daemon.

    with rdmareg.connect() as client:
        lease = client.register(tensor, access="r")
        print(lease.address, lease.rkey)
"""

from . import gpu
from ._client import Client, Event, Statistics, connect
from ._describe import Description, Device, Host, Port, Usage, probe
from ._errors import Error
from ._layout import Layout
from ._lease import Lease, Segment, release
from ._native import version as _version
from ._register import FdRange

__version__ = _version()

__all__ = [
    "Client",
    "Description",
    "Device",
    "Error",
    "Event",
    "FdRange",
    "Host",
    "Layout",
    "Lease",
    "Port",
    "Segment",
    "Statistics",
    "Usage",
    "connect",
    "gpu",
    "probe",
    "release",
]
