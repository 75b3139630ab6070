"""From a GPU pointer to a lease, on the stand-in libraries."""

import mmap
import os

import pytest

import rdmareg

from tests.gpu.helpers import only_cuda, only_hip, refused
from tests.gpu.standin.control import CHUNK, OUT_OF_MEMORY
from tests.support import OUT, PAGE, pattern

MIB = 1 << 20


def test_one_export_and_one_region_serve_an_allocation(gpu, daemon):
    client = gpu.start(daemon)
    memory = gpu.malloc(MIB)
    leases = client.register([memory[at:at + 100] for at in range(0, MIB, 1000)], "r")
    assert gpu.count("exports") == 1
    assert gpu.count("SetPointerAttribute") == 1
    daemon.wait_for(regions=1)
    assert leases[7].address - leases[0].address == 7000
    assert "dma-buf" in leases[0].why

    exact = client.register(memory[5000:5100], "w")
    assert exact.exact and exact.regions != leases[0].regions
    assert gpu.count("exports") == 1


def test_a_hit_costs_one_query_of_the_driver(gpu, daemon):
    client = gpu.start(daemon)
    memory = gpu.malloc(MIB)
    assert client.lookup(memory, "r") is None and gpu.count("exports") == 0
    first = client.register(memory, "r")
    queries, hits = gpu.count("PointerAttribute"), client.statistics().hits
    assert client.register(memory[10:20], "r").rkey == first.rkey
    assert gpu.count("PointerAttribute") == queries + 1
    assert client.statistics().hits == hits + 1


def test_a_new_allocation_at_the_same_address_is_a_miss(gpu, daemon):
    client = gpu.start(daemon)
    old = gpu.malloc(MIB)
    client.register(old, "r", keep=True).release()
    assert client.lookup(old, "r")
    gpu.free(old)
    new = gpu.malloc(MIB)
    assert new.pointer == old.pointer
    assert client.lookup(new, "r") is None
    client.register(new, "r")
    assert gpu.count("exports") == 2


def test_a_range_must_stay_in_its_allocation(gpu, daemon):
    client = gpu.start(daemon)
    first, second = gpu.malloc(4 * PAGE), gpu.malloc(4 * PAGE)
    assert second.pointer == first.pointer + 4 * PAGE
    held = client.register(first)
    with refused("range", "leave their .* allocation after 100 bytes"):
        client.register(rdmareg.gpu.Memory(second.pointer - 100, 101))
    assert held.valid


def test_a_range_must_not_cross_a_hole_in_a_reservation(gpu, daemon):
    client = gpu.start(daemon)
    with refused("range", f"after {CHUNK} bytes"):
        client.register(gpu.reserve(3, mapped=[0, 2]))


def test_a_freed_pointer_is_named(gpu, daemon):
    client = gpu.start(daemon)
    memory = gpu.malloc(MIB)
    gpu.free(memory)
    for access in ("", "r"):
        with refused("invalid", "may have been freed"):
            client.register(memory, access)


def test_the_current_gpu_stays_and_no_error_is_left_behind(gpu, daemon):
    client = gpu.start(daemon)
    memories = []
    for ordinal in (1, 0):
        gpu.use(ordinal)
        memories.append(gpu.malloc(MIB))
    for staged in (False, True):
        for memory in memories:
            client.register(memory, "rw", force_staging=staged).sync("from_peer")
            assert gpu.current() == 0
    if gpu.vendor == "hip":
        client.register(bytearray(10))
        assert gpu.library.hipGetLastError() == 0


@only_cuda
def test_a_thread_without_a_context_is_left_without(gpu, daemon):
    client = gpu.start(daemon)
    client.register(gpu.reserve(1, mapped=[0]), "r").sync()
    assert gpu.current() < 0


def test_host_memory_does_not_start_a_loaded_runtime(gpu, daemon):
    gpu.load()
    client = rdmareg.connect(daemon.client_dir)
    client.register(bytearray(100)).sync()
    assert gpu.count("Init") == gpu.count("PointerAttribute") == 0
    if gpu.vendor == "hip":
        assert gpu.count("DeviceCount") == 0


def test_host_memory_does_not_load_a_runtime(daemon, spawn):
    process = spawn(daemon, env={"LD_LIBRARY_PATH": f"{OUT}/test/cuda:{OUT}/test/hip"})
    loaded = "[name in open('/proc/thread-self/maps').read() for name in ('libcuda', 'libamdhip')]"
    process.run("client = rdmareg.connect(); lease = client.register(bytearray(100))")
    assert process.run(loaded) == [False, False]
    assert process.run("[rdmareg.gpu.info(i).vendor for i in range(rdmareg.gpu.count())]") == [
        "cuda", "cuda", "hip", "hip"]
    assert process.run(loaded) == [True, True]


@only_cuda
def test_an_old_driver_is_named(gpu, daemon):
    client = gpu.start(daemon, version=11040)
    memory = gpu.malloc(MIB)
    assert "CUDA 11.4) is too old" in client.register(memory).why
    assert not rdmareg.gpu.info().dmabuf and "install 515" in rdmareg.gpu.info().why_not
    with refused("unsupported", "too old"):
        client.register(memory, require_direct=True)


def test_a_host_without_a_driver_says_so(gpu):
    assert rdmareg.gpu.count() == 0
    with refused("gpu", "no NVIDIA driver" if gpu.vendor == "cuda" else "no ROCm"):
        rdmareg.gpu.runtime(gpu.vendor)
    with refused("gpu", "no NVIDIA driver.*no ROCm"):
        rdmareg.gpu.allocate(1)


