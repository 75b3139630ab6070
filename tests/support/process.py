"""Clients in other processes, and as other users."""

import ctypes
import os
import pickle
import resource
import socket
import subprocess
import sys
import textwrap
from multiprocessing.connection import Connection
from pathlib import Path

from .machine import public_out
from .waiting import DEADLINE

_CLONE_NEWNS, _MS_REC, _MS_PRIVATE = 0x20000, 0x4000, 0x40000

# Passed as text, since the other user may be unable to read the checkout.
PROGRAM = "\n".join(
    Path(__file__).with_name(name).read_text() for name in ("memory.py", "process_main.py")
)


def _hide(folder):
    """Covers `folder` with an empty one, for this process alone."""
    libc = ctypes.CDLL(None, use_errno=True)
    if (libc.unshare(_CLONE_NEWNS) or libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None)
            or libc.mount(b"none", os.fsencode(folder), b"tmpfs", 0, b"mode=755")):
        raise OSError(ctypes.get_errno(), f"cannot hide {folder}")


def _options(uid, gid=None, groups=(), memlock=None, nics=True, env=None):
    """Arguments for Popen.

    Another user gets no locked memory unless `memlock` gives some. With nics=False,
    /dev/infiniband is empty.
    """
    if uid is not None:
        if os.geteuid() != 0:
            import pytest
            pytest.skip("only root can run a process as another user")
        memlock = memlock or 0

    def restrict():
        if not nics and os.path.isdir("/dev/infiniband"):
            _hide("/dev/infiniband")
        if memlock is not None:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock, memlock))
        if uid is not None:
            os.setgroups(groups)
            os.setgid(uid if gid is None else gid)
            os.setuid(uid)

    out = public_out()
    env = {**os.environ, "PYTHONPATH": out / "python", "LD_LIBRARY_PATH": out / "lib",
           **(env or {})}
    # With a preexec_fn the child runs gRPC's fork handlers, which qemu-user does not survive.
    return {"env": {name: str(value) for name, value in env.items()}, "cwd": "/",
            "preexec_fn": None if nics and memlock is None else restrict}


def run_as(uid, *command, **identity):
    """Runs a program to its end as `uid`, capturing its output. Ours are in public_out()."""
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE,
                          **_options(uid, **identity))


class RemoteError(Exception):
    """An exception in a Process. `reason` is that of a rdmareg.Error, else None."""

    def __init__(self, kind, message, reason, trace):
        super().__init__(trace)
        self.kind, self.message, self.reason = kind, message, reason


class Process:
    """Another Python process that runs code on request, and keeps its variables in between.

        with Process(uid=1000, env={"RDMAREG_DIR": daemon.client_dir}) as other:
            other.run("client = rdmareg.connect(); fd = memfd(size)", size=4096)
            rkey = other.run("lease = client.register_fd(fd, 0, 4096); lease.rkey")

    It starts with `rdmareg`, `os` and everything in memory.py imported.
    """

    def __init__(self, uid=None, **identity):
        options = _options(uid, **identity)
        self._socket, theirs = socket.socketpair()
        self._channel = Connection(os.dup(self._socket.fileno()))
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", PROGRAM, str(theirs.fileno())],
                pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, **options)
        self.pid = self._process.pid

    def run(self, code, /, **variables):
        """Sets the variables, runs the code, and returns the value of its last expression."""
        self.start(code, **variables)
        return self.result()

    def start(self, code, /, **variables):
        """Like run(), without waiting for result()."""
        self._channel.send((textwrap.dedent(code), variables))

    def result(self, timeout=DEADLINE):
        assert self._channel.poll(timeout), f"process {self.pid} gave no answer in {timeout} s"
        try:
            value, error = pickle.loads(self._channel.recv_bytes())
        except (EOFError, ConnectionError):
            raise AssertionError(f"process {self.pid} ended with {self._process.wait()}") from None
        if error:
            raise RemoteError(*error)
        return value

    def send_fd(self, fd):
        """Gives the process a copy of `fd`, and returns its number there."""
        self.start("receive_fd()")
        socket.send_fds(self._socket, [b"."], [fd])
        return self.result()

    def kill(self):
        """SIGKILL: the process gets no chance to clean up."""
        self._process.kill()
        self._process.wait()
        self._channel.close()
        self._socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
