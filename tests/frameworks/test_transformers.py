"""`rdmareg.transformers` gives what transformers gives. The models are tiny and random."""

import os

import pytest

import rdmareg
from tests.frameworks.helpers import need
from tests.names.helpers import listed, refused
from tests.support import DEADLINE

os.environ["HF_HUB_OFFLINE"] = "1"
torch = need("torch")
transformers = need("transformers")
Auto = transformers.AutoModelForCausalLM

SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
         "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
# Each has its configuration, its type, and the size of its shards.
FAMILIES = {
    # Tied weights, and rotary frequencies that are not saved.
    "llama": ({**SIZES, "tie_word_embeddings": True}, torch.bfloat16, "8KB"),
    "gpt2": ({"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.5},
             torch.float32, "1GB"),
    # Its experts are renamed and merged as they are loaded.
    "mixtral": ({**SIZES, "num_local_experts": 4}, torch.float32, "40KB"),
}


def save(folder, family="llama", seed=0):
    settings, dtype, shard_size = FAMILIES[family]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings, bos_token_id=1,
                                               eos_token_id=None)
    model = Auto.from_config(config, dtype=dtype)
    model.generation_config.update(max_new_tokens=12, repetition_penalty=1.5)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def tokens(model):
    return model.generate(torch.tensor([[1, 5, 9, 2]], device=model.device))[0].tolist()


def assert_alike(found, expected):
    assert type(found) is type(expected) and not found.training
    assert found.config.to_dict() == expected.config.to_dict()
    assert found.config._attn_implementation == expected.config._attn_implementation
    assert found.generation_config.to_dict() == expected.generation_config.to_dict()
    assert dict(found.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    ours, theirs = rdmareg.pytorch.tensors(found), rdmareg.pytorch.tensors(expected)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert tokens(found) == tokens(expected)


def test_three_families_give_the_same_tokens_after_sigkill(daemon, spawn, tmp_path, monkeypatch):
    folders = [save(tmp_path / family, family) for family in FAMILIES]
    assert [len(list(folder.glob("*.safetensors"))) > 1 for folder in folders] == [1, 0, 1]
    expected = [Auto.from_pretrained(folder) for folder in folders]
    first = spawn(daemon)
    first.start("""
        import torch
        from transformers import AutoModelForCausalLM
        models = [rdmareg.transformers.from_pretrained(AutoModelForCausalLM, f) for f in folders]
        [model.generate(torch.tensor([[1, 5, 9, 2]]))[0].tolist() for model in models]
        """, folders=folders)
    before = first.result(10 * DEADLINE)
    first.kill()
    daemon.wait_for(clients=0)
    assert len(listed(daemon)) == 3 and all(len(set(each)) > 8 for each in before)

    monkeypatch.setenv("RDMAREG_DIR", str(daemon.client_dir))
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    models = [rdmareg.transformers.from_pretrained(Auto, folder) for folder in folders]
    assert list(map(tokens, models)) == before
    for model, original in zip(models, expected):
        assert_alike(model, original)
    assert [m.lm_head.weight is m.get_input_embeddings().weight for m in models] == [
        True, True, False]
    assert all(info["leases"] for info in listed(daemon).values())


def test_a_change_is_never_served_the_old_weights(client, tmp_path):
    def version_for(cls=Auto, **arguments):
        model = rdmareg.transformers.from_pretrained(cls, tmp_path, client=client, name="model",
                                                     **arguments)
        arguments.pop("device_map", None)  # For that, transformers itself needs accelerate.
        assert_alike(model, cls.from_pretrained(tmp_path, **arguments))
        return client.names("model")[0].version

    save(tmp_path)
    first = version_for()
    assert first == version_for(dtype="bfloat16", device_map={"": "cpu"}, low_cpu_mem_usage=True)
    assert first == version_for(transformers.LlamaForCausalLM, attn_implementation="eager")
    assert first == version_for(config=transformers.AutoConfig.from_pretrained(tmp_path))
    others = [version_for(torch_dtype=torch.float32),
              version_for(rope_parameters={"rope_type": "default", "rope_theta": 7.0}),
              version_for()]
    save(tmp_path, seed=1)
    assert len({first, *others, version_for()}) == 5


def test_a_repository_in_the_hubs_cache_follows_its_revision(client, tmp_path):
    (repository := tmp_path / "models--org--tiny/refs").mkdir(parents=True)
    for seed, commit in enumerate(("a" * 40, "b" * 40)):
        folder = save(repository.parent / "snapshots" / commit, "gpt2", seed)
        (repository / "main").write_text(commit)
        model = rdmareg.transformers.from_pretrained(Auto, "org/tiny", client=client,
                                                     cache_dir=tmp_path, local_files_only=True)
        assert torch.equal(model.lm_head.weight, Auto.from_pretrained(folder).lm_head.weight)
    (info,) = client.names()
    assert info.name.startswith("transformers/tiny/")


def test_what_it_cannot_do_is_refused(daemon, client, tmp_path, monkeypatch):
    save(tmp_path, "gpt2")
    for arguments in ({"quantization_config": {"bits": 4}}, {"tp_plan": "auto"}):
        with refused("unsupported", next(iter(arguments))):
            rdmareg.transformers.from_pretrained(Auto, tmp_path, client=client, **arguments)
    with refused("invalid", "'disk'"):
        rdmareg.transformers.from_pretrained(Auto, tmp_path, client=client, device_map={"": "disk"})
    with pytest.raises(TypeError, match="colour"):
        rdmareg.transformers.from_pretrained(Auto, tmp_path, client=client, colour=1)
    (tmp_path / "adapter_config.json").write_text("{}")
    with refused("unsupported", "adapter"):
        rdmareg.transformers.from_pretrained(Auto, tmp_path, client=client)
    monkeypatch.setenv("RDMAREG_DIR", str(tmp_path))
    with refused("unavailable"):
        rdmareg.transformers.from_pretrained(Auto, tmp_path)
    assert not listed(daemon)