def test_a_driver_without_gpus_says_so(gpu):
    gpu.load(gpus=0)
    with refused("gpu", "NO_DEVICE|NoDevice"):
        rdmareg.gpu.runtime(gpu.vendor)


def test_a_full_window_drops_kept_leases_and_is_then_named(gpu, daemon):
    client = gpu.start(daemon, bar1=3 * MIB)
    kept, held, extra = (gpu.malloc(2 * MIB) for _ in range(3))
    client.register(kept, "r", keep=True).release()
    lease = client.register(held, "r")
    assert client.statistics().evictions == 1
    with refused("exhausted", "BAR1 window of GPU 0000:1a:00.0 is full"):
        client.register(extra, "r")
    assert lease.valid


@pytest.fixture
def faulty_daemon(start_daemon, tmp_path):
    """Started here, since nobody would stop one that the test's own process started."""
    return start_daemon(devices=[f"soft:faults={tmp_path}"])


def test_a_nic_that_cannot_map_the_gpu_blames_the_window(gpu, faulty_daemon, tmp_path):
    client = gpu.start(faulty_daemon)
    client.register(gpu.malloc(MIB), "r", keep=True).release()
    (tmp_path / "fail_register").write_text("errno=12")
    with refused("exhausted", "BAR1"):
        client.register(gpu.malloc(MIB), "r")
    assert client.statistics().kept_count == 0


def test_a_failure_to_pin_a_twin_leaves_nothing(gpu, daemon):
    client = gpu.start(daemon)
    memory, before = gpu.managed(MIB), os.listdir("/proc/self/fd")
    gpu.fail("HostRegister", OUT_OF_MEMORY)
    with refused("exhausted", "could not pin host memory"):
        client.register(memory)
    assert os.listdir("/proc/self/fd") == before


def test_memory_that_cannot_be_direct_is_staged_and_says_why(gpu, daemon):
    client = gpu.start(daemon)
    pinned = mmap.mmap(-1, MIB)
    gpu.pin(pinned)
    for memory, why in [(gpu.managed(MIB), "managed"), (pinned, "pinned host"),
                        (bytearray(MIB), "private memory")]:
        lease = client.register(memory)
        assert lease.path == "staged" and why in lease.why
        with refused("unsupported", f"{why}.*require_direct"):
            client.register(memory, require_direct=True)
        with refused("unsupported", f"{why}.*allow_staging"):
            client.register(memory, "r")
        assert client.register(memory, "r", allow_staging=True).path == "staged"


def test_a_gpu_without_dmabuf_is_staged(gpu, daemon):
    lease = gpu.start(daemon, dmabuf=0).register(gpu.malloc(MIB))
    assert lease.path == "staged" and "exports no dma-bufs" in lease.why


def test_forced_staging_and_direct_leases_do_not_serve_each_other(gpu, daemon):
    client = gpu.start(daemon)
    memory = gpu.malloc(MIB)
    leases = [client.register(memory, "r", force_staging=forced) for forced in (True, False, True)]
    assert [lease.path == "staged" for lease in leases] == [True, False, True]
    assert leases[0].why == "staging was forced"


@only_hip
def test_amd_vmm_memory_is_staged_across_chunks(gpu, daemon):
    client = gpu.start(daemon)
    memory = gpu.reserve(3, mapped=range(3))[100:-100]
    assert client.register(memory).path == "staged"


def test_a_twin_for_peers_starts_with_what_the_gpu_was_told_to_write(gpu, daemon):
    client = gpu.start(daemon)
    memory = gpu.malloc(MIB)
    gpu.launch_fill(memory, 7)
    client.register(memory, "w", force_staging=True).sync("from_peer")
    assert gpu.read(memory) == bytes([7]) * MIB


def test_sync_checks_its_lease_and_range(gpu, daemon):
    client = gpu.start(daemon)
    memory = gpu.malloc(MIB, pattern(MIB))
    lease = client.register(memory, "r", force_staging=True)
    with refused("range", "not within"):
        lease.sync(offset=MIB - 1, length=2)
    with refused("denied", "no peer can have written"):
        lease.sync("from_peer")
    gpu.free(memory)
    gpu.malloc(MIB)
    with refused("stale", "has been freed"):
        lease.sync()


def test_a_twin_outlives_a_copy_that_timed_out(gpu, daemon):
    client = gpu.start(daemon)
    lease = client.register(gpu.managed(MIB))
    gpu.stall()
    with refused("timeout", "did not finish"):
        lease.sync(stream=False, timeout=0.01)
    with refused("timeout", "did not finish"):
        lease.sync(stream=False, timeout=0.01)
    assert gpu.count("Copy") == 1
    lease.release()
    assert gpu.count("HostUnregister") == 0

    # The copy runs now, and would crash if its twin had been unmapped.
    gpu.stall(False)
    for _ in range(2):
        client.register(bytearray(1)).release()
    assert gpu.count("HostUnregister") == 1


@only_cuda
def test_a_peers_write_is_flushed_unless_the_gpu_orders_it(gpu, daemon):
    client = gpu.start(daemon)
    client.register(gpu.malloc(MIB), "w").sync("from_peer")
    assert gpu.count("Flush") == 1
    os.environ["STANDIN_ORDERING"] = "100"
    client.register(gpu.malloc(MIB), "w").sync("from_peer")
    assert gpu.count("Flush") == 1
