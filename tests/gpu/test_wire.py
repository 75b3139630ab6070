"""From a GPU pointer to bytes on the wire: the stand-ins' udmabufs, rxe and a plain verbs peer."""

import pytest
import rdmareg

from tests.gpu.helpers import only_cuda, refused
from tests.gpu.standin.control import CHUNK
from tests.support import PAGE, Status, pattern

SIZE = 16 * PAGE


def seen(peer, lease):
    status, data = peer.read(lease.address, lease.rkey, lease.length)
    assert status == Status.SUCCESS
    return data


@pytest.mark.guest
def test_writes_land_in_the_slice_and_nowhere_else(gpu, daemon, peer):
    client = gpu.start(daemon)
    neighbour, memory = gpu.malloc(SIZE, pattern(SIZE, 9)), gpu.malloc(SIZE, pattern(SIZE))
    tiny = gpu.malloc(100)
    expected = bytearray(pattern(SIZE))
    with peer.pair(client.endpoint()):
        # In the middle; two in one page; and one across a page's edge.
        for start, length in [(3 * PAGE + 17, 5 * PAGE), (200, 100), (300, 100), (PAGE - 50, 100)]:
            lease = client.register(memory[start:start + length], "rw")
            assert lease.path == "dmabuf"
            expected[start:start + length] = data = pattern(length, start)
            assert peer.write(lease.address, lease.rkey, data) == Status.SUCCESS
        whole = client.register(tiny, "w")
        assert peer.write(whole.address, whole.rkey, pattern(100)) == Status.SUCCESS
        assert peer.write(lease.address + 1, lease.rkey, data) == Status.REMOTE_ACCESS_ERROR
    assert gpu.read(memory) == expected
    assert gpu.read(tiny) == pattern(100)
    assert gpu.read(neighbour) == pattern(SIZE, 9)


@pytest.mark.guest
def test_peers_see_the_new_bytes_at_a_reused_address(gpu, daemon, peer):
    client = gpu.start(daemon)
    with peer.pair(client.endpoint()):
        old = gpu.malloc(SIZE, pattern(SIZE, 1))
        with client.register(old, "r", keep=True) as lease:
            assert seen(peer, lease) == pattern(SIZE, 1)
        gpu.free(old)
        new = gpu.malloc(SIZE, pattern(SIZE, 2))
        assert new.pointer == old.pointer
        assert seen(peer, client.register(new, "r", keep=True)) == pattern(SIZE, 2)


@pytest.mark.guest
@only_cuda
def test_a_tensor_across_three_chunks_is_whole_until_one_is_remapped(gpu, daemon, peer):
    client = gpu.start(daemon)
    reservation = gpu.reserve(4, mapped=range(3))
    tensor, head = reservation[CHUNK - 1000:2 * CHUNK + 1000], reservation[:100]
    gpu.write(tensor, pattern(len(tensor)))
    with peer.pair(client.endpoint()):
        lease = client.register(tensor, "r")
        assert lease.path == "dmabuf" and seen(peer, lease) == pattern(len(tensor))

        gpu.unmap(reservation, 1)
        gpu.map(reservation, 1)
        assert client.lookup(head, "r")
        assert client.lookup(tensor, "r") is None
        gpu.write(tensor, pattern(len(tensor), 2))
        assert seen(peer, client.register(tensor, "r")) == pattern(len(tensor), 2)


@pytest.mark.guest
@only_cuda
def test_stream_ordered_allocations_share_their_blocks_export(gpu, daemon, peer):
    client = gpu.start(daemon)
    contents = [pattern(size, size) for size in (50, 2000, 8192, 60_000, 100)]
    memories = [gpu.pooled(len(data), data) for data in contents]
    leases = client.register(memories[::-1], "r")[::-1]
    assert gpu.count("exports") == 1
    daemon.wait_for(bytes=CHUNK)
    with peer.pair(client.endpoint()):
        assert [seen(peer, lease) for lease in leases] == contents
    with refused("range", "leave their"):
        client.register(rdmareg.gpu.Memory(memories[2].pointer, 8193), "r")


@pytest.mark.guest
@only_cuda
def test_a_growing_reservation_is_exported_and_charged_once(gpu, daemon):
    client = gpu.start(daemon)
    reservation = gpu.reserve(8, mapped=range(3))
    gpu.reserve(1, mapped=[0])
    leases = [client.register(reservation[n * CHUNK:][:100], "r") for n in (1, 0, 2)]
    assert gpu.count("exports") == 1
    for chunk in range(3, 8):
        gpu.map(reservation, chunk)
    leases += [client.register(reservation[n * CHUNK:][:100], "r") for n in range(3, 8)]
    daemon.wait_for(regions=2, bytes=8 * CHUNK)


@pytest.mark.guest
@pytest.mark.parametrize("staged", [False, True])
def test_sync_orders_a_peer_with_the_gpu(gpu, daemon, peer, staged):
    client = gpu.start(daemon)
    memory, stream = gpu.malloc(SIZE, pattern(SIZE)), rdmareg.gpu.Stream()
    lease = client.register(memory[100:], "rw", force_staging=staged)
    with peer.pair(client.endpoint()):
        gpu.launch_fill(memory, 5, stream)
        assert seen(peer, lease) == pattern(SIZE)[100:]
        lease.sync(stream=stream)
        assert seen(peer, lease) == bytes([5]) * (SIZE - 100)

        assert peer.write(lease.address + 10, lease.rkey, b"inbound") == Status.SUCCESS
        assert (b"inbound" in gpu.read(memory)) == (not staged)
        lease.sync("from_peer")
        assert gpu.read(memory) == (bytes([5]) * 110 + b"inbound").ljust(SIZE, bytes([5]))


@pytest.mark.guest
@pytest.mark.parametrize("staged", [False, True])
def test_our_own_transfers_reach_a_plain_peer(gpu, daemon, peer, staged):
    client = gpu.start(daemon)
    memory = gpu.malloc(SIZE)
    lease = client.register(memory, force_staging=staged)
    assert lease.path == ("staged" if staged else "dmabuf")
    remote = rdmareg.Remote.from_segments([(peer.address, len(peer.memory), peer.rkey)])
    with peer.pair(client.endpoint()) as endpoint:
        gpu.launch_fill(memory, 3)
        endpoint.write(lease, remote).wait()
        assert peer.memory[:SIZE + 1] == bytes([3]) * SIZE + b"\0"
        peer.memory[:SIZE] = pattern(SIZE)
        endpoint.read(lease, remote).wait()
        assert gpu.read(memory) == pattern(SIZE)


@pytest.mark.stock
def test_a_nic_without_dmabuf_gets_the_bytes_staged(gpu, daemon, peer):
    client = gpu.start(daemon)
    memory = gpu.malloc(SIZE, pattern(SIZE))
    with refused("unsupported", "dma-buf.*allow_staging"):
        client.register(memory, "r")
    lease = client.register(memory, "r", allow_staging=True)
    assert lease.path == "staged" and "rxe0" in lease.why
    with peer.pair(client.endpoint()):
        assert seen(peer, lease) == pattern(SIZE)
