"""A state dict under a name: a buffer for each place that its tensors are in, then an index.

The index is INDEX_MAGIC and JSON; docs/models.md has its fields.
"""

from __future__ import annotations

import collections
import contextlib
import json
import sys
import traceback
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable

from .. import _native
from .._errors import Error
from .._gpu import memory as _gpu_memory
from .._gpu import order as _order
from .._memory.lease import release
from .._objects import tensors as _tensors
from .._objects.host_part import HostPart
from .._objects.layout import Layout
from .._objects.span import Span
from . import buffers as _named
from .buffers import Gpu, NamedLease
from .lock import Lockable, NameLock

if TYPE_CHECKING:
    from .._client import Client

INDEX_MAGIC = b"rdmareg-model-1\n"
INDEX_FAMILY: bytes = b"rdmareg-model-"
_ALIGNMENT = 256  # As GPU allocators give, and kernels may assume.


class Model(collections.OrderedDict[str, Any], Lockable):
    """A state dict whose tensors lie in a named buffer.

    Each of them keeps the name held, even after the client has been closed.
    """

    _metadata: Any
    _update: Callable[[], NameLock | None] = staticmethod(lambda: None)  # A weak reference.

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.leases: list[NamedLease] = []

    def __reduce__(self) -> Any:
        state = {"_metadata": self._metadata} if hasattr(self, "_metadata") else None
        return collections.OrderedDict, (), state, None, iter(self.items())

    def __setitem__(self, key: str, value: Any) -> None:
        if (update := self._update()) and update._held and value is not self.get(key):
            raise Error("invalid", f"assigning to {key!r} would not change the name's memory; "
                        "write into the tensor, as with `copy_` or `[:] =`")
        super().__setitem__(key, value)

    def updating(self, metadata: bytes | None = None, **options: Any) -> NameLock:
        """Takes the write lock, as a named lease does. Meanwhile no key can be assigned to."""
        lock = super().updating(metadata, **options)
        self._update = weakref.ref(lock)
        return lock

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def info(self) -> _named.NameInfo:
        return self.leases[-1].info

    def release(self) -> None:
        """Gives up the name and the keys. Tensors that are still referred to stay usable."""
        self.clear()
        _release(self.leases)

    def _leases_to_lock(self) -> list[NamedLease]:
        return self.leases


def _hold(model: Model) -> Model:
    """The hold goes with the leases, which every tensor refers to."""
    first = model.leases[0]
    try:
        first._hold = _native.name_hold(first)
    except Error as error:
        if error.reason != "unsupported":  # A daemon of the first release has no holds.
            warnings.warn(f"{first.name} is held only until this client is closed: {error.message}",
                          RuntimeWarning, stacklevel=4)
    return model


def _release(leases: list[NamedLease]) -> None:
    for lease in leases:
        lease._hold = None
    release(leases)


@dataclass
class _Run:
    """Bytes to copy: those of tensors that overlap, as tied weights do."""

    gpu: int | None
    start: int
    end: int
    sources: dict[str, _tensors.Source] = field(default_factory=dict)


def place_of(to: Gpu, own: Gpu) -> Gpu:
    return own if to is None else None if to == "host" else to


def _sources(state_dict: Mapping[str, Any]) -> dict[str, _tensors.Source]:
    if not isinstance(state_dict, Mapping) or not all(isinstance(key, str) for key in state_dict):
        raise Error("invalid", "a state dict maps strings to tensors; for a module, pass its own")
    sources = {}
    copies: dict[Any, _tensors.Source] = {}
    for key, value in state_dict.items():
        try:
            source = _tensors.take_apart(value)
            if not source.span.layout.dense:
                view = (source.span.pointer, source.span.layout, *source[1:])
                source = copies[view] = copies.get(view) or _tensors.without_gaps(value, source)
        except Error as error:
            raise Error(error.reason, f"cannot publish {key!r}: {error.message}") from None
        sources[key] = source
    return sources


