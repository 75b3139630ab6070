"""What real GPU drivers demand of us, on stand-ins that demand the same."""

import os
import shutil
import subprocess
import sys

import pytest
import rdmareg

from tests.gpu.helpers import loopback, only_cuda, only_hip, refused
from tests.support import OUT, pattern

MIB = 1 << 20


@pytest.mark.parametrize("gpu, settings, batches", [
    ("cuda", {}, 1), ("cuda", {"version": 12040}, 0), ("hip", {}, 0)], indirect=["gpu"])
def test_scattered_pages_are_merged_and_copied_in_one_batch(gpu, daemon, settings, batches):
    client = gpu.start(daemon, **settings)
    pool, data = gpu.malloc(1000), pattern(1000)
    lease = client.register(pool, "rw", force_staging=True)
    endpoint, _other = loopback(client)
    endpoint.write(client.register(data), lease.remote()).wait()

    before = gpu.count("Copy")
    lease.sync("from_peer", ranges=[(900, 50), (100, 100), (0, 10), (200, 20), (150, 10), (500, 0)])
    expected = bytearray(1000)
    for start, end in (0, 10), (100, 220), (900, 950):
        expected[start:end] = data[start:end]
    assert gpu.read(pool) == expected
    assert (gpu.count("CopyBatch"), gpu.count("Copy") - before) == (batches, 0 if batches else 3)


@only_cuda
@pytest.mark.parametrize("batch_error", [0, 801])
def test_a_paged_transfer_takes_one_batch_each_way(gpu, daemon, batch_error):
    client = gpu.start(daemon)
    gpu.fail("CopyBatch", batch_error)
    data = pattern(6400)
    source, sink = gpu.malloc(6400, data), gpu.malloc(6400)
    far, pages = client.allocate(6400, "rw"), range(0, 6400, 200)
    endpoint, _other = loopback(client)
    for memory, move in (source, endpoint.write_pages), (sink, endpoint.read_pages):
        lease = client.register(memory, force_staging=True)
        move(rdmareg.Pages(lease, far.remote(), pages, pages, 100)).wait()
    assert gpu.read(sink) == b"".join(data[at:at + 100] + bytes(100) for at in pages)
    assert gpu.count("CopyBatch") == 2 and gpu.count("Copy") == (64 if batch_error else 0)


def test_nothing_breaks_another_threads_graph_capture(gpu, daemon):
    client = gpu.start(daemon)
    memory, witness = gpu.malloc(100), gpu.malloc(100)
    named = client.create("pool", 100, gpu=0)
    gpu.library.standin_capture()

    gpu.launch_fill(memory, 7)
    client.register(memory, "rw", force_staging=True).sync("from_peer")
    gpu.launch_fill(witness, 9)
    named.release()
    del named
    assert gpu.read(witness) == b"\x09" * 100, "memory was unmapped under a kernel"
    assert gpu.count("captures broken") == 0
    gpu.free(memory)  # The program's own mode is as it was.
    assert gpu.count("captures broken") == 1


@only_cuda
def test_a_gpu_whose_writes_cannot_be_flushed_is_staged(gpu, daemon):
    lease = gpu.start(daemon, host_flush=0).register(gpu.malloc(100))
    assert lease.path == "staged" and "only after a flush" in lease.why


@only_cuda
def test_a_small_lease_exports_only_the_neighbourhood_of_a_large_allocation(gpu, daemon):
    client = gpu.start(daemon)
    arena = gpu.malloc(900 * MIB)
    first, second = client.register([arena[:4 * MIB], arena[100 * MIB:101 * MIB]], "r")
    assert gpu.count("widest export") == 256 * MIB
    assert first.regions == second.regions and first.path == "dmabuf"
    assert client.register(arena, "r").length == gpu.count("widest export") == 900 * MIB


@pytest.mark.guest
@only_cuda
def test_a_lease_across_two_parts_exports_neither_again(gpu, daemon):
    client = gpu.start(daemon)
    arena = gpu.malloc(272 * MIB)
    leases = [client.register(arena[at * MIB:(at + 2) * MIB], "w") for at in (0, 260, 255, 264, 4)]
    assert {lease.path for lease in leases} == {"dmabuf"}
    assert client.quota()["bytes"].used == (272 + 2) * MIB


