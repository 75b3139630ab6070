"""Two daemons with two Soft-RoCE NICs each, and checked transfers while parts of them fail."""

import concurrent.futures
import contextlib
import itertools
import subprocess
import threading

import pytest
import rdmareg

from tests.peers.support import KIB, SECRET, connect
from tests.support import DEADLINE, pattern, wait_until

pytestmark = pytest.mark.guest

SIZE, SLOTS = 512 * KIB, 4

# It checks each slot at the moment that its notice arrives, and spoils it for the next round.
TARGET = """
    import threading
    client = rdmareg.connect(timeout=deadline)
    pool = bytearray(size * slots) if staged else client.allocate(size * slots).memory
    server = client.listen(address, secret=secret)
    server.offer("pool", client.register(pool), "w")
    seen, checked = [], threading.Semaphore(0)

    def check():
        while True:
            number = int(server.next_notice(1e6).data)
            slot = memoryview(pool)[number % slots * size:][:size]
            seen.append((number, slot == pattern(size, number % 3)))
            slot[:] = bytes(size)
            checked.release()

    threading.Thread(target=check, daemon=True).start()
    server.address
"""


def run(command):
    subprocess.run(command.split(), check=True)


@pytest.fixture
def nics():
    """Two cables, with an a and a b end each."""
    for cable in 0, 1:
        run(f"ip link add a{cable} mtu 9000 type veth peer name b{cable} mtu 9000")
        for host, end in enumerate("ab", 1):
            run(f"ip address add 198.51.100.{4 * cable + host}/30 dev {end}{cable}")
            run(f"ip link set {end}{cable} up")
            run(f"rdma link add rxe_{end}{cable} type rxe netdev {end}{cable}")
    yield
    for cable in 0, 1:
        run(f"ip link delete a{cable}")


class Stream:
    """Numbered writes, each into a slot that the target has finished with."""

    def __init__(self, client, peer, target):
        self.peer, self.target, self.numbers = peer, target, itertools.count()
        self.sources = [client.register(pattern(SIZE, seed)) for seed in range(3)]
        self.remote = peer.lookup("pool")

    def round(self):
        numbers = list(itertools.islice(self.numbers, SLOTS))
        for write in [self.peer.write(self.sources[number % 3], self.remote, number % SLOTS * SIZE,
                                      b"%d" % number) for number in numbers]:
            write.wait()
        seen = self.target.run(
            "[checked.acquire() for _ in range(slots)]; taken = seen[:]; seen.clear(); taken")
        assert seen == [(number, True) for number in numbers]

    @contextlib.contextmanager
    def flowing(self):
        """Rounds go on for as long as the block does, and one more follows."""
        over = threading.Event()

        def flow():
            while not over.is_set():
                self.round()
            self.round()

        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            flowed = executor.submit(flow)
            try:
                yield
            finally:
                over.set()
            flowed.result()

    def moved(self, device):
        return sum(rail.bytes for rail in self.peer.rails if rail.peer_device == device)

    def wait_for_bytes_on(self, device):
        before = self.moved(device)
        wait_until(lambda: self.moved(device) > before, lambda: f"{device} in {self.peer.rails}")

    def wait_for_loss_of(self, device):
        wait_until(lambda: all(rail.state == "down" for rail in self.peer.rails
                               if rail.peer_device == device), lambda: f"{self.peer.rails}")


@pytest.mark.parametrize("staged", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_wrong_byte_and_no_notice_lost_early_or_repeated(nics, start_daemon, spawn, staged):
    near, far = (start_daemon(devices=[f"rxe_{end}0", f"rxe_{end}1"]) for end in "ab")

    def start_target(address):
        target = spawn(far)
        return target, target.run(TARGET, address=address, secret=SECRET, size=SIZE, slots=SLOTS,
                                  staged=staged, deadline=DEADLINE)

    target, address = start_target("127.0.0.1:0")
    with connect(near) as client:
        stream = Stream(client, client.dial(address, secret=SECRET, tcp=False), target)
        with stream.flowing():
            stream.wait_for_bytes_on("rxe_b0")
            stream.wait_for_bytes_on("rxe_b1")

            run("ip link set b0 down")
            stream.wait_for_loss_of("rxe_b0")
            stream.wait_for_bytes_on("rxe_b1")
            run("ip link set b0 up")
            stream.wait_for_bytes_on("rxe_b0")

            run("rdma link delete rxe_b1")
            stream.wait_for_loss_of("rxe_b1")
            stream.wait_for_bytes_on("rxe_b0")
            run("rdma link add rxe_b1 type rxe netdev b1")
            stream.wait_for_bytes_on("rxe_b1")

            for daemon in far, near:
                daemon.restart()
                stream.wait_for_bytes_on("rxe_b0")

        target.kill()
        with pytest.raises(rdmareg.Error, match="peer"):
            stream.round()
        stream.target, _ = start_target(address)
        stream.remote = stream.peer.lookup("pool")
        stream.round()
        assert {rail.kind for rail in stream.peer.rails} == {"rdma"}


def test_a_pull_survives_the_loss_of_a_link(nics, start_daemon):
    near, far = (start_daemon(devices=[f"rxe_{end}0", f"rxe_{end}1"]) for end in "ab")
    data = pattern(8 * SIZE)
    with connect(far) as source, connect(near) as client:
        made = source.create("weights", len(data), "r", devices="rxe_b0")
        made.memory[:] = data
        made.commit()
        server = source.listen("127.0.0.1:0", secret=SECRET)
        server.offer_names()
        peer = client.dial(server.address, secret=SECRET, tcp=False)

        def moved(device):
            return sum(rail.bytes for rail in peer.rails if rail.peer_device == device)

        def cut(done, total):
            if done == total // 2:
                assert moved("rxe_b0") > 0 and moved("rxe_b1") > 0
                run("ip link set b0 down")

        wait_until(lambda: {"rxe_b0", "rxe_b1"} <= {rail.peer_device for rail in peer.rails})
        pulled = peer.pull("weights", chunk_bytes=SIZE, progress=cut)
        assert pulled.memory == data and pulled.version == made.version
        assert moved("rxe_b0") < len(data) // 2 < moved("rxe_b1")
        source.remove("weights")
        client.remove("weights")
