"""What a key reaches, proved by a plain verbs peer's traffic through the kernel's verbs stack."""

import fcntl
import mmap
import os
import struct
from pathlib import Path

import pytest
import rdmareg

from tests.support import PAGE, Daemon, Status, memfd, pattern, udmabuf, wait_until

SIZE = 16 * PAGE
CANARY = pattern(SIZE, "canary")


@pytest.fixture(scope="module")
def shared_daemon():
    """One for all these tests, since an emulated daemon takes seconds to start."""
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon):
    return shared_daemon


def sealed_memfd(size, contents):
    fd = memfd(size, contents)
    return fd, mmap.mmap(fd, size)


def heap_dmabuf(size, mode):
    with open("/dev/dma_heap/system", "rb", buffering=0) as heap:
        request = bytearray(struct.pack("QIIQ", size, 0, mode | os.O_CLOEXEC, 0))
        fcntl.ioctl(heap, 0xC0184800, request)  # DMA_HEAP_IOCTL_ALLOC
    return struct.unpack("QIIQ", request)[1]


@pytest.fixture(params=[udmabuf, sealed_memfd])
def buffer(request):
    """A descriptor, and its bytes, which start as CANARY."""
    fd, memory = request.param(SIZE, CANARY)
    yield fd, memory
    os.close(fd)


def with_bytes(offset, data, around=CANARY):
    return around[:offset] + data + around[offset + len(data):]


def test_a_slice_takes_writes_and_the_canaries_around_it_cannot_be_reached(client, peer, buffer):
    fd, memory = buffer
    offset, data = 3 * PAGE + 123, pattern(5 * PAGE + 45)
    lease = client.register_fd(fd, offset, len(data), access="rw")
    for start, length in [(-1, 1), (len(data), 1), (0, len(data) + 1)]:
        with peer.pair(client.endpoint()):
            assert peer.write(lease.address, lease.rkey, data) == Status.SUCCESS
            refused = peer.write(lease.address + start, lease.rkey, bytes(length))
        assert refused == Status.REMOTE_ACCESS_ERROR
        assert memory[:] == with_bytes(offset, data)


def test_ranges_within_a_page_and_across_its_edge_each_have_their_own_key(client, peer, buffer):
    fd, memory = buffer
    leases = {offset: client.register_fd(fd, offset, 100, access="w")
              for offset in (8, 108, PAGE - 50, SIZE - 100)}
    with peer.pair(client.endpoint()):
        expected = CANARY
        for offset, lease in leases.items():
            assert peer.write(lease.address, lease.rkey, pattern(100, offset)) == Status.SUCCESS
            expected = with_bytes(offset, pattern(100, offset), expected)
        neighbour = peer.write(leases[8].address + 100, leases[8].rkey, b"x")
    assert neighbour == Status.REMOTE_ACCESS_ERROR
    assert memory[:] == expected


def test_a_contained_range_shares_the_region_and_keeps_it_alive(client, peer, buffer):
    fd, _ = buffer
    whole = client.register_fd(fd, 0, SIZE, access="r")
    part = client.register_fd(fd, PAGE + 7, 1000, access="r")
    assert part.regions == whole.regions
    whole.release()
    keys = part.address, part.rkey
    with peer.pair(client.endpoint()):
        assert peer.read(*keys, 1000) == (Status.SUCCESS, CANARY[PAGE + 7:][:1000])
        part.release()
        assert peer.read(*keys, 1000) == (Status.REMOTE_ACCESS_ERROR, bytes(1000))


def test_an_exclusive_lease_ends_alone(client, peer, buffer):
    fd, memory = buffer
    shared = client.register_fd(fd, 0, SIZE, access="w")
    alone = client.register_fd(fd, 0, SIZE, access="w", exclusive=True)
    keys = alone.address, alone.rkey
    with peer.pair(client.endpoint()):
        assert peer.write(*keys, b"one") == Status.SUCCESS
        alone.release()
        assert peer.write(shared.address, shared.rkey, b"two") == Status.SUCCESS
        assert peer.write(*keys, b"six") == Status.REMOTE_ACCESS_ERROR
    assert memory[:] == with_bytes(0, b"two")


def test_a_region_outlives_the_descriptor_and_allows_relaxed_ordering(client, peer, buffer):
    fd, memory = buffer
    copy = os.dup(fd)
    lease = client.register_fd(copy, 0, SIZE, access="wa", relaxed=True)
    os.close(copy)
    with peer.pair(client.endpoint()):
        assert peer.write(lease.address, lease.rkey, struct.pack("Q", 40)) == Status.SUCCESS
        assert peer.fetch_add(lease.address, lease.rkey, 2) == (Status.SUCCESS, 40)
    assert memory[:] == with_bytes(0, struct.pack("Q", 42))


