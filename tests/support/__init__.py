"""What the end-to-end tests share. The fixtures are in tests/conftest.py."""

from .daemon import Daemon
from .machine import MACHINE, OUT, ROOT, public_folder, public_out
from .memory import PAGE, memfd, pattern, udmabuf
from .peer import Peer, Status
from .process import Process, RemoteError, run_as
from .waiting import DEADLINE, wait_until

__all__ = [
    "DEADLINE", "MACHINE", "OUT", "PAGE", "ROOT", "Daemon", "Peer", "Process", "RemoteError",
    "Status", "memfd", "pattern", "public_folder", "public_out", "run_as", "udmabuf", "wait_until",
]
