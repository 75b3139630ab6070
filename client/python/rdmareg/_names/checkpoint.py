"""Finds and checks the tensors of a safetensors file, or of a folder of shards.

A file is the length of its header in 8 bytes, the header in JSON, and then the tensors' bytes with
no gap. Nothing in it is trusted. The files stay open, so that the bytes which are read later belong
to the headers that were checked here.
"""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import Error

MAX_JSON_BYTES = 100_000_000  # The format's own limit for a header.
_MAX_AXES = 64  # NumPy's.
_SUFFIX = ".safetensors"
_INDEX_SUFFIX = ".safetensors.index.json"

# Our name for each type, and its bits.
_TYPES = {
    "BOOL": ("bool", 8),
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F6_E2M3": ("uint8", 6),
    "F6_E3M2": ("uint8", 6),
    "F4": ("float4_e2m1fn_x2", 4),
}

# What people have in place of a checkpoint, by its first bytes.
_OTHER_FILES = {
    b"version ": "is a Git LFS pointer; fetch the weights with `git lfs pull`",
    b"PK\x03\x04": "is a zip archive, as torch.save writes; convert it to safetensors",
    b"GGUF": "is a GGUF file; convert it to safetensors",
}

_REASONS = {errno.ENOENT: "not_found", errno.EACCES: "denied", errno.EMFILE: "exhausted"}


def identity(status: os.stat_result) -> tuple[int, ...]:
    """It changes with a file's contents, and is the same in every container that mounts the file.

    A file's times advance in ticks, so a second write within one tick would not show. This waits
    for the tick of the last write to end: read the file only afterwards.
    """
    tick = 0.02 if status.st_ctime_ns % 10**9 else 2.0
    if abs(age := time.time() - status.st_ctime) < tick:
        time.sleep(tick - age)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror
        if isinstance(error, FileNotFoundError) and path.is_symlink():
            cause = f"it is a link to {os.readlink(path)!r}, which is missing; mount or fetch that"
        raise Error(_REASONS.get(error.errno or 0, "invalid"),
                    f"cannot read {str(path)!r}: {cause}") from None


def _refuse(path: Path, why: str) -> Error:
    return Error("invalid", f"{str(path)!r} {why}")


class File:
    """An open file, which any thread may read."""

    def __init__(self, path: Path, closing: contextlib.ExitStack) -> None:
        self.path = path
        with reading(path):
            self._fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would block.
            closing.callback(os.close, self._fd)
            status = os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode):
            raise _refuse(path, "is not a regular file; save the checkpoint to one")
        self.size = status.st_size
        self.identity = identity(status)

    def read_into(self, target: memoryview, position: int) -> None:
        with reading(self.path):
            while len(target):
                if not (count := os.preadv(self._fd, [target], position)):
                    raise self._changed()
                target, position = target[count:], position + count

    def read(self, position: int, length: int) -> bytearray:
        self.read_into(memoryview(data := bytearray(length)), position)
        return data

    def check_unchanged(self) -> None:
        with reading(self.path):
            if identity(os.fstat(self._fd)) != self.identity:
                raise self._changed()

    def _changed(self) -> Error:
        return Error("stale", f"{str(self.path)!r} changed while it was read; load it again once "
                     "its writer has finished")


class Tensor(NamedTuple):
    file: File
    position: int
    length: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]


class Checkpoint(NamedTuple):
    files: list[File]
    tensors: dict[str, Tensor]


def open_checkpoint(path: str | os.PathLike[str], closing: contextlib.ExitStack) -> Checkpoint:
    """`path` is a file, an index of shards, or a folder with either."""
    found = Path(os.path.expanduser(os.fsdecode(path)))
    with reading(found):
        if found.is_dir():
            found = _choose_in(found)
    file = File(found, closing)
    if found.name.endswith(".json"):
        return _open_shards(file, closing)
    return Checkpoint([file], read_header(file))