def _runs(sources: dict[str, _tensors.Source]) -> list[_Run]:
    """In the order of the GPUs, with the host last."""
    runs: list[_Run] = []

    def order(key: str) -> tuple[bool, int, int]:
        return sources[key].gpu is None, sources[key].gpu or 0, sources[key].span.pointer

    for key in sorted(sources, key=order):
        source = sources[key]
        start = source.span.pointer
        if not runs or runs[-1].gpu != source.gpu or start >= runs[-1].end:
            runs.append(_Run(source.gpu, start, start))
        runs[-1].end = max(runs[-1].end, start + source.span.length)
        runs[-1].sources[key] = source
    return runs


def _alignment(span: Span) -> int:
    return min(span.layout.itemsize & -span.layout.itemsize, _ALIGNMENT)


def _await_writers(sources: dict[str, _tensors.Source]) -> None:
    streams = {}
    for source in sources.values():
        span = source.span
        if span.length and span.current_stream and (stream := span.current_stream()):
            streams[source.gpu, stream] = span
    for (_, stream), span in streams.items():
        _order.wait_for(span, stream)


def block_size(length: int) -> int:
    return -(-max(length, 1) // _ALIGNMENT) * _ALIGNMENT


def index_text(
    blocks: list[dict[str, int]],
    tensors: dict[str, Any],
    modules: Any,
    source: str | None,
    draft: list[NamedLease],
    byte_order: str = sys.byteorder,
) -> bytes:
    index = {"byte_order": byte_order, "blocks": blocks, "tensors": tensors, "modules": modules}
    if source is not None:
        index["source"] = {"digest": source, "version": draft[0].version}
    return INDEX_MAGIC + json.dumps(index, separators=(",", ":"), default=lambda _: None).encode()


def _offset_in(draft: NamedLease | None, run: _Run) -> int | None:
    offset = run.start - (draft.pointer or 0) if draft else -1
    return offset if draft and 0 <= offset < offset + run.end - run.start <= draft.length else None


def publish(
    client: Client,
    name: str,
    state_dict: Mapping[str, Any],
    access: str,
    to: Gpu,
    draft: NamedLease | None = None,
    source: str | None = None,
    /,
    **options: Any,
) -> Model:
    """With a `draft`, that is the first part, and the tensors that lie in it stay there."""
    sources = _sources(state_dict)
    leases = [draft] if draft else []
    sizes: dict[Gpu, int] = {}
    blocks: list[dict[str, int]] = []
    copies, tensors = [], {}
    for run in _runs(sources):
        if (inside := _offset_in(draft, run)) is not None:
            part, skew = 0, inside % _ALIGNMENT
            at, size = inside - skew, block_size(skew + run.end - run.start)
        else:
            place = place_of(to, run.gpu)
            at = sizes.setdefault(place, 0)
            part = len(leases) + list(sizes).index(place)
            # Where tensors of different types overlap, each must stay aligned to its own.
            widest = max((each.span for each in run.sources.values()), key=_alignment)
            skew = (run.start - widest.pointer) % _alignment(widest)
            size = block_size(skew + run.end - run.start)
            copies.append((run, part, at + skew))
            sizes[place] += size
        for key, (span, framework, dtype, _) in run.sources.items():
            first = skew + span.pointer - run.start + span.layout.offset if span.length else 0
            tensors[key] = {"block": len(blocks), "offset": first, "framework": framework}
            tensors[key].update(dtype=dtype, **span.layout._asdict())
        blocks.append({"part": part, "offset": at, "length": size})

    modules = getattr(state_dict, "_metadata", None)
    try:
        allocate(leases, client, name, list(sizes.items()), access, **options)
        text = index_text(blocks, {key: tensors[key] for key in sources}, modules, source, leases)
        allocate(leases, client, name, [(None, len(text))], access, **options)
        leases[-1].memory[:] = text
        _await_writers(sources)
        for run, part, offset in copies:
            target = (leases[part].pointer or 0) + offset
            if run.gpu is None and leases[part].gpu is None:
                _native.copy_host(target, run.start, run.end - run.start)
            elif run.end > run.start:
                _native.gpu_copy(target, run.start, run.end - run.start, None)
        return _commit(_assemble(leases, None))
    except BaseException as error:
        abandon(leases, error)
        if isinstance(error, Error) and error.reason == "exhausted" and not (draft or source):
            raise Error(error.reason, f"{error.message}. `publish` makes a second copy of the "
                        "weights, which `load` and `draft` do not") from None
        raise


def _commit(model: Model) -> Model:
    model.leases[0].commit()
    return _hold(model)


def allocate(
    leases: list[NamedLease],
    client: Client,
    name: str,
    parts: list[tuple[Gpu, int]],
    access: str,
    **options: Any,
) -> None:
    """Makes or extends a draft. Each part goes into `leases` at once, so Ctrl-C loses none."""
    for place, size in parts:
        if leases:
            leases.append(leases[0].add_part(size, place))
        else:
            settings = _named.name_options(access, gpu=place, **options)
            leases.append(_named.create(client, name, size, settings))


def abandon(leases: list[NamedLease], cause: BaseException) -> None:
    """Gives back all that a failed call had taken, even if the program keeps the exception."""
    if not isinstance(cause, Exception):
        # Ctrl-C can come while only an interrupted function has a lease or a mapping.
        traceback.clear_frames(cause.__traceback__)
    with contextlib.suppress(Error):  # The cause matters more, and a dropped lease ends anyway.
        _release(leases)
    leases.clear()


def check_framework(framework: str | None) -> None:
    if framework not in (None, *_tensors.FRAMEWORKS):
        raise Error("invalid", f"the framework is {framework!r}; use 'torch', 'numpy' or 'bytes'")


def attach(client: Client, name: str, wait: float, writable: bool, framework: str | None) -> Model:
    check_framework(framework)
    leases: list[NamedLease] = []
    try:
        leases.append(_named.open_part(client, name, wait=wait, writable=writable))
        version = leases[0].info.instance
        for part in range(1, len(leases[0].info.parts)):
            leases.append(
                _named.open_part(client, name, writable=writable, version=version, part=part)
            )
        return _hold(_assemble(leases, framework))
    except BaseException as error:
        abandon(leases, error)
        raise


def _part(lease: NamedLease, leases: list[NamedLease]) -> _tensors.Part:
    """Whichever part a tensor is in, it holds the whole name."""
    memory = lease.memory
    if lease.gpu is None:
        return HostPart(memory, leases)
    return _gpu_memory.Memory(memory.pointer, memory.length, (memory, leases))


def _damaged(name: str, cause: Exception) -> Error:
    return Error("invalid", f"the index of {name} is damaged ({cause}); publish it again")


def read_index(last: NamedLease) -> dict[str, Any]:
    name = last.name
    text = last.memory if last.gpu is None else b""
    if text[: len(INDEX_FAMILY)] != INDEX_FAMILY:
        raise Error("mismatch", f"{name} is a plain buffer, not a published state dict; open it")
    if text[: len(INDEX_MAGIC)] != INDEX_MAGIC:
        raise Error("version", f"{name} was published by a newer rdmareg; upgrade this one")
    try:
        return dict(json.loads(bytes(text[len(INDEX_MAGIC):])))
    except (RecursionError, TypeError, ValueError) as error:
        raise _damaged(name, error) from None


def _assemble(leases: list[NamedLease], framework: str | None) -> Model:
    name, index = leases[0].name, read_index(leases[-1])
    model = Model()
    model.leases = leases
    try:
        if index["byte_order"] != sys.byteorder:
            raise Error("unsupported", f"{name} is from a host of the other byte order")
        parts = [_part(lease, leases) for lease in leases]
        blocks = collections.defaultdict[int, dict[str, _tensors.Stored]](dict)
        for key, about in index["tensors"].items():
            layout = Layout.of(about["shape"], about["strides"], about["itemsize"])
            blocks[about["block"]][key] = _tensors.Stored(
                framework or about["framework"], about["dtype"], about["offset"], layout
            )
        model.update(dict.fromkeys(index["tensors"]))  # This fixes their order.
        for number, stored in blocks.items():
            at = index["blocks"][number]
            part = parts[at["part"]]
            model.update(_tensors.put_together(part, at["offset"], at["length"], stored))
        if index["modules"] is not None:
            model._metadata = index["modules"]  # load_state_dict reads the modules' versions here.
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError,
            ValueError) as error:
        raise _damaged(name, error)
    return model
