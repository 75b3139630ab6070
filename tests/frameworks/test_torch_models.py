"""Whatever PyTorch hands out can be published, and what comes back works in PyTorch."""

import copy
import gc
import io
import multiprocessing
from multiprocessing.reduction import ForkingPickler

import pytest

from tests.frameworks.helpers import need
from tests.names.helpers import refused
from tests.support import DEADLINE, pattern

torch = need("torch")
safetensors = need("safetensors.torch")


def raw(tensor):
    values = tensor.detach().resolve_conj().resolve_neg()
    packed = torch.empty(values.shape, dtype=values.dtype).copy_(values)
    return packed.flatten().view(torch.uint8).numpy().tobytes() if packed.numel() else b""


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key, tensor in expected.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        assert raw(found[key]) == raw(tensor), key


def build():
    module = torch.nn.Sequential(torch.nn.Embedding(50, 9), torch.nn.BatchNorm1d(9),
                                 torch.nn.Linear(9, 50)).to(torch.bfloat16).eval()
    module[2].weight = module[0].weight
    module.register_buffer("scale", torch.randn(5, 3).to(torch.float8_e4m3fn))
    module.register_buffer("unused", torch.empty(0, 3))
    return module


def test_an_attached_module_computes_and_saves_as_the_original_did(client, tmp_path):
    original = build()
    client.publish("model", original.state_dict())
    with torch.device("meta"):
        restored = build()
        model = client.attach("model")
    assert model._metadata == original.state_dict()._metadata
    restored.load_state_dict(model, assign=True)
    tokens = torch.arange(20)
    assert torch.equal(restored(tokens), original(tokens))
    assert {restored[i].weight.data_ptr() for i in (0, 2)} == {model["0.weight"].data_ptr()}

    for name, module in (("original", original), ("restored", restored)):
        safetensors.save_model(module, tmp_path / name)
    assert (tmp_path / "restored").read_bytes() == (tmp_path / "original").read_bytes()
    torch.save(model, saved := io.BytesIO())
    assert_same(torch.load(io.BytesIO(saved.getvalue())), original.state_dict())
    assert_same(copy.deepcopy(restored).state_dict(), original.state_dict())

    loaded = safetensors.load_file(tmp_path / "restored")
    assert_same(client.publish("again", loaded), loaded)
    assert len(client.register(loaded)) == len(loaded)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_type_and_view_comes_back(client):
    data = torch.frombuffer(bytearray(pattern(960)), dtype=torch.uint8)
    types = {kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
    state = {str(kind): data.clone().view(kind) for kind in types if "torch.q" not in str(kind)}
    published = client.publish("types", state)
    for key, tensor in state.items():
        assert published[key].dtype == tensor.dtype
        assert torch.equal(published[key].view(torch.uint8), data), key
    assert {lease.length for lease in client.register(published, "r").values()} == {960}

    matrix, wave = torch.randn(6, 10), torch.randn(5, dtype=torch.complex64)
    odd = bytearray(pattern(64))
    state = {
        "transposed": matrix.T, "column": matrix[:, 3], "broadcast": matrix[0].expand(3, 10),
        "windows": torch.arange(9).unfold(0, 4, 2), "scalar": torch.tensor(2.5),
        "channels last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "conjugate": wave.conj(), "negative": wave.conj().imag, "wave": wave,
        "empty": matrix[3:3], "parameter": torch.nn.Parameter(torch.ones(3)),
        "bytes": data[3:20], "words": data[8:40].view(torch.int64),
        "misaligned": torch.frombuffer(odd, dtype=torch.int32, count=8, offset=1),
    }
    client.publish("views", state)
    found = client.attach("views")
    assert_same(found, state)
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in found.values())


def test_a_tensor_holds_its_name_without_the_collector(daemon, client):
    client.publish("model", {"w": torch.ones(4)})
    gc.disable()
    try:
        tensor = client.attach("model")["w"]
        client.register(tensor).release()
        client.remove("model")
        assert daemon.status()["regions"] == 2
        del tensor
        daemon.wait_for(regions=0)
    finally:
        gc.enable()


def add_one(tensor):
    tensor += 1


def test_a_spawned_child_and_its_parent_both_stay_in_the_name(client):
    published = client.publish("model", {"first": torch.ones(5000), "w": torch.zeros(4)})
    tensor, reader = published["w"], client.attach("model")["w"]
    child = multiprocessing.get_context("spawn").Process(target=add_one, args=[tensor[1:]])
    child.start()
    child.join(DEADLINE)
    assert child.exitcode == 0
    tensor[0] = 5
    assert reader.tolist() == tensor.tolist() == [5, 1, 1, 1]


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_sharing_never_takes_a_tensor_out_of_its_name(client, monkeypatch, strategy):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    writer = client.publish("model", {"w": torch.zeros(4)})["w"]
    reader = client.attach("model")["w"]
    lease = client.register(reader, "r")
    client.remove("model")
    received = ForkingPickler.loads(ForkingPickler.dumps(reader.share_memory_()))
    passed_on = ForkingPickler.loads(ForkingPickler.dumps(received))
    with refused("unsupported", "out of its name"):
        writer.share_memory_()
    writer += 3
    assert reader.tolist() == received.tolist() == passed_on.tolist() == [3] * 4
    assert lease.valid