@only_cuda
def test_a_part_that_exceeds_the_quota_is_narrowed(gpu, start_daemon):
    client = gpu.start(start_daemon('[defaults]\nlimits.bytes = "6MiB"'))
    arena = gpu.malloc(16 * MIB)
    held = client.register(arena[:4 * MIB], "r")
    assert held.path == "dmabuf" and client.quota()["bytes"].used == 4 * MIB
    with refused("quota", "bytes"):
        client.register(arena[8 * MIB:12 * MIB], "r", allow_staging=True)


@only_cuda
def test_a_small_lease_exports_only_nearby_chunks(gpu, daemon):
    client = gpu.start(daemon)
    assert client.register(gpu.reserve(140, mapped=range(140))[:100], "r").path == "dmabuf"
    assert gpu.count("widest export") == 256 * MIB


@only_cuda
def test_a_full_window_narrows_the_export_and_then_stages(gpu, daemon):
    client = gpu.start(daemon, bar1=3 * MIB)
    narrow = client.register(gpu.malloc(8 * MIB)[:2 * MIB], "r")
    assert narrow.path == "dmabuf"
    extra = gpu.malloc(2 * MIB)
    staged = client.register(extra, "r", allow_staging=True)
    assert staged.path == "staged" and "BAR1" in staged.why
    with refused("exhausted", "BAR1"):
        client.register(extra, require_direct=True)


@pytest.mark.guest
@only_cuda
def test_a_narrow_export_reaches_the_right_bytes(gpu, daemon):
    client = gpu.start(daemon, bar1=MIB)
    data, part = pattern(2 * MIB), slice(MIB + 5, MIB + 9000)
    lease, sink = client.register(gpu.malloc(2 * MIB, data)[part], "r"), client.allocate(8995)
    endpoint, _other = loopback(client)
    endpoint.read(sink, lease.remote()).wait()
    assert lease.path == "dmabuf" and sink.memory == data[part]


@only_cuda
def test_sharing_pool_memory_names_the_allocator(gpu, daemon):
    client = gpu.start(daemon)
    with refused("unsupported", "cudaMallocAsync"):
        client.share("pooled", gpu.pooled(100))


@only_hip
def test_memory_opened_by_ipc_handle_is_staged(gpu, daemon):
    client = gpu.start(daemon)
    lease = client.register(gpu.opened_by_handle(gpu.malloc(100)))
    assert lease.path == "staged" and "IPC handle" in lease.why


@only_hip
def test_rocm_before_6_2_is_staged(gpu, daemon):
    assert "takes ROCm 6.2" in gpu.start(daemon, version=60140093).register(gpu.malloc(100)).why


@only_hip
def test_gpus_without_an_id_are_told_apart(gpu):
    gpu.load(anonymous=1)
    assert [rdmareg.gpu.find(rdmareg.gpu.info(number).uuid) for number in (0, 1)] == [0, 1]


def test_amd_memory_is_never_relaxed(gpu, daemon):
    """Only leases of the same ordering share a region."""
    client = gpu.start(daemon)
    memory = gpu.malloc(100)
    strict, relaxed = (client.register(memory, "w", relaxed=asked) for asked in (False, True))
    assert (strict.regions == relaxed.regions) == (gpu.vendor == "hip")


@only_hip
def test_the_rocm_that_pytorch_brings_is_the_one_that_starts(gpu, tmp_path):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").touch()
    shutil.copy(OUT / "test/hip/libamdhip64.so.6", tmp_path / "torch/lib/libamdhip64.so")
    maps = subprocess.check_output(
        [sys.executable, "-c",
         "import rdmareg; assert rdmareg.gpu.count()\n"
         "print(open('/proc/thread-self/maps').read())"],
        env={**os.environ, "PYTHONPATH": f"{OUT}/python:{tmp_path}",
             "LD_LIBRARY_PATH": f"{OUT}/test/hip:{os.environ.get('LD_LIBRARY_PATH', '')}"},
        text=True)
    assert "torch/lib/libamdhip64.so" in maps and "libamdhip64.so.6" not in maps
