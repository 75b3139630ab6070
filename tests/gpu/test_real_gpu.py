"""PyTorch and CuPy on a real GPU, with the daemon on `soft`. Run tests/gpu/run."""

import concurrent.futures
import importlib.util
import os

import pytest
import rdmareg

from tests.gpu.helpers import loopback, refused
from tests.support import pattern, wait_until

MIB = 1 << 20
SLOW_KERNEL_CYCLES = 300_000_000

pytestmark = [
    pytest.mark.skipif(not (os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")),
                       reason="this host has no GPU"),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed"),
    pytest.mark.usefixtures("isolated"),
]
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"),
                                reason="CuPy is not installed")
allocators = pytest.mark.parametrize(
    "allocator", ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"])


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


def start_torch(allocator="backend:native"):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    import torch

    return torch


def fetch(client, lease, **order):
    """What a transfer from the lease sends."""
    landing = client.allocate(lease.length, "w")
    endpoint, _other = loopback(client)
    endpoint.write(lease, landing.remote(), **order).wait()
    return bytes(landing.memory)


def test_the_gpu_is_described():
    info = rdmareg.gpu.info()
    print(info, rdmareg.gpu.runtime(info.vendor))
    properties = start_torch().cuda.get_device_properties(0)
    assert (info.name, info.memory_bytes) == (properties.name, properties.total_memory)
    assert info.uuid == f"GPU-{properties.uuid}" or info.vendor == "hip"
    assert info.dmabuf, info.why_not


@allocators
def test_a_model_takes_at_most_one_region_per_segment(daemon, allocator):
    torch = start_torch(allocator)
    client = rdmareg.connect(daemon.client_dir)
    sizes = [25, 1000, 4096, 300_000, 1_500_000] * 599 + [30_000_000] * 5
    model = torch.nn.ParameterList(
        torch.empty(size, dtype=torch.bfloat16, device="cuda") for size in sizes)
    leases = client.register(dict(model.named_parameters()), access="r")
    assert len(leases) == 3000
    assert {lease.path for lease in leases.values()} == {"dmabuf"}
    # The stream-ordered allocator has no segments: each tensor is an allocation.
    segments = 3000 if "Async" in allocator else len(torch.cuda.memory_snapshot())
    print(f"{allocator}: {daemon.totals()} in {segments} segments")
    parts = torch.cuda.memory_reserved() // (128 * MIB)  # Large segments are exported in parts.
    assert daemon.totals()["regions"] <= segments + parts
    assert daemon.totals()["bytes"] <= 4 * torch.cuda.memory_reserved()
    assert client.register(model[-1][1000:-1000], "rw").exact


@allocators
def test_a_new_allocation_at_the_same_address_is_a_miss(daemon, allocator):
    torch = start_torch(allocator)
    client = rdmareg.connect(daemon.client_dir)
    tensor = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    with client.register(tensor, "r", keep=True) as lease:
        address, regions = lease.pointer, lease.regions
    assert client.lookup(tensor, "r")
    del tensor
    torch.cuda.empty_cache()
    with refused("invalid", "freed"):
        client.register(rdmareg.gpu.Memory(address, 100), "r")
    tensor = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert tensor.data_ptr() == address
    assert client.lookup(tensor, "r") is None
    assert client.register(tensor, "r").regions != regions


def test_a_killed_clients_memory_is_free_again(daemon, spawn):
    def free():
        return rdmareg.gpu.memory_info()[0]

    before, worker = free(), spawn(daemon)
    assert worker.run("""
        import torch
        client = rdmareg.connect()
        lease = client.register(torch.empty(4 << 30, dtype=torch.uint8, device="cuda"), "rw")
        lease.path""") == "dmabuf"
    assert free() <= before - (4 << 30)
    worker.kill()
    wait_until(lambda: free() >= before - 16 * MIB, lambda: f"{before} bytes free, not {free()}")


def test_staged_transfers_follow_pytorchs_current_stream(daemon):
    torch = start_torch()
    client = rdmareg.connect(daemon.client_dir)
    tensor = torch.zeros(40 * MIB, dtype=torch.uint8, device="cuda")
    pinned = torch.zeros(40 * MIB, dtype=torch.uint8, pin_memory=True)
    print("pinned:", client.register(pinned).why)
    leases = client.register([tensor, pinned], force_staging=True)
    landing = client.allocate(len(tensor), "rw")
    endpoint, _other = loopback(client)
    tensor.fill_(0)  # Loading a kernel would wait for the GPU.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value, lease in enumerate(leases, 1):
            torch.cuda._sleep(SLOW_KERNEL_CYCLES)
            pinned.copy_(tensor.fill_(value), non_blocking=True)
            endpoint.write(lease, landing.remote()).wait()
            assert bytes(landing.memory) == bytes([value]) * len(tensor)

        # Without the wait, the old bytes go out: the test above can fail.
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        tensor.fill_(9)
        endpoint.write(leases[0], landing.remote(), stream=False).wait()
        assert landing.memory[0] == 2

        landing.memory[:] = pattern(len(tensor))
        endpoint.read(leases[0], landing.remote()).wait()
        assert tensor.cpu().numpy().tobytes() == landing.memory


def test_views_and_types_of_pytorch(daemon):
    torch = start_torch()
    client = rdmareg.connect(daemon.client_dir)
    matrix = torch.zeros(64, 32, device="cuda")
    assert client.register(matrix.T, "w").layout == ((32, 64), (4, 128), 4)
    assert client.register(matrix[:, 1], "r").length == 63 * 128 + 4
    assert client.register(matrix.to(torch.float8_e4m3fn), "w").length == 64 * 32
    assert client.register(matrix.cpu()).path == "staged"
    client.register(matrix, "w").sync("from_peer", event=torch.cuda.current_stream().record_event())
    with refused("invalid", "gaps"):
        client.register(matrix[:, 1], "w")
    with refused("unsupported", "no address"):
        client.register(matrix.to("meta"))
    with refused("range", "leave their"):
        client.register(rdmareg.gpu.Memory(matrix.data_ptr(), 1 << 40))

    class Foreign:
        __dlpack__, __dlpack_device__ = matrix.__dlpack__, matrix.__dlpack_device__

    foreign = client.register(Foreign(), "r")
    foreign.sync()
    assert (foreign.path, foreign.pointer, foreign.length) == ("dmabuf", matrix.data_ptr(), 8192)


@needs_cupy
def test_cupy_is_direct_and_managed_memory_is_staged(daemon):
    import cupy
    import numpy

    client = rdmareg.connect(daemon.client_dir)
    data = pattern(20 * MIB)
    plain = cupy.asarray(numpy.frombuffer(data, numpy.uint8))
    assert client.register(plain[100:200], "rw").path == "dmabuf"
    assert client.register(cupy.empty(25, cupy.float32), "rw").path == "dmabuf"

    managed = cupy.ndarray(len(data), cupy.uint8, cupy.cuda.malloc_managed(len(data)))
    lease = client.register(managed)
    assert lease.path == "staged" and "managed" in lease.why
    with cupy.cuda.Stream(non_blocking=True):
        cupy.cuda.Device().synchronize()
        managed[:] = plain
        assert fetch(client, lease) == data


def test_the_conveniences(daemon):
    client = rdmareg.connect(daemon.client_dir)
    memory, stream, done = rdmareg.gpu.allocate(MIB), rdmareg.gpu.Stream(), rdmareg.gpu.Event()
    lease, on_gpu = rdmareg.gpu.allocate_pinned(client, MIB, "r")
    rdmareg.gpu.copy(memory, pattern(MIB))
    rdmareg.gpu.copy(on_gpu, memory, stream)
    done.record(stream)
    assert fetch(client, lease, event=done) == pattern(MIB)
    assert client.register(memory, "rw").path == "dmabuf"
    assert rdmareg.gpu.find(rdmareg.gpu.info().uuid) == 0


def test_offloading_a_storage_takes_its_keys_away_first(daemon):
    torch = start_torch()
    client = rdmareg.connect(daemon.client_dir)
    offloaded, grown = (torch.zeros(MIB, dtype=torch.uint8, device="cuda") for _ in range(2))
    direct, staged = client.register(offloaded, "w"), client.register(grown, force_staging=True)
    endpoint, other = loopback(client)

    endpoint.receive(direct)
    with refused("busy", "the storage is registered"):
        offloaded.untyped_storage().resize_(0)
    endpoint.reset()
    offloaded.untyped_storage().resize_(0)
    assert not direct.valid and client.quota()["regions"].used == 1

    endpoint, other = loopback(client)
    receive = endpoint.receive(staged)
    grown.resize_(2 * MIB)
    successors = [torch.zeros(MIB, dtype=torch.uint8, device="cuda") for _ in range(2)]
    assert staged.pointer in [tensor.data_ptr() for tensor in successors]
    torch.cuda.synchronize()
    other.send(client.register(pattern(MIB))).wait()
    with refused("stale", "moved or freed"):
        receive.wait()
    assert not any(tensor.any() for tensor in successors)


class Sleeper:
    """GPU memory that gives up its pages and keeps its address, as in vLLM's sleep mode."""

    def __init__(self, length):
        from cuda.bindings import driver

        self.cuda, self.length = driver, length
        self.kind = driver.CUmemAllocationProp()
        self.kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self.kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self.kind.allocFlags.gpuDirectRDMACapable = 1
        self.address = self.call("cuMemAddressReserve", length, 0, 0, 0)
        self.memory = rdmareg.gpu.Memory(int(self.address), length)
        self.wake()

    def call(self, name, *arguments):
        status, *result = getattr(self.cuda, name)(*arguments)
        assert status == self.cuda.CUresult.CUDA_SUCCESS, (name, status)
        return result[0] if result else None

    def wake(self):
        self.pages = self.call("cuMemCreate", self.length, self.kind, 0)
        self.call("cuMemMap", self.address, self.length, 0, self.pages, 0)
        access = self.cuda.CUmemAccessDesc()
        access.location.type = self.kind.location.type
        access.flags = self.cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self.call("cuMemSetAccess", self.address, self.length, [access], 1)

    def sleep(self):
        self.call("cuMemUnmap", self.address, self.length)
        self.call("cuMemRelease", self.pages)


@pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="cuda-bindings is not installed")
@pytest.mark.parametrize("path", ["dmabuf", "staged"])
def test_a_lease_held_through_a_sleep_is_stale(daemon, path):
    start_torch().zeros(1, device="cuda")  # This makes a context current.
    client = rdmareg.connect(daemon.client_dir)
    pool = Sleeper(4 * MIB)
    lease = client.register(pool.memory, force_staging=path == "staged")
    assert lease.path == path
    landing = client.allocate(lease.length, "rw")
    endpoint, _other = loopback(client)
    for step in (pool.sleep, pool.wake):
        step()
        for use in (lambda: endpoint.write(lease, landing.remote()).wait(), lease.sync):
            with refused("stale", None):
                use()
    assert endpoint.query().state == "connected"

    rdmareg.gpu.copy(pool.memory, pattern(4 * MIB))
    assert fetch(client, client.register(pool.memory, force_staging=True)) == pattern(4 * MIB)
    assert client.register(pool.memory).regions != lease.regions