def test_a_killed_client_leaves_no_live_key(daemon, client, spawn, peer, buffer):
    fd, memory = buffer
    victim = spawn(daemon)
    keys = victim.run("""
        client = rdmareg.connect()
        lease = client.register_fd(fd, access="w")
        lease.address, lease.rkey""", fd=victim.send_fd(fd))
    with peer.pair(client.endpoint()):  # Of the same tenant, so the connection lives on.
        assert peer.write(*keys, b"alive") == Status.SUCCESS
        victim.kill()
        daemon.wait_for(regions=0)
        assert peer.write(*keys, b"ghost") == Status.REMOTE_ACCESS_ERROR
    assert memory[:] == with_bytes(0, b"alive")


def test_a_dmabuf_from_another_exporter_works(client, peer):
    fd = heap_dmabuf(SIZE, os.O_RDWR)
    memory = mmap.mmap(fd, SIZE)
    lease = client.register_fd(fd, PAGE + 1, 5, access="w")
    os.close(fd)
    with peer.pair(client.endpoint()):
        assert peer.write(lease.address, lease.rkey, b"hello") == Status.SUCCESS
    assert memory[:] == with_bytes(PAGE + 1, b"hello", bytes(SIZE))


def test_a_read_only_dmabuf_is_never_written(client, peer):
    fd = heap_dmabuf(SIZE, os.O_RDONLY)
    lease = client.register_fd(fd, access="r")
    assert not lease.local_write
    for options in [{"access": "w"}, {"access": "a"}, {"local_write": True}]:
        with pytest.raises(rdmareg.Error, match="read-only") as refusal:
            client.register_fd(fd, **options)
        assert refusal.value.reason == "denied"
    with peer.pair(client.endpoint()):
        assert peer.read(lease.address, lease.rkey, SIZE) == (Status.SUCCESS, bytes(SIZE))
        assert peer.write(lease.address, lease.rkey, b"x") == Status.REMOTE_ACCESS_ERROR
    assert mmap.mmap(fd, SIZE, prot=mmap.PROT_READ)[:] == bytes(SIZE)
    os.close(fd)


def test_one_byte_of_a_dmabuf_is_charged_and_held_whole_until_release(client):
    def alive():
        return f"{inode:08}" in Path("/sys/kernel/debug/dma_buf/bufinfo").read_text()

    wait_until(lambda: client.quota()["bytes"].used == 0, "earlier tests' clients to be gone")
    fd, _ = udmabuf(SIZE)
    inode = os.fstat(fd).st_ino
    lease = client.register_fd(fd, 0, 1)
    os.close(fd)
    assert client.quota()["bytes"].used == SIZE
    assert alive()
    lease.release()
    wait_until(lambda: not alive(), "the kernel to free the dma-buf")


def test_a_range_beyond_4_gib_of_a_sparse_memfd(client, peer):
    offset = (5 << 30) + 3
    fd = memfd(6 << 30)
    lease = client.register_fd(fd, offset, 5, access="w")
    with peer.pair(client.endpoint()):
        assert peer.write(lease.address, lease.rkey, b"hello") == Status.SUCCESS
    assert os.pread(fd, 7, offset - 1) == b"\0hello\0"
    assert os.fstat(fd).st_blocks * 512 < 4 << 20
    os.close(fd)


def test_a_user_with_no_locked_memory_and_no_device_nodes_needs_no_verbs(daemon, spawn, peer):
    user = spawn(daemon, uid=1000, memlock=0, nics=False)
    keys = user.run("""
        client = rdmareg.connect()
        lease = client.allocate(size, access="rw")
        lease.address, lease.rkey""", size=SIZE)
    peer.pair_with(user)
    assert peer.write(*keys, CANARY) == Status.SUCCESS
    assert user.run("bytes(lease.memory)") == CANARY
    assert "libibverbs" not in Path(f"/proc/{user.pid}/maps").read_text()


@pytest.mark.stock
def test_a_nic_without_dmabuf_refuses_one_and_still_takes_a_memfd(daemon, client, peer):
    assert not client.devices()[0].dmabuf
    lease = client.allocate(SIZE, access="w")
    descriptors = daemon.descriptors()
    fd, _ = udmabuf(SIZE)
    with pytest.raises(rdmareg.Error, match="rxe0.*dma-buf.*memfd") as refusal:
        client.register_fd(fd)
    os.close(fd)
    assert refusal.value.reason == "unsupported"
    wait_until(lambda: daemon.descriptors() <= descriptors, "the daemon to close the dma-buf")
    assert daemon.totals() == {"clients": 1, "regions": 1, "leases": 1, "bytes": SIZE}
    with peer.pair(client.endpoint()):
        assert peer.write(lease.address, lease.rkey, CANARY) == Status.SUCCESS
    assert lease.memory == CANARY
