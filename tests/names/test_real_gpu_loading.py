"""Loading onto a real GPU, with the daemon on `soft`. Run tests/gpu/run."""

import importlib.util
import os

import pytest

from tests.names.checkpoints import file_with
from tests.names.helpers import MIB, refused
from tests.names.test_real_gpu import pytestmark, start  # noqa: F401
from tests.support import DEADLINE

TENSOR_BYTES = 256 * MIB
MARK_STEP = 4 * MIB


def sparse_checkpoint(path, count):
    """It takes little disk: it is zero except for marks, each of which says where it belongs."""
    header = file_with({str(n): {"dtype": "I64", "shape": [TENSOR_BYTES // 8],
                                 "data_offsets": [n * TENSOR_BYTES, (n + 1) * TENSOR_BYTES]}
                        for n in range(count)})
    with path.open("wb", buffering=0) as file:
        file.write(header)
        file.truncate(len(header) + count * TENSOR_BYTES)
        for at in range(0, count * TENSOR_BYTES, MARK_STEP):
            os.pwrite(file.fileno(), (at + 1).to_bytes(8, "little"), len(header) + at)
    return path


def test_a_model_that_fills_most_of_the_gpu_is_loaded_and_outlives_its_loader(
        daemon, spawn, tmp_path):
    loader, successor = start(spawn, daemon)
    count = -(-loader.run("torch.cuda.mem_get_info()[1]") * 4 // (5 * TENSOR_BYTES))
    path = sparse_checkpoint(tmp_path / "model.safetensors", count)
    loader.start("""
        import resource
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        free, resident = torch.cuda.mem_get_info()[0], peak()
        state = client.load("model", path, to=0)
        free - torch.cuda.mem_get_info()[0], peak() - resident""", path=path)
    on_gpu, on_host = loader.result(10 * DEADLINE)
    assert on_gpu < count * TENSOR_BYTES + 256 * MIB and on_host < 512 * MIB
    loader.kill()

    assert successor.run("""
        def unexpected(done, total):
            raise AssertionError("it reads the file again")

        state = client.load("model", path, to=0, progress=unexpected)
        marks = torch.cat([tensor[::step // 8] for tensor in state.values()]).tolist()
        marks, sum(tensor.count_nonzero().item() for tensor in state.values())
        """, path=path, step=MARK_STEP) == (
            list(range(1, count * TENSOR_BYTES, MARK_STEP)), count * TENSOR_BYTES // MARK_STEP)
    with refused("exhausted", r"needs [\d.]+ GiB, and [\d.]+ .iB is free"):
        successor.run("client.load('twice', path, to=0)", path=path)


def test_pytorchs_pool_allocates_in_a_draft(daemon, spawn):
    maker, successor = start(spawn, daemon)
    maker.run("""
        draft = client.draft("model", 64 << 20, gpu=0)
        room = range(draft.memory.pointer, draft.memory.pointer + draft.size)
        with draft.pool():
            made = {"small": torch.arange(9, device="cuda"),
                    "large": torch.full([30 << 20], 7, dtype=torch.int8, device="cuda")}
        assert all(tensor.data_ptr() in room for tensor in made.values())
        assert torch.ones(9, device="cuda").data_ptr() not in room""")
    with refused("exhausted", "larger draft"):
        maker.run("with draft.pool(): torch.empty(64 << 20, dtype=torch.int8, device='cuda')")
    maker.run("""
        state = draft.commit(made)
        assert all(state[key].data_ptr() == made[key].data_ptr() for key in made)
        assert len(state.info.parts) == 2
        state.release()
        torch.cuda.empty_cache()
        assert made["small"].tolist() == list(range(9))""")
    maker.kill()
    assert successor.run("""
        state = client.attach("model")
        state["small"].tolist(), state["large"].sum().item()""") == (list(range(9)), 7 * 30 * MIB)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_from_pretrained_reserves_no_gpu_memory_of_its_own(daemon, spawn, tmp_path):
    first, second = start(spawn, daemon)
    first.run("""
        from transformers import LlamaConfig, LlamaForCausalLM
        model = LlamaForCausalLM(LlamaConfig(
            vocab_size=999, hidden_size=256, intermediate_size=512, num_hidden_layers=2,
            num_attention_heads=4, tie_word_embeddings=True, initializer_range=0.5))
        model.save_pretrained(path)""", path=tmp_path)
    generate = "model.generate(torch.tensor([[1, 5, 9]]).cuda(), max_new_tokens=12).tolist()"
    results = []
    for process in (first, second):
        assert process.run("""
            from transformers import AutoModelForCausalLM as Auto
            model = rdmareg.transformers.from_pretrained(Auto, path, device_map="cuda")
            model.device.type, torch.cuda.max_memory_reserved()""", path=tmp_path) == ("cuda", 0)
        results.append(process.run(generate))
        if process is first:
            first.kill()
    second.run("model = Auto.from_pretrained(path).cuda()")
    assert results == [second.run(generate)] * 2
