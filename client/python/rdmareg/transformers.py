"""Hugging Face models whose weights outlive the process. It needs transformers 5.

    model = rdmareg.transformers.from_pretrained(AutoModelForCausalLM, path, device_map="cuda")

What a model holds can differ from its checkpoint in keys, types and shapes, and only transformers
knows how. So the first process lets transformers load the model in host memory, and publishes the
result. Every process, that one included, then builds the model with no memory and gives it the
published tensors, so that a first start and a restart return the same thing.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

from . import pytorch as _pytorch
from ._client import Client, connect
from ._errors import Error
from ._names import checkpoint as _checkpoint
from ._names import model as _model
from ._names.buffers import NamedLease
from ._names.load import place_named
from ._names.once import Once, digest, uuid_of

__all__ = ["from_pretrained"]

# The arguments of transformers that say where the files are, with their defaults.
_HUB = {"cache_dir": None, "force_download": False, "local_files_only": False, "proxies": None,
        "revision": "main", "subfolder": "", "token": None}
# Those that choose among the files, or decide which tensors come of them.
_CHOOSING = ("ignore_mismatched_sizes", "key_mapping", "use_safetensors", "variant")
# Those that change only how the files are read.
_READING = ("disable_mmap", "low_cpu_mem_usage", "tqdm_class", "weights_only")
# With these, transformers replaces modules or spreads weights as it loads, which attaching skips.
_UNSUPPORTED = """
    adapter_kwargs device_mesh distributed_config fusion_config gguf_file kernel_config load_in_4bit
    load_in_8bit max_memory offload_buffers offload_folder output_loading_info quantization_config
    state_dict tp_plan tp_size use_kernels
""".split()
_PLANNED_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def from_pretrained(
    cls: Any,
    path: str | os.PathLike[str],
    *,
    client: Client | None = None,
    name: str | None = None,
    ttl: float | None = None,
    wait: float = 3600,
    replace: bool = False,
    **arguments: Any,
) -> Any:
    """`cls.from_pretrained(path, ...)`, with the weights attached if an earlier process has them.

    The weights are read-only, and lie on the one device that `device_map` names.

    client: by default, a new connection that lasts as long as the weights are in use.
    name: by default, one made from the path, the class, the dtype and the device.
    ttl, wait, replace: as for `Client.load`.
    """
    client = client or connect()
    import torch
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        raise Error("unsupported", f"transformers is {transformers.__version__}; upgrade it to 5")
    for argument in _UNSUPPORTED:
        if arguments.pop(argument, None):
            raise _unsupported(f"take `{argument}`")
    gpu = _gpu_for(arguments.pop("device_map", None))
    hub = {key: arguments.pop(key, default) for key, default in _HUB.items()}
    path = os.fspath(path)
    if local := os.path.isdir(path):
        weights = _identify_files(Path(path, hub["subfolder"]))
    else:
        weights = hub["revision"] = _commit_of(path, hub)

    model = _empty_model(cls, path, hub, dict(arguments))
    kind = f"{type(model).__module__}.{type(model).__qualname__}", str(model.config.dtype), gpu
    if name is None:
        origin = os.path.realpath(path) if local else path
        label = re.sub(r"[^A-Za-z0-9._-]", "_", os.path.basename(origin))[:100]
        name = f"transformers/{label}/{digest(origin, hub['subfolder'], kind)[:12]}"
    settings = {**json.loads(model.config.to_json_string(use_diff=False)), "_name_or_path": None}
    choices = [arguments.get(key) for key in _CHOOSING]
    source = digest("transformers", weights, hub["subfolder"], kind, settings, repr(choices))
    once = Once(client, name, source, "torch", replace, wait)

    @functools.cache
    def read() -> dict[str, Any]:
        with torch.device("cpu"):
            return _pytorch.tensors(cls.from_pretrained(path, **hub, **arguments))

    def fill(replacing: bool) -> list[NamedLease]:
        assert client and name
        tensors = read()
        once.check_replaceable()
        return _model.publish(client, name, tensors, "r", gpu or "host", None, source, ttl=ttl,
                              replace=replacing).leases

    state = once.attach_or_fill(fill)
    read.cache_clear()
    if local and _identify_files(Path(path, hub["subfolder"])) != weights:
        raise Error("stale", f"{path!r} changed while it was read; load it again once its writer "
                    "has finished")
    _pytorch.assign(model, state)
    if model.config.dtype is None:
        model.config.dtype = model.dtype
    return model.eval()


def _unsupported(what: str) -> Error:
    return Error("unsupported", f"rdmareg.transformers cannot {what}; load the model with "
                 "transformers itself, or publish its weights with `draft`")


def _gpu_for(device_map: Any) -> str | None:
    """Its UUID, or None for the host."""
    import torch

    if isinstance(device_map, dict):
        if len(devices := set(map(_gpu_for, device_map.values()))) != 1:
            raise _unsupported("spread a model over devices")
        return devices.pop()
    if device_map is None:
        device_map = torch.get_default_device()
    elif device_map == "cuda":
        device_map = os.environ.get("LOCAL_RANK", 0)  # As transformers does.
    elif device_map in _PLANNED_MAPS:
        if (count := torch.cuda.device_count()) > 1:
            raise Error("unsupported", f"device_map={device_map!r} would spread the model over "
                        f"{count} GPUs, which rdmareg.transformers cannot; name one, like 'cuda:0'")
        device_map = 0 if count else "cpu"
    return uuid_of(place_named(device_map))


def _commit_of(repository: str, hub: dict[str, Any]) -> Any:
    """A commit's files never change, and need not have been downloaded yet."""
    from transformers.utils import cached_file, extract_commit_hash

    if commit := extract_commit_hash(cached_file(repository, "config.json", **hub), None):
        return commit
    raise Error("not_found", f"{repository!r} is neither a model's folder nor a Hub repository")


