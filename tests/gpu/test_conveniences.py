"""Topology, memory, streams and copies, on the stand-in libraries."""

import pytest
import rdmareg

from tests.gpu.helpers import refused
from tests.support import pattern

SIZE = 100_000


@pytest.mark.parametrize("gpu, wiring, link, reach", [
    ("cuda", "nvswitch", "nvswitch", True),
    ("cuda", "nvlink", "nvlink", True),
    ("cuda", "pcie", "pcie", True),
    ("cuda", "none", "pcie", False),
    ("hip", "xgmi", "xgmi", True),
    ("hip", "none", "pcie", False),
], indirect=["gpu"])
def test_the_links_of_eight_gpus(gpu, wiring, link, reach):
    gpu.load(gpus=8, link=wiring)
    assert rdmareg.gpu.runtime(gpu.vendor).gpu_count == rdmareg.gpu.count() == 8
    for one in range(8):
        assert [rdmareg.gpu.link(one, other) for other in range(8)] == [
            rdmareg.gpu.Link("self", True) if other == one else rdmareg.gpu.Link(link, reach)
            for other in range(8)]
    if reach:
        for _ in range(2):
            rdmareg.gpu.enable_peer(2, 5)
        assert gpu.count("cuCtxEnablePeerAccess") + gpu.count("hipDeviceEnablePeerAccess") == 2
    else:
        with refused("unsupported", "GPU 2 has no peer access to GPU 5"):
            rdmareg.gpu.enable_peer(2, 5)


def test_a_gpu_is_described_and_found_by_uuid(gpu):
    gpu.load()
    info = rdmareg.gpu.info(1)
    assert (info.vendor, info.pci_address, info.dmabuf) == (gpu.vendor, "0000:2a:00.0", True)
    assert rdmareg.gpu.runtime(gpu.vendor).version == {"cuda": (13, 0), "hip": (6, 4)}[gpu.vendor]
    assert [len(part) for part in info.uuid.split("-")] == {
        "cuda": [3, 8, 4, 4, 4, 12], "hip": [3, 16]}[gpu.vendor]
    assert rdmareg.gpu.find(info.uuid) == 1
    assert bool(rdmareg.gpu.primary_context(1)) == (gpu.vendor == "cuda")
    with refused("not_found", "does not see GPU-0"):
        rdmareg.gpu.find("GPU-0")
    with refused("not_found", "GPUs 0 to 1"):
        rdmareg.gpu.info(2)


def test_bytes_go_from_host_to_gpu_to_gpu_and_back(gpu):
    gpu.load()
    free, total = rdmareg.gpu.memory_info(1)
    first, second = rdmareg.gpu.allocate(SIZE, 0), rdmareg.gpu.allocate(SIZE, 1)
    assert rdmareg.gpu.memory_info(1)[0] <= free - SIZE
    out = bytearray(SIZE)
    rdmareg.gpu.copy(first, pattern(SIZE))
    rdmareg.gpu.copy(second, first)
    rdmareg.gpu.copy(out, second)
    assert out == pattern(SIZE)

    dangling = rdmareg.gpu.Memory(second.pointer, SIZE)
    del second
    assert rdmareg.gpu.memory_info(1) == (free, total)
    with refused("invalid", "freed"):
        rdmareg.gpu.copy(out, dangling)
    with refused("exhausted", "could not allocate"):
        rdmareg.gpu.allocate(total + 1)


def test_an_event_orders_two_streams(gpu):
    gpu.load()
    memory, out = rdmareg.gpu.allocate(SIZE), bytearray(SIZE)
    producer, consumer, done = rdmareg.gpu.Stream(), rdmareg.gpu.Stream(), rdmareg.gpu.Event()
    gpu.launch_fill(memory, 7, producer)
    done.record(producer)
    consumer.follow(done)
    rdmareg.gpu.copy(out, memory, consumer)
    gpu.stall()
    with refused("timeout", "in time"):
        consumer.wait(0.01)
    gpu.stall(False)
    consumer.wait()
    assert out == bytes([7]) * SIZE


def test_pinned_memory_is_registered_and_reachable_by_the_gpu(gpu, daemon):
    client = gpu.start(daemon)
    lease, on_gpu = rdmareg.gpu.allocate_pinned(client, SIZE, "rw", gpu=1)
    rdmareg.gpu.copy(on_gpu, gpu.malloc(SIZE, pattern(SIZE)))
    assert lease.path == "memfd" and lease.memory == pattern(SIZE)
    assert client.register(on_gpu[10:20], "r").path == "memfd"
    lease.release()
    assert gpu.count("HostUnregister") == 0
    del on_gpu
    assert gpu.count("HostUnregister") == 1
