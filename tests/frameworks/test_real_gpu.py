"""Models in the memory of a real GPU, handed to each framework. Run tests/gpu/run."""

import gc
import os

import numpy as np
import pytest

from tests.frameworks.helpers import need
from tests.names.helpers import refused

if not (os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")):
    pytest.skip("this host has no GPU", allow_module_level=True)

torch = need("torch")
cupy = pytest.importorskip("cupy", reason="CuPy is not installed")


def test_an_attached_module_saves(client, tmp_path):
    save_model = need("safetensors.torch").save_model
    module = torch.nn.Linear(10, 10, device="cuda", dtype=torch.bfloat16)
    module.register_buffer("unused", torch.empty(0, 3, device="cuda"))
    save_model(module, tmp_path / "before")
    client.publish("model", module.state_dict())
    module.load_state_dict(state := client.attach("model"), assign=True)
    save_model(module, tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
    assert all(tensor.is_cuda for tensor in state.values())
    assert [lease.length for lease in client.register(state, "r").values()] == [200, 20, 0]


def test_cupys_views_and_types_come_back(client):
    matrix = cupy.arange(60, dtype=cupy.float32).reshape(6, 10)
    state = {"transposed": matrix.T, "column": matrix[:, 3], "reversed": matrix[::-1],
             "scalar": matrix.sum(), "empty": matrix[:0], "mask": matrix > 9, "wave": matrix * 1j,
             "bfloat16": cupy.asarray(np.arange(5).astype(need("ml_dtypes").bfloat16))}
    assert len(client.register(state, "r")) == len(state)
    client.publish("model", state)
    model = client.attach("model")
    assert len(client.register(model, "r")) == len(state)
    for key, expected in state.items():
        # The CUDA array interface, which `asarray` goes by, has no name for bfloat16.
        for convert in [cupy.from_dlpack] + [cupy.asarray] * (key != "bfloat16"):
            found = convert(model[key])
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), (key, convert)
            assert found.get().tobytes() == expected.get().tobytes(), (key, convert)


def test_a_cupy_view_with_gaps_is_not_sent_whole(client, loop):
    with refused("invalid", "gaps"):
        loop.sent_by(client.register(cupy.ones((4, 4))[:, 1], force_staging=True))


@pytest.mark.parametrize("whole", [False, True], ids=["array", "memory"])
@pytest.mark.parametrize("way", ["torch.from_dlpack", "torch.as_tensor", "cupy.from_dlpack",
                                 "cupy.asarray", "jax.numpy.asarray"])
def test_each_framework_keeps_the_memory_that_it_takes(client, way, whole):
    module, _, function = way.rpartition(".")
    client.publish("model", {"w": cupy.arange(256, dtype=cupy.uint8)})
    given = client.open("model").memory[:256] if whole else client.attach("model")["w"]
    taken = getattr(need(module), function)(given)
    del given
    client.remove("model")
    gc.collect()
    with client.publish("other", {"w": cupy.zeros(256, cupy.uint8)}):
        assert taken.tolist() == list(range(256))


def test_memory_that_the_nic_is_to_send_is_not_reused_unnoticed(client, loop):
    """`soft` cannot move these bytes, so the send waits behind one that has no receive."""
    jax = need("jax")
    array, tensor = jax.numpy.arange(1024.0), torch.ones(1024, device="cuda")
    leases = client.register([array, tensor])
    assert [lease.path for lease in leases] == ["dmabuf"] * 2
    with client.endpoint(rnr_retries=7) as sender, client.endpoint() as receiver:
        sender.connect(receiver.address)
        receiver.connect(sender.address)
        sender.send(None)
        send = sender.send(leases)
        donate = jax.jit(lambda values: -values, donate_argnums=0)
        with pytest.raises(Exception, match="external reference"):
            donate(array)
        tensor.resize_(4096)
        assert send._record.arrival.check().reason == "stale"
    with refused("flushed"):
        send.wait()
    assert donate(array)[5] == -5