def test_a_graph_capture_survives_transfers_on_another_thread(daemon):
    client = rdmareg.connect(daemon.client_dir)
    torch = start_torch()
    staged = client.register(torch.full((1024,), 7, dtype=torch.uint8, device="cuda"),
                             force_staging=True)
    named, counter = client.create("pool", MIB, gpu=0), torch.zeros(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), concurrent.futures.ThreadPoolExecutor() as pool:
        counter += 1
        assert pool.submit(fetch, client, staged, stream=False).result() == b"\x07" * 1024
        pool.submit(named.release).result()
    graph.replay()
    assert counter.item() == 1


def test_a_name_is_not_unmapped_under_a_kernel_on_another_stream(daemon):
    client = rdmareg.connect(daemon.client_dir)
    torch = start_torch()
    named, stream = client.create("pool", MIB, gpu=0), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
    named.release()
    del named
    assert stream.query()


@allocators
def test_scattered_staged_pages_arrive_and_spare_their_neighbours(daemon, allocator):
    client = rdmareg.connect(daemon.client_dir)
    torch = start_torch(allocator)
    pool = torch.zeros(512, 2, 32768, dtype=torch.uint8, device="cuda")
    lease, far = client.register(pool, force_staging=True), client.allocate(32 * MIB, "r")
    far.memory[:] = b"\x05" * len(far.memory)
    endpoint, _other = loopback(client)
    pages = range(0, 32 * MIB, 65536)
    endpoint.read_pages(rdmareg.Pages(lease, far.remote(), pages, pages, 32768)).wait()
    assert pool[:, 0].eq(5).all() and pool[:, 1].eq(0).all()


