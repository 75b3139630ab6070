"""A model that is made in the memory of its name."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import Error
from . import model as _model
from .buffers import NamedLease
from .model import Model
from .progress import size_text

if TYPE_CHECKING:
    from .._client import Client


@functools.cache
def _allocator() -> Any:
    """It is kept for good, since PyTorch calls it for as long as any pool's tensor lives."""
    import torch

    return torch.cuda.memory.CUDAPluggableAllocator(
        _native.__file__, "rdmareg_pool_allocate", "rdmareg_pool_free"
    )


class Draft:
    """Room for a model, from `Client.draft`. It is for one thread at a time.

    Leaving a `with` block gives the draft up, unless it has been committed.
    """

    def __init__(self, client: Client, name: str, size: int, access: str, **options: Any) -> None:
        self._client = client
        size = _native.unsigned(size, "the size")
        lease = client.create(name, size and _model.block_size(size), access, **options)
        self._draft: NamedLease | None = lease
        self._pool: Any = None
        self._pooling = False
        self.size = lease.length
        self.used = 0  # By the pool.

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()

    @property
    def memory(self) -> Any:
        """All of the room, for a program that places its tensors itself and uses no `pool`."""
        return self._lease().memory

    @contextlib.contextmanager
    def pool(self) -> Iterator[None]:
        """In this block, this thread's new PyTorch tensors on the draft's GPU lie in the draft."""
        lease = self._lease()
        if lease.gpu is None:
            raise Error("unsupported", "PyTorch has memory pools only on a GPU; pass `gpu=`, or "
                        "make tensors from the draft's `memory`")
        import torch

        gpu = _native.gpu_find(lease.gpu)
        if self._pool is None:
            with torch.cuda.device(gpu):
                self._pool = torch.cuda.MemPool(_allocator().allocator())
        refused = 0
        try:
            _native.pool_enter(lease._handle, self.used)
            try:
                self._pooling = True
                with torch.cuda.use_mem_pool(self._pool, gpu):
                    yield
            finally:
                self._pooling = False
                self.used, refused = _native.pool_leave()
        except torch.OutOfMemoryError as error:
            if not refused:
                raise
            raise Error("exhausted", f"PyTorch needs {size_text(refused)} more, and the draft of "
                        f"{lease.name} has {size_text(self.size - self.used)} free of "
                        f"{size_text(self.size)}; make a larger draft, or make temporary tensors "
                        "outside its pool") from error

    def commit(self, state_dict: Mapping[str, Any]) -> Model:
        """As `publish`, except that the tensors which lie in the draft are not copied."""
        lease = self._lease()
        model = _model.publish(self._client, lease.name, state_dict, lease.access, None, lease)
        self._end()
        return model

    def abandon(self) -> None:
        """Frees the name. Tensors that were made in the draft stay usable."""
        if self._draft is not None:
            self._lease().release()
            self._end()

    def _end(self) -> None:
        # From now on the pool must give out nothing: a freed tensor's bytes may be published.
        self._pool = None
        # The lease of a committed draft is the model's, and we must not keep the name held.
        self._draft = None

    def _lease(self) -> NamedLease:
        if self._draft is None:
            raise Error("invalid", "this draft has been committed or abandoned; make another")
        if self._pooling:
            raise Error("busy", "the draft's pool is in use; leave its `with` block first")
        return self._draft