def _identify_files(folder: Path) -> Any:
    """Of every file that the weights may come from."""
    with _checkpoint.reading(folder), contextlib.ExitStack() as closing:
        names = {name for name in os.listdir(folder)
                 if name.endswith((".safetensors", ".bin", ".index.json", ".py"))}
        for name in [name for name in names if name.endswith(".index.json")]:
            names.update(_checkpoint.shard_names(_checkpoint.File(folder / name, closing)).values())
        # People often fetch only one of a repository's formats, but the index of each.
        return [(name, _checkpoint.identity((folder / name).stat()))
                for name in sorted(names) if (folder / name).exists()]


def _empty_model(cls: Any, path: str, hub: dict[str, Any], arguments: dict[str, Any]) -> Any:
    """What `cls.from_pretrained` returns, on the meta device. This uses up `arguments`."""
    import torch
    import transformers

    if transformers.utils.find_adapter_config_file(path, **hub):
        raise _unsupported("load an adapter")
    for key in (*_CHOOSING, *_READING):
        arguments.pop(key, None)
    automatic = not issubclass(cls, transformers.PreTrainedModel)
    trusted = arguments.pop("trust_remote_code", None)
    trust = {"trust_remote_code": trusted} if automatic else {}
    generation_config = arguments.pop("generation_config", None)
    dtypes = [arguments.pop(key, None) for key in ("dtype", "torch_dtype")]

    config, unused = arguments.pop("config", None), arguments
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        reader, where = transformers.AutoConfig, path
        if not automatic:
            reader, where = cls.config_class, config or path
        config, unused = reader.from_pretrained(
            where, return_unused_kwargs=True, **hub, **trust, **arguments
        )
    if getattr(config, "quantization_config", None) or getattr(config, "fusion_config", None):
        raise _unsupported("load a quantized or fused model")
    config.name_or_path = path

    dtype = next((each for each in dtypes if each not in (None, "auto")), config.dtype)
    build = cls.from_config if automatic else cls._from_config
    with torch.device("meta"):
        model = build(config, dtype=dtype, **trust, **unused)
    if model.can_generate() and hasattr(model, "adjust_generation_fn"):
        overrides = unused if automatic else arguments
        model.adjust_generation_fn(generation_config, automatic, None, path, **hub,
                                   trust_remote_code=trusted, **overrides)
    return model
