"""A peer that uses plain libibverbs and nothing of ours: tests/guest/verbs_peer.cc."""

import collections
import enum
import ipaddress
import mmap
import os
import select
import subprocess

from .machine import OUT
from .memory import memfd
from .waiting import DEADLINE

# All that one side needs to know of the other. `mtu` is in bytes.
Address = collections.namedtuple("Address", "gid qpn psn mtu lid", defaults=[0])
Completion = collections.namedtuple("Completion", "status length immediate")


class Status(enum.IntEnum):
    """enum ibv_wc_status."""

    SUCCESS = 0
    LOCAL_LENGTH_ERROR = 1
    LOCAL_PROTECTION_ERROR = 4
    FLUSHED = 5
    REMOTE_INVALID_REQUEST = 9
    REMOTE_ACCESS_ERROR = 10
    REMOTE_OPERATION_ERROR = 11
    RETRIES_EXCEEDED = 12
    RECEIVER_NOT_READY = 13


class Peer:
    """One process with one queue pair at a time.

    Operations wait for their completion. They use the start of `memory`, which the other side
    can reach too, at `address` with `rkey`.
    """

    def __init__(self, device="rxe0", port=1, gid_index=1, size=4 << 20):
        fd = memfd(size)
        self.memory = mmap.mmap(fd, size)
        self._process = subprocess.Popen(
            [OUT / "test/verbs_peer", device, str(port), str(gid_index), str(fd)],
            pass_fds=[fd], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        os.close(fd)
        self.address, self.rkey = map(int, self._answer())

    def open(self, transport="rc"):
        """Replaces the queue pair with a fresh one, and returns its Address."""
        gid, *numbers = self._ask("open", transport)
        return Address(ipaddress.IPv6Address(gid), *map(int, numbers))

    def connect(self, gid, qpn, psn, mtu, lid=0):
        self._ask("connect", ipaddress.IPv6Address(gid), qpn, psn, mtu, lid)

    def pair(self, endpoint):
        """Connects a fresh queue pair and one of our endpoints to each other."""
        import rdmareg

        endpoint.connect(self._introduce(rdmareg, endpoint.address))
        return endpoint

    def pair_with(self, process):
        """The same with a new endpoint of `client` in a Process, which calls it `endpoint`."""
        import rdmareg

        theirs = process.run("endpoint = client.endpoint(); bytes(endpoint.address)")
        ours = self._introduce(rdmareg, rdmareg.Address.parse(theirs))
        process.run("endpoint.connect(address)", address=bytes(ours))

    def write(self, address, rkey, data, immediate=None):
        """Returns the Status."""
        return self._put("write", data, address, rkey, immediate)

    def send(self, data, immediate=None):
        return self._put("send", data, 0, 0, immediate)

    def read(self, address, rkey, length):
        """Returns the Status and the bytes, which are zero where nothing arrived."""
        self.memory[:length] = bytes(length)
        return self._post("read", length, address, rkey), self.memory[:length]

    def fetch_add(self, address, rkey, amount):
        """Returns the Status and the value before."""
        return self._atomic("fetch_add", address, rkey, amount)

    def compare_swap(self, address, rkey, expected, new):
        return self._atomic("compare_swap", address, rkey, expected, new)

    def receive(self, offset, length):
        """Posts a receive into `memory`, whose Completion received() waits for."""
        self._ask("receive", offset, length)

    def received(self):
        status, length, immediate = map(int, self._ask("received"))
        return Completion(Status(status), length, None if immediate < 0 else immediate)

    def kill(self):
        self._process.kill()
        self._process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self._process.returncode is None:
            self.kill()

    def _introduce(self, rdmareg, theirs):
        ours = self.open(theirs.transport)
        self.connect(theirs.gid, theirs.qp_number, theirs.psn, theirs.mtu, theirs.lid)
        return rdmareg.Address(gid=ours.gid, qp_number=ours.qpn, psn=ours.psn, mtu=ours.mtu,
                               lid=ours.lid, transport=theirs.transport)

    def _put(self, operation, data, address, rkey, immediate):
        self.memory[:len(data)] = data
        if immediate is not None:
            operation += "_immediate"
        return self._post(operation, len(data), address, rkey, immediate or 0)

    def _atomic(self, operation, address, rkey, *operands):
        status = self._post(operation, 8, address, rkey, *operands)
        return status, memoryview(self.memory[:8]).cast("Q")[0]

    def _post(self, operation, length, address, rkey, a=0, b=0):
        return Status(int(self._ask("post", operation, 0, length, address, rkey, a, b)[0]))

    def _ask(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        assert select.select([self._process.stdout], [], [], DEADLINE)[0], "the peer is silent"
        words = self._process.stdout.readline().split()
        assert words, f"the peer ended with {self._process.wait()}"
        return words
