"""A client's own transfers of staged and GPU memory, between two of its endpoints."""

import concurrent.futures

import pytest
import rdmareg

from tests.gpu.helpers import loopback, only_cuda, refused
from tests.support import pattern, wait_until

PART = 4 << 20
LONG = 3 * PART + 1000


@pytest.mark.host
@pytest.mark.parametrize("size", [100, LONG, pytest.param(PART + 1000, marks=pytest.mark.guest)])
def test_heap_memory_is_written_and_read(client, size):
    endpoint, _other = loopback(client)
    far = client.allocate(size + 20, "rw")
    heap = bytearray(size + 2)
    lease = client.register(heap)
    heap[1:-1] = pattern(size)
    assert endpoint.write((lease, 1, size), far.remote(), 10).wait().length == size
    assert far.memory.tobytes() == bytes(10) + pattern(size) + bytes(10)

    far.memory[10:-10] = pattern(size, 2)
    heap[0] = heap[-1] = 0xCC
    assert endpoint.read((lease, 1, size), far.remote(), 10).wait().length == size
    assert heap == b"\xcc" + pattern(size, 2) + b"\xcc"


def test_a_receive_changes_only_what_arrived(client):
    sender, receiver = loopback(client)
    first, second, direct = bytearray(b"...."), bytearray(b"......"), client.allocate(2, "w")
    parts = [client.register(first), direct, client.register(second)]
    arrival = receiver.receive(parts)
    sender.send(client.register(b"abcdefgh")).wait()
    arrival.wait()
    assert (first, direct.memory, second) == (b"abcd", b"ef", b"gh....")

    first[:] = b"mine"
    arrival = receiver.receive(parts)
    sender.write(client.register(b"xy"), direct.remote(), immediate=1).wait()
    assert arrival.wait().by_write and first == b"mine"


def test_an_atomic_returns_its_old_value_to_the_heap(client):
    endpoint, _other = loopback(client)
    counter, old = client.allocate(8, "a"), bytearray(8)
    counter.memory[:] = pattern(8)
    endpoint.fetch_add(client.register(old), counter.remote(), 0, 1).wait()
    assert old == pattern(8)


@pytest.mark.parametrize("size", [100, LONG])
def test_a_refused_read_leaves_the_memory_alone(client, size):
    endpoint, _other = loopback(client)
    far = client.allocate(size, "r")
    remote, heap = far.remote(), bytearray(pattern(size))
    far.release()
    read = endpoint.read(client.register(heap), remote)
    with refused("remote_access", ""):
        read.wait()
    assert heap == pattern(size)
    assert endpoint.queue.poll() == []


def test_a_long_write_reports_the_part_that_failed(client):
    endpoint, _other = loopback(client)
    far = client.allocate(LONG, "w")
    remote = far.remote()
    far.release()
    write = endpoint.write(client.register(bytes(LONG)), remote)
    with refused("remote_access", ""):
        write.wait()
    assert endpoint.queue.poll() == []


def test_what_cannot_be_staged_is_refused_before_it_starts(client):
    endpoint, _other = loopback(client)
    far = client.allocate(LONG, "rw")
    with refused("invalid", "post this operation signalled"):
        endpoint.read(client.register(bytearray(8)), far.remote(), signalled=False)
    with refused("denied", "no local write"):
        endpoint.read([client.register(bytearray(PART)), client.register(bytes(8))], far.remote())
    assert endpoint.queue.poll() == []


def test_scattered_pages_precede_their_notice(gpu, daemon):
    client, page, count = gpu.start(daemon), 30_000, 400
    sender, receiver = loopback(client)
    data = pattern(page * count)
    source, far = client.register(gpu.managed(len(data), data)), client.allocate(len(data), "w")
    offsets = [n * page for n in range(count)]
    notice = receiver.receive_notice()
    sent = sender.write_pages(
        rdmareg.Pages(source, far.remote(), offsets, offsets[::-1], page), notice=b"there")
    assert notice.wait().notice == b"there"
    assert far.memory.tobytes() == b"".join(data[at:at + page] for at in reversed(offsets))
    assert sent.wait().length == len(data)
    assert gpu.count("bytes copied") == len(data)


