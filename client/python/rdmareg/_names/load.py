"""Reads a safetensors checkpoint straight into a name."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import TYPE_CHECKING, Any

from .._errors import Error
from .._objects.layout import Layout
from .._objects.tensors import ANY_FRAMEWORK
from . import model as _model
from .buffers import NamedLease
from .checkpoint import Checkpoint, open_checkpoint
from .file_copy import Read, copy_files
from .model import Model
from .once import Once, digest, uuid_of
from .progress import Progress, meter

if TYPE_CHECKING:
    from .._client import Client


def place_named(to: Any) -> int | str | None:
    """A GPU's number or UUID, or None for the host. It takes PyTorch's spellings too."""
    text = str(to)
    if to is None or text in ("host", "cpu"):
        return None
    if text == "cuda":
        torch = sys.modules.get("torch")
        return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0
    if found := re.fullmatch(r"(?:cuda:)?([0-9]+)", text):
        return int(found[1])
    if text.startswith("GPU-"):
        return text
    raise Error("invalid", f"cannot put weights in {to!r}; give 'host', or a GPU's number or UUID")


def load(
    client: Client,
    name: str,
    path: str | os.PathLike[str],
    access: str,
    to: Any,
    framework: str | None,
    progress: Progress,
    wait: float,
    replace: bool,
    **options: Any,
) -> Model:
    gpu = uuid_of(place_named(to))
    with contextlib.ExitStack() as closing:
        checkpoint = open_checkpoint(path, closing)
        source = digest("safetensors", [file.identity for file in checkpoint.files], gpu)
        once = Once(client, name, source, framework, replace, wait)

        def fill(replacing: bool) -> list[NamedLease]:
            leases: list[NamedLease] = []
            try:
                blocks, tensors, reads = _lay_out(checkpoint)
                size = max(sum(block["length"] for block in blocks), 1)
                _model.allocate(leases, client, name, [(gpu, size)], access, replace=replacing,
                                **options)
                text = _model.index_text(blocks, tensors, None, source, leases, "little")
                _model.allocate(leases, client, name, [(None, len(text))], access)
                leases[-1].memory[:] = text
                copy_files(client, leases[0], reads, meter(progress, f"loading {name}"))
                for file in checkpoint.files:
                    file.check_unchanged()
                if replacing:
                    once.check_replaceable()
                leases[0].commit()
                return leases
            except BaseException as error:
                _model.abandon(leases, error)
                raise

        state = once.attach_or_fill(fill)
    return state


def _lay_out(checkpoint: Checkpoint) -> tuple[list[dict[str, int]], dict[str, Any], list[Read]]:
    """Gives each tensor an aligned block, in the order in which the files are best read."""
    blocks, reads, offset = [], list[Read](), 0
    tensors = dict[str, Any].fromkeys(checkpoint.tensors)
    for key, tensor in sorted(checkpoint.tensors.items(),
                              key=lambda item: (item[1].file.path, item[1].position)):
        tensors[key] = {"block": len(reads), "offset": 0, "framework": ANY_FRAMEWORK,
                        "dtype": tensor.dtype,
                        **Layout.of(tensor.shape, None, tensor.itemsize)._asdict()}
        reads.append(Read(tensor.file, tensor.position, tensor.length, offset))
        blocks.append({"part": 0, "offset": offset, "length": _model.block_size(tensor.length)})
        offset += blocks[-1]["length"]
    return blocks, tensors, reads
