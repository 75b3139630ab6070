"""A server and a dialler, each with a client of its own."""

import contextlib
import dataclasses

import pytest
import rdmareg

from tests.support import DEADLINE, wait_until

SECRET = b"what both sides know"
KIB, MIB = 1 << 10, 1 << 20


def connect(daemon):
    return rdmareg.connect(str(daemon.client_dir), timeout=DEADLINE)


@contextlib.contextmanager
def refused(reason, words=""):
    with pytest.raises(rdmareg.Error, match=words or None) as caught:
        yield
    assert caught.value.reason == reason, caught.value


@dataclasses.dataclass
class Pair:
    here: rdmareg.Client
    there: rdmareg.Client
    server: rdmareg.Server
    peer: rdmareg.Peer

    def offer(self, size, access="rw", name="pool"):
        """Returns the server's lease and the dialler's remote."""
        lease = self.there.allocate(size)
        self.server.offer(name, lease, access)
        return lease, self.peer.lookup(name)

    def source(self, data):
        lease = self.here.allocate(len(data))
        lease.memory[:] = data
        return lease

    def notices(self):
        taken = []
        with refused("timeout"):
            while True:
                taken.append(self.server.next_notice(0).data)
        return taken

    def moved(self, kind):
        return sum(rail.bytes for rail in self.peer.rails if rail.kind == kind)

    def wait_for_rails(self, count):
        wait_until(lambda: [(r.kind, r.state) for r in self.peer.rails].count(("rdma", "up"))
                   == count, lambda: f"{count} rails in {self.peer.rails}")


@contextlib.contextmanager
def joined(near, far, listen=None, **dial):
    with connect(near) as here, connect(far) as there:
        server = there.listen("127.0.0.1:0", secret=SECRET, **(listen or {}))
        yield Pair(here, there, server, here.dial(server.address, secret=SECRET, **dial))


def wait_for_event(client, kind):
    return wait_until(lambda: [e for e in client.process_events() if e.kind == kind], kind)[0]


class Faults:
    """Soft NICs, each with a folder of faults."""

    def __init__(self, folder, count):
        self._folders = [folder / f"soft{index}" for index in range(count)]
        for each in self._folders:
            each.mkdir()
        self.devices = [f"soft:faults={each}" for each in self._folders]

    def start(self, index, fault, text=""):
        (self._folders[index] / fault).write_text(text)

    def stop(self, index, fault):
        (self._folders[index] / fault).unlink()
