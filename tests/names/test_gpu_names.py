"""Names in GPU memory, on the stand-in libraries."""

import os

import numpy as np
import pytest

from tests.names.helpers import MIB, assert_equal, fetch, listed, refused, stand_in, state_dict
from tests.support import pattern, wait_until

DATA = pattern(3 * MIB + 5)

pytestmark = pytest.mark.skipif(
    os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd"),
    reason="this host has a real GPU, whose driver would compete with the stand-in")


@pytest.fixture(params=["cuda", "hip"])
def worker(request, daemon, spawn):
    """Starts a process with `client`, the stand-in's `library`, and `read(memory)`."""
    def start(**settings):
        process = spawn(daemon, stand_in(request.param, **settings))
        process.run("""
            import ctypes
            from rdmareg import gpu
            client = rdmareg.connect()
            library = ctypes.CDLL(name)

            def read(memory):
                gpu.copy(landing := bytearray(len(memory)), memory)
                return landing
            """, name={"cuda": "libcuda.so.1", "hip": "libamdhip64.so.6"}[request.param])
        return process

    return start


def write(process, **options):
    return process.run("""
        made = client.create("weights", len(data), "r", **options)
        made.memory[:] = data
        made.commit()
        made.remote(), made.gpu""", data=DATA, options=options)


def test_a_gpu_buffer_outlives_its_writer_and_is_known_by_uuid(daemon, client, worker):
    writer, successor = worker(), worker()
    remote, uuid = write(writer, gpu=1)
    assert uuid == writer.run("gpu.info(1).uuid") != writer.run("gpu.info(0).uuid")
    writer.kill()
    daemon.wait_for(clients=2, leases=1, bytes=4 * MIB)
    assert fetch(client, remote) == DATA
    assert listed(daemon)["weights"]["parts"] == [{"kind": "gpu", "gpu": uuid, "bytes": len(DATA)}]
    assert uuid in daemon.ctl("names").stdout
    assert not any(library in open(f"/proc/{daemon.pid}/maps").read()
                   for library in ("libcuda", "libamdhip"))

    assert successor.run("found = client.open('weights'); read(found.memory)") == DATA
    assert bytes(successor.run("found.remote()")) == bytes(remote)
    with pytest.raises(Exception, match="could not"):
        successor.run("found.memory[:2] = b'no'")
    successor.run("client.open('weights', writable=True).memory[:2] = b'ok'")
    assert successor.run("memory = found.memory; found.release(); read(memory[:2])") == b"ok"
    client.remove("weights")
    assert daemon.status()["bytes"] == 0


@pytest.mark.parametrize("stream", ["None", "gpu.Stream()"])
def test_the_commit_waits_for_the_writers_stream(client, worker, stream):
    writer = worker()
    remote = writer.run(f"""
        made, stream = client.create("weights", 100, "r", gpu=0), {stream}
        gpu.copy(made.memory, source := b"x" * 100, stream or 0)
        made.remote()""")
    assert fetch(client, remote) == bytes(100)
    writer.run("made.commit(stream)")
    assert fetch(client, remote) == b"x" * 100


def test_opening_from_another_gpu_gives_peer_access_or_says_why_not(daemon, worker):
    write(worker(), gpu=1)
    assert worker().run("""
        found = client.open("weights", gpu=0)
        gpu.copy(local := gpu.allocate(found.length, 0), found.memory)
        read(local)""") == DATA
    with refused("unsupported", "GPU 0 has no peer access to GPU 1"):
        worker(link="none").run("client.open('weights', gpu=0)")
    with refused("not_found", "does not see GPU-"):
        worker(gpus=1).run("client.open('weights')")
    assert listed(daemon)["weights"]["leases"] == 2


def test_a_process_with_no_gpu_is_told_so(client, worker):
    write(worker(), gpu=0)
    with refused("gpu", "no GPU"):
        client.open("weights")


def test_an_interior_range_is_shared_by_ipc_while_its_owner_lives(daemon, client, worker):
    owner, user = worker(), worker()
    remote = owner.run("""
        memory = gpu.allocate(len(data))
        memory[:] = data
        shared = client.share("cache", memory[5000:9000], "r")
        shared.remote()""", data=DATA)
    assert fetch(client, remote) == DATA[5000:9000]
    user.run("found = client.open('cache', writable=True)")
    assert user.run("read(found.memory)") == DATA[5000:9000]
    user.run("found.memory[:2] = b'hi'")
    assert owner.run("read(memory[4999:5003])") == DATA[4999:5000] + b"hi" + DATA[5002:5003]
    assert listed(daemon)["cache"]["parts"][0]["kind"] == "ipc"

    owner.kill()
    wait_until(lambda: not user.run("found.valid"))
    with refused("not_found"):
        user.run("client.open('cache')")
    with refused("unsupported", "only plain device memory"):
        user.run("client.share('heap', bytearray(100))")


def test_a_model_spans_gpus_and_is_pulled_between_them_and_the_host(client, worker):
    publisher = worker()
    assert publisher.run("""
        arrays = {"a": gpu.allocate(1000, 1), "b": gpu.allocate(300, 0), "c": host}
        arrays["tied"] = arrays["a"][256:512]
        arrays["a"][:], arrays["b"][:] = data[:1000], data[:300]
        parts = client.publish("model", arrays).info.parts
        [part.gpu and gpu.find(part.gpu) for part in parts]
        """, data=DATA, host=np.arange(3)) == [0, 1, None, None]
    publisher.kill()

    successor = worker()
    assert successor.run("""
        model = client.attach("model")
        (read(model["a"].memory), read(model["b"].memory), model["c"].tolist(),
         model["tied"].memory.pointer - model["a"].memory.pointer)
        """) == (DATA[:1000], DATA[:300], [0, 1, 2], 256)

    client.publish("seed", state_dict())
    assert successor.run("""
        ours, theirs = client.endpoint(), client.endpoint()
        ours.connect(theirs.address); theirs.connect(ours.address)
        first = client.pull(client.manifest("seed"), ours, "on-gpu", to=1)
        client.pull(client.manifest("on-gpu"), ours, "back", to="host")
        client.pull(client.manifest("model"), ours, "twin")
        (twin,) = client.names("twin")
        gpu.find(first.gpu), [part.gpu and gpu.find(part.gpu) for part in twin.parts]
        """) == (1, [0, 1, None, None])
    assert_equal(client.attach("back"), state_dict())