def _choose_in(folder: Path) -> Path:
    """The usual names come first, in the order that transformers gives them."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    indexes = [name for name in names if name.endswith(_INDEX_SUFFIX)]
    files = [name for name in names if name.endswith(_SUFFIX)]
    usual = [name for name in ("model" + _SUFFIX, "model" + _INDEX_SUFFIX) if name in names]
    choices = usual[:1] or indexes or files
    if not choices:
        raise Error("not_found", f"{str(folder)!r} has no {_SUFFIX} file; give the folder that has "
                    "the weights (in a Hugging Face cache, that is snapshots/COMMIT)")
    if re.search(r"-\d+-of-0*(?!1\.)[1-9]\d*\.safetensors$", choices[0]):
        raise _refuse(folder, f"has shards, but not their index, model{_INDEX_SUFFIX}; fetch that")
    if len(choices) > 1:
        raise _refuse(folder, f"has both {choices[0]!r} and {choices[1]!r}; give the path of one")
    return folder / choices[0]


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r:.200} appears twice")
        fields[key] = value
    return fields


def _json_object(file: File, position: int, length: int, what: str) -> dict[str, Any]:
    try:
        text = file.read(position, length).decode("utf-8-sig")
        if isinstance(value := json.loads(text, object_pairs_hook=_unique), dict):
            return value
        raise ValueError("it is not a JSON object")
    except (RecursionError, ValueError) as error:
        raise _refuse(file.path, f"has a damaged {what} ({error}); fetch it again") from None


def shard_names(index: File) -> dict[str, str]:
    """The file of each key."""
    if index.size > MAX_JSON_BYTES:
        raise _refuse(index.path, f"has {index.size} bytes, which is too large for an index")
    names = _json_object(index, 0, index.size, "index").get("weight_map")
    if not isinstance(names, dict) or not names:
        raise _refuse(index.path, f"has no weight_map; give a {_INDEX_SUFFIX} or {_SUFFIX} file")
    for name in names.values():
        if not (isinstance(name, str) and name.isprintable()) or (
            name.startswith("/") or ".." in name.split("/")
        ):
            raise _refuse(index.path, f"lists {name!r:.200}, which is no file in its folder")
    return names


def _open_shards(index: File, closing: contextlib.ExitStack) -> Checkpoint:
    names = shard_names(index)
    files, tensors = [index], dict[str, Tensor]()
    for name in sorted(set(names.values())):
        files.append(file := File(index.path.parent / name, closing))
        for key, tensor in read_header(file).items():
            if key in tensors or names.get(key, name) != name:
                raise _refuse(file.path, f"has {key!r:.200}, which belongs to another shard; "
                              "fetch the shards and their index again")
            tensors[key] = tensor
    for key, name in names.items():
        if key not in tensors:
            raise _refuse(index.path.parent / name, f"lacks {key!r:.200}, which the index puts "
                          "there; fetch the shards and their index again")
    return Checkpoint(files, tensors)


def read_header(file: File) -> dict[str, Tensor]:
    first = file.read(0, min(file.size, 8))
    length = int.from_bytes(first, "little")
    if length > MAX_JSON_BYTES:
        known = (why for start, why in _OTHER_FILES.items() if first.startswith(start))
        raise _refuse(file.path, next(known, f"is not a safetensors file: its header would have "
                                      f"{length} bytes, and the limit is {MAX_JSON_BYTES}"))
    if file.size < 8 + length:
        raise _truncated(file, 8 + length)
    header = _json_object(file, 8, length, "header")
    header.pop("__metadata__", None)
    tensors = {}
    for key, about in header.items():
        try:
            tensors[key] = _tensor(file, 8 + length, about)
        except ValueError as error:
            raise _refuse(file.path, f"has a bad entry for {key!r:.200}: {error}") from None

    end = 8 + length
    for key, tensor in sorted(tensors.items(), key=lambda item: item[1][1:3]):
        if tensor.position != end:
            raise _refuse(file.path, f"has a gap or an overlap before {key!r:.200}; save it again")
        end += tensor.length
    if file.size < end:
        raise _truncated(file, end)
    if file.size > end:
        raise _refuse(file.path, f"has {file.size - end} bytes after its tensors; fetch it again")
    return tensors


def _truncated(file: File, needed: int) -> Error:
    return _refuse(file.path, f"is truncated: it has {file.size} bytes and needs at least "
                   f"{needed}; fetch it again")


def _sizes(value: Any, what: str) -> list[int]:
    if not isinstance(value, list) or len(value) > _MAX_AXES or not all(
        type(size) is int and 0 <= size < 2**63 for size in value
    ):
        raise ValueError(f"its {what} is not a short list of sizes")
    return value


def _tensor(file: File, data_start: int, about: Any) -> Tensor:
    if not isinstance(about, dict):
        raise ValueError("it is not a JSON object")
    if not isinstance(kind := about.get("dtype"), str) or kind not in _TYPES:
        raise ValueError(f"its dtype, {kind!r:.40}, is unknown; a newer rdmareg may know it")
    dtype, bits = _TYPES[kind]
    shape = _sizes(about.get("shape"), "shape")
    if len(offsets := _sizes(about.get("data_offsets"), "data_offsets")) != 2:
        raise ValueError("its data_offsets is not a pair")
    length = offsets[1] - offsets[0]
    if math.prod(filter(None, shape)) * bits >= 8 * 2**63:  # Even an empty tensor has strides.
        raise ValueError("its shape is too large")
    if math.prod(shape) * bits != 8 * length:
        raise ValueError(f"{kind} of shape {shape} does not take the {length} bytes that it has")
    # Elements of less than a byte stay packed: in pairs, as PyTorch has them, or else as bytes.
    if bits == 4 and shape[-1] % 2 == 0:
        shape[-1] //= 2
    elif bits < 8:
        dtype, shape = "uint8", [length]
    return Tensor(file, data_start + offsets[0], length, dtype, max(bits // 8, 1), tuple(shape))
