"""`load` agrees with the safetensors library, and `rdmareg.pytorch` restores a module."""

import contextlib

import rdmareg
from rdmareg._names.checkpoint import File, read_header
from tests.frameworks.helpers import need
from tests.names.checkpoints import damaged_copies
from tests.names.helpers import refused
from tests.names.test_checkpoints import GOOD
from tests.support import pattern

torch = need("torch")
library = need("safetensors")
safetensors = need("safetensors.torch")


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("frequencies", torch.rand(4), persistent=False)
        self.scale = torch.rand(4)

    def forward(self, tokens):
        return self.head(self.embedding(tokens) * self.frequencies * self.scale)


def test_every_type_that_the_library_writes_comes_back_as_it_reads_it(client, tmp_path):
    names = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32
        float64 complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
        float4_e2m1fn_x2""".split()
    data = torch.frombuffer(bytearray(pattern(48)), dtype=torch.uint8).view(2, 24)
    state = {name: (data % 2 if name == "bool" else data.clone()).view(getattr(torch, name))
             for name in names}
    safetensors.save_file({**state, "scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)},
                          path := tmp_path / "file")
    expected, found = safetensors.load_file(path), client.load("model", path)
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape), key
        assert bytes(found[key].clone().untyped_storage()) == bytes(
            tensor.clone().untyped_storage()), key
    arrays = client.attach("model", framework="numpy")
    assert [arrays[name].dtype.name for name in names] == [*names[:-1], "uint8"]


def test_whatever_the_library_accepts_among_fuzzed_files_is_read_alike(tmp_path, monkeypatch):
    monkeypatch.setattr("rdmareg._names.checkpoint.identity", lambda status: ())  # It sleeps.
    compared = 0
    for data in damaged_copies(GOOD, 3000):
        try:
            expected = {key: bytes(about["data"]) for key, about in library.deserialize(data)}
        except library.SafetensorError:
            continue
        (path := tmp_path / "file").write_bytes(data)
        with contextlib.ExitStack() as closing:
            try:
                found = read_header(File(path, closing))
            except rdmareg.Error as error:
                # The format forbids the first, and no framework can make a tensor of the others.
                assert any(words in error.message for words in ("twice", "too large", "its shape"))
                continue
        assert {key: data[t.position:][:t.length] for key, t in found.items()} == expected
        compared += 1
    assert compared > 50


def test_the_manuals_recipe_restores_ties_and_all_buffers(client):
    original = Module()
    client.publish("model", rdmareg.pytorch.tensors(original))
    with torch.device("meta"):
        restored = Module()
    rdmareg.pytorch.assign(restored, state := client.attach("model"))
    assert torch.equal(restored(torch.arange(9)), original(torch.arange(9)))
    assert restored.head.weight is restored.embedding.weight
    assert restored.head.weight.data_ptr() == state["head.weight"].data_ptr()
    assert restored.state_dict().keys() == original.state_dict().keys()


def test_a_checkpoint_fills_a_module_that_has_the_rest(client, tmp_path):
    safetensors.save_model(original := Module(), tmp_path / "model.safetensors")
    state = client.load("model", tmp_path)
    with torch.device("meta"):
        restored = Module()
    for wrong, words in [(state, "lack 'frequencies', 'scale'"),
                         ({**state, "extra": torch.ones(1)}, "no place for 'extra'")]:
        with refused("mismatch", words):
            rdmareg.pytorch.assign(restored, wrong)
    restored.frequencies, restored.scale = original.frequencies, original.scale
    with refused("mismatch", "another shape for 'scale'"):
        rdmareg.pytorch.assign(restored, {**state, "scale": torch.ones(5)})
    assert restored.head.weight.is_meta
    rdmareg.pytorch.assign(restored, state)
    assert len(state) == 1 and restored.head.weight is restored.embedding.weight
    assert torch.equal(restored(torch.arange(9)), original(torch.arange(9)))
