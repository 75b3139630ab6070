"""Names with PyTorch on a real GPU, and the daemon on `soft`. Run tests/gpu/run."""

import importlib.util
import os

import pytest

from tests.names.helpers import refused
from tests.names.test_store import Managed
from tests.support import wait_until

pytestmark = [
    pytest.mark.skipif(not (os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")),
                       reason="this host has no GPU"),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed"),
]

START = """
    import torch
    client = rdmareg.connect()

    def tensors():
        torch.manual_seed(0)
        tied = torch.randn(1000, 64, device="cuda", dtype=torch.bfloat16)
        return {"tied": tied, "again": tied, "rows": tied[10:20].T, "host": torch.arange(5),
                "float8": torch.randn(33, device="cuda").to(torch.float8_e4m3fn)}"""


def start(spawn, daemon):
    """Two processes, which load PyTorch at the same time."""
    both = spawn(daemon), spawn(daemon)
    for process in both:
        process.start(START)
    for process in both:
        process.result()
    return both


def test_tensors_survive_their_publisher_and_the_daemon(spawn):
    with Managed() as daemon:
        publisher, successor = start(spawn, daemon)
        assert publisher.run("client.publish('model', tensors()).leases[0].path") == "dmabuf"
        publisher.kill()
        daemon.restart()
        successor.run("""
            client.reconnect()
            with torch.device("meta"):
                model = client.attach("model")
            for key, expected in tensors().items():
                found = model[key]
                assert (found.dtype, found.device) == (expected.dtype, expected.device), key
                assert torch.equal(found.float(), expected.float()), key
            assert model["tied"].data_ptr() == model["again"].data_ptr()
            assert model["rows"].data_ptr() == model["tied"][10].data_ptr()

            charged = client.quota()["bytes"].used
            lease = client.register(model["float8"], "r")
            assert (lease.path, client.quota()["bytes"].used) == ("dmabuf", charged)
            client.remove("model")""")
        with pytest.raises(Exception, match="illegal memory access"):
            successor.run("model['tied'].zero_(); torch.cuda.synchronize()")
        successor.kill()


def test_the_commit_waits_for_the_current_stream_and_ipc_shares_a_slice(daemon, spawn):
    owner, user = start(spawn, daemon)
    assert owner.run("""
        made = client.create("slow", 1000, gpu=0)
        target = torch.as_tensor(made.memory).fill_(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
            target.fill_(7)
            busy = not stream.query()
            made.commit()
        busy, stream.query()""") == (True, True)
    assert user.run("torch.as_tensor(client.open('slow').memory).sum().item()") == 7000

    owner.run("""
        padding, cache = torch.ones(999, device="cuda"), torch.arange(1000.0, device="cuda")
        shared = client.share("cache", cache[100:200])""")
    assert user.run("""
        found = client.open("cache", writable=True)
        view = torch.as_tensor(found.memory).view(torch.float32)
        first = view[0].item()
        view.zero_(); torch.cuda.synchronize()
        first""") == 100
    assert owner.run("cache[[99, 100, 199, 200]].tolist()") == [99, 0, 0, 200]
    owner.kill()
    wait_until(lambda: not user.run("found.valid"))
    with refused("not_found"):
        user.run("client.open('cache')")


def test_a_captured_graph_follows_30_updates_in_place(daemon, spawn):
    trainer, worker = start(spawn, daemon)
    trainer.run("""
        layers = {key: torch.zeros(1 << 22, device="cuda") for key in "ab"}
        model = client.publish("model", layers, metadata=b"0")""")
    worker.run("""
        model = client.attach("model")

        def forward():
            first = model["a"].clone()
            torch.cuda._sleep(2_000_000)  # An update here would give the two different steps.
            return torch.stack(torch.cat([first, model["b"]]).aminmax())

        forward(); torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = forward()

        def replay():
            with model.reading() as lock:
                graph.replay()  # It is the unlock that waits for it.
            assert output.tolist() == [int(lock.metadata)] * 2, (output, lock.metadata)
            return int(lock.metadata)""")
    for step in range(1, 31):
        worker.start("while replay() < step: pass", step=step)
        trainer.run("""
            with torch.cuda.stream(torch.cuda.Stream()), model.updating(b"%d" % step):
                for tensor in model.values():
                    torch.cuda._sleep(2_000_000)
                    tensor.fill_(step)""", step=step)
        worker.result()
    assert worker.run("replay()") == 30