@pytest.mark.parametrize("allocator", ["backend:native", "expandable_segments:True"])
def test_a_small_lease_is_charged_for_little_of_a_large_neighbour(daemon, allocator):
    client = rdmareg.connect(daemon.client_dir)
    large = start_torch(allocator).empty(1024 * MIB, device="cuda")
    with client.register(large[600 * MIB:601 * MIB], "r"):
        assert client.quota()["bytes"].used <= 512 * MIB


def test_slices_of_an_arena_are_charged_little_more_than_the_arena(daemon):
    client = rdmareg.connect(daemon.client_dir)
    arena = start_torch().empty(250 * MIB, device="cuda")
    leases = [client.register(piece, "w") for piece in 2 * arena.chunk(33)]
    assert {lease.path for lease in leases} == {"dmabuf"}
    assert client.quota()["bytes"].used <= (1000 + 6 * 31) * MIB


def test_a_pinned_tensor_is_pinned_and_never_staged(daemon):
    client = rdmareg.connect(daemon.client_dir)
    torch = start_torch()
    tensor = rdmareg.gpu.pinned_tensor(client, (4, 1024), torch.bfloat16)
    assert tensor.is_pinned() and client.register(tensor[1], "rw").path == "memfd"


@pytest.mark.parametrize("staged", [False, True])
def test_kv_pages_go_from_gpu_to_gpu_between_two_daemons(start_daemon, staged):
    torch = start_torch()
    prefill, decode = (rdmareg.connect(start_daemon().client_dir) for _ in range(2))
    page, count = 32 << 10, 4096
    blocks = torch.randint(256, (count, page), dtype=torch.uint8, device="cuda")
    pool = torch.zeros(2 * count, page, dtype=torch.uint8, device="cuda")
    server = decode.listen("127.0.0.1:0", secret=b"secret")
    server.offer("kv", decode.register(pool, force_staging=staged), "rw")
    peer = prefill.dial(server.address, secret=b"secret")
    pool.fill_(7)  # Other requests' blocks, which no staging copy has seen.
    torch.cuda.synchronize()

    places = torch.randperm(2 * count)[:count]
    pages = rdmareg.Pages(prefill.register(blocks, force_staging=staged), peer.lookup("kv"),
                          range(0, count * page, page), (places * page).tolist(), page)
    peer.write_pages(pages, notice=b"request 7")
    assert server.next_notice().data == b"request 7"
    expected = torch.full_like(pool, 7)
    expected[places] = blocks
    assert torch.equal(pool, expected)
