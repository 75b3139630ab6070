"""What staged leases cost, and how their release meets the copies into them."""

import concurrent.futures
import contextlib
import os
import resource

import pytest
import rdmareg

from tests.gpu.helpers import loopback, only_cuda, refused
from tests.support import PAGE, pattern, wait_until


def released(lease):
    try:
        lease.release()
    except rdmareg.Error as error:
        assert error.reason == "busy"
        return False
    return True


def slab_bytes():
    total = 0
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(entry).startswith("/memfd:rdmareg "):
                total += os.stat(entry).st_blocks * 512
    return total


def test_a_read_fails_if_its_lease_goes_before_the_bytes_are_copied(client):
    endpoint, _other = loopback(client)
    far = client.allocate(100, "r")
    lease = client.register(heap := bytearray(pattern(100)))
    read = endpoint.read(lease, far.remote())
    wait_until(lambda: released(lease), "the NIC to finish")
    with refused("stale", "take the completion first"):
        read.wait()
    assert heap == pattern(100)


@only_cuda
def test_a_release_waits_for_the_copy_into_its_memory(gpu, daemon):
    client = gpu.start(daemon)
    endpoint, _other = loopback(client)
    far = client.allocate(100, "r")
    far.memory[:] = pattern(100)
    lease = client.register(memory := gpu.managed(100))
    read = endpoint.read(lease, far.remote())
    marks = gpu.count("EventRecord")
    gpu.stall()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(read.wait)
        wait_until(lambda: gpu.count("EventRecord") > marks, "the copy to be awaited")
        releasing = threads.submit(lambda: (lease.release(), gpu.read(memory))[1])
        with pytest.raises(concurrent.futures.TimeoutError):
            releasing.result(0.5)
        gpu.stall(False)
        assert releasing.result() == pattern(100) and waiting.result().ok


def test_many_twins_take_few_descriptors_and_give_their_pages_back(isolated, daemon):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    with rdmareg.connect(daemon.client_dir) as client:
        leases = [client.register(b"%8d" % n) for n in range(300)]
        endpoint, _other = loopback(client)
        far = client.allocate(8, "w")
        for n in (0, 150, 299):
            endpoint.write(leases[n], far.remote()).wait()
            assert far.memory == b"%8d" % n
        before = slab_bytes()
        del leases[1:]
        assert before - slab_bytes() >= 298 * PAGE


def test_a_twin_beyond_the_quota_is_refused_before_it_is_made(start_daemon):
    daemon = start_daemon(config='[defaults.limits]\nbytes = "1MiB"\n')
    with rdmareg.connect(daemon.client_dir) as client, refused("quota", "left of the tenant's"):
        client.register(bytes(17 << 20))


@only_cuda
@pytest.mark.parametrize("kind", ["named", "pinned"])
def test_memory_of_no_framework_follows_the_default_stream(gpu, daemon, kind):
    client = gpu.start(daemon)
    gpu.use(0)
    if kind == "named":
        lease = client.create("draft", 100, gpu=0)
        memory = lease.memory
    else:
        lease, memory = rdmareg.gpu.allocate_pinned(client, 100)
    endpoint, _other = loopback(client)
    far = client.allocate(100, "w")
    gpu.launch_fill(memory, 1)
    endpoint.write(lease, far.remote()).wait()
    assert far.memory[0] == 1
    gpu.launch_fill(memory, 2)
    lease.sync()
    assert gpu.read(memory)[0] == 2