def test_the_nic_has_one_part_while_the_next_is_copied(gpu, daemon):
    client = gpu.start(daemon)
    (sender, receiver), far = loopback(client), client.allocate(LONG, "w")
    source, notice = client.register(gpu.managed(LONG, pattern(LONG))), receiver.receive_notice()
    pages = rdmareg.Pages(source, far.remote(), [0], [0], LONG)
    gpu.stall(after=1)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        posting = threads.submit(sender.write_pages, pages, b"there", stream=False)
        wait_until(lambda: far.memory[:PART].tobytes() == pattern(LONG)[:PART], "the first part")
        assert not posting.done() and far.memory[PART:].tobytes() == bytes(LONG - PART)
        gpu.stall(False)
        posting.result().wait()
    assert notice.wait().notice == b"there" and far.memory.tobytes() == pattern(LONG)


def test_a_copy_that_fails_part_way_completes_once_and_sends_no_notice(gpu, daemon):
    client = gpu.start(daemon)
    (sender, receiver), far = loopback(client), client.allocate(LONG, "w")
    source, notice = client.register(gpu.managed(LONG, pattern(LONG))), receiver.receive_notice()
    gpu.stall(after=1)
    sent = sender.write_pages(rdmareg.Pages(source, far.remote(), [0], [0], LONG), b"there",
                              stream=False, timeout=3)
    with refused("timeout", "part way"):
        sent.wait()
    assert sender.queue.poll() == []
    source.release()
    sender.send(client.register(b"later")).wait()
    assert notice.wait().notice == b"later"


@pytest.mark.parametrize("staged", [False, True])
def test_a_transfer_waits_for_its_stream_or_event(gpu, daemon, staged):
    client = gpu.start(daemon)
    endpoint, _other = loopback(client)
    far = client.allocate(100, "w")
    memory, stream, event = gpu.malloc(1 << 20), rdmareg.gpu.Stream(), rdmareg.gpu.Event()
    lease = client.register(memory[:100], force_staging=staged)

    def sent(**order):
        endpoint.write(lease, far.remote(), **order).wait()
        return far.memory[0]

    gpu.launch_fill(memory, 1)
    assert (sent(stream=False), sent()) == (0, 1)
    gpu.launch_fill(memory, 2, stream)
    assert (sent(), sent(stream=stream)) == (1, 2)
    gpu.launch_fill(memory, 3, stream)
    event.record(stream)
    gpu.launch_fill(memory, 4, stream)
    assert sent(event=event) == 3
    gpu.stall()
    with refused("timeout", "did not finish"):
        sent(stream=stream, timeout=0.01)
    assert far.memory[0] == 3


@only_cuda
def test_a_completion_flushes_inbound_bytes_to_the_gpu(gpu, daemon):
    client = gpu.start(daemon)
    endpoint, _other = loopback(client)
    far = client.allocate(100, "rw")
    lease = client.register(gpu.malloc(1 << 20)[:100])
    endpoint.write(lease, far.remote()).wait()
    assert gpu.count("Flush") == 0
    endpoint.read(lease, far.remote()).wait()
    assert gpu.count("Flush") == 1


@only_cuda
@pytest.mark.parametrize("staged", [False, True])
def test_no_post_takes_a_lease_whose_memory_was_mapped_again(gpu, daemon, staged):
    client = gpu.start(daemon)
    endpoint, _other = loopback(client)
    far, memory = client.allocate(100, "rw"), gpu.reserve(1, [0])
    gpu.write(memory, pattern(100))
    lease = client.register(memory[:100], force_staging=staged)
    endpoint.write(lease, far.remote()).wait()
    gpu.unmap(memory, 0)
    gpu.map(memory, 0)
    pages = rdmareg.Pages(lease, far.remote(), [0], [0], 100)
    for post in (lambda: endpoint.write(lease, far.remote()), lambda: endpoint.write_pages(pages),
                 lambda: endpoint.read(lease, far.remote()), lambda: endpoint.receive(lease)):
        with refused("stale", ""):
            post()
    assert endpoint.read(far, far.remote()).wait().ok and far.memory == pattern(100)
