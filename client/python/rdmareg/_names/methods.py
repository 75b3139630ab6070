"""The methods of Client that concern named buffers."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from .. import _native
from .._errors import Error
from .._transfer.endpoint import Endpoint
from .._transfer.operations import expect
from . import buffers as _named
from . import manifest as _manifest
from . import model as _model
from . import pull as _pull
from .buffers import Gpu, NamedLease, NameInfo
from .draft import Draft
from .manifest import Manifest
from .model import Model
from .progress import Progress

if TYPE_CHECKING:
    from .._client import Client

_ASYNC_WAIT_SECONDS = 0.25


class NameMethods:
    """A GPU is given by its number in this process, or by its UUID."""

    @property
    def _self(self) -> Client:
        return cast("Client", self)

    def create(self, name: str, size: int, access: str = "", **options: Any) -> NamedLease:
        """Allocates a buffer that outlives this process: fill its `memory`, then `commit`.

        gpu: the GPU to put it on. By default, host memory.
        ttl: the seconds that it outlives its last lease. By default 3,600, and math.inf for no
            limit. If policy grants less, there is a RuntimeWarning.
        metadata: up to 4,096 bytes that every opener sees.
        replace: if the name is taken, the commit replaces its version.
        devices, relaxed: as for `register`.
        """
        return _named.create(self._self, name, size, _named.name_options(access, **options))

    def open(
        self,
        name: str,
        wait: float = 0,
        *,
        writable: bool = False,
        gpu: Gpu = None,
        version: int | None = None,
        part: int = 0,
    ) -> NamedLease:
        """Maps a committed buffer, with the keys that its creator had.

        wait: the seconds to wait for the commit.
        gpu: another GPU than its own that is to reach it.
        version, part: for a name of several parts, open the rest with `info.instance` of the first.
        """
        return _named.open_part(
            self._self, name, wait=wait, writable=writable, gpu=gpu, version=version, part=part
        )

    def share(self, name: str, memory: object, access: str = "", **options: Any) -> NamedLease:
        """Lets other processes `open` a GPU tensor where it is, for as long as the lease lasts."""
        return _named.share(self._self, name, memory, _named.name_options(access, **options))

    def names(self, prefix: str = "") -> list[NameInfo]:
        """The tenant's committed names, in order."""
        return _native.name_list(self._self._handle, prefix)

    def remove(self, name: str) -> None:
        """Those who hold the buffer keep it until they let go."""
        _native.name_remove(self._self._handle, name)

    def wait_for_version(self, name: str, seen: int = 0, timeout: float = math.inf) -> NameInfo:
        """Waits until the name stands for a whole version other than `seen`, and describes it."""
        return _native.name_wait(self._self._handle, name, seen, timeout)

    async def wait_for_version_async(self, name: str, seen: int = 0) -> NameInfo:
        """Like `wait_for_version`, for asyncio. Bound it with asyncio.wait_for."""
        import asyncio

        # A thread cannot be cancelled, so each of its waits is short.
        while True:
            try:
                return await asyncio.to_thread(
                    self.wait_for_version, name, seen, _ASYNC_WAIT_SECONDS
                )
            except Error as error:
                if error.reason != "timeout":
                    raise

    def watch(self, name: str) -> None:
        """Asks for a "name_changed" event: now, after each reconnect, and after each change."""
        _native.name_watch(self._self._handle, name)

    def unwatch(self, name: str) -> None:
        _native.name_unwatch(self._self._handle, name)

    def publish(
        self,
        name: str,
        state_dict: Mapping[str, Any],
        access: str = "r",
        *,
        to: Gpu = None,
        **options: Any,
    ) -> Model:
        """Copies tensors or arrays into a name, commits it, and returns them as they lie there.

        to: a GPU or "host" to put them all in. By default, each stays where it is.
        The other options are those of `create`.
        """
        return _model.publish(self._self, name, state_dict, access, to, **options)

    def attach(
        self, name: str, wait: float = 0, *, writable: bool = False, framework: str | None = None
    ) -> Model:
        """A published state dict, with no copy: for `load_state_dict(..., assign=True)`.

        framework: "torch", "numpy" or "bytes". By default, the one that each tensor came from.
        """
        return _model.attach(self._self, name, wait, writable, framework)

    def load(
        self,
        name: str,
        path: str | os.PathLike[str],
        access: str = "r",
        *,
        to: Any = "host",
        framework: str | None = None,
        progress: Progress = None,
        wait: float = 3600,
        replace: bool = False,
        **options: Any,
    ) -> Model:
        """Attaches to a safetensors checkpoint, having read it into the name if it is not there.

        path: a file, an index of shards, or a folder with either.
        to: a GPU or "host".
        framework: as for `attach`. By default PyTorch if it has been imported, else NumPy.
        progress: as for `pull`.
        wait: the seconds to wait for another process that is loading the name.
        replace: take the name even if it was not made by `load`, or has been updated since.
        The other options are those of `create`, and count only if this call reads the files.
        """
        from .load import load  # Its imports would slow the start of every program.

        return load(
            self._self, name, path, access, to, framework, progress, wait, replace, **options
        )

    def draft(self, name: str, size: int, access: str = "r", **options: Any) -> Draft:
        """Allocates room to make weights in, so that publishing them copies nothing.

        The options are those of `create`.
        """
        return Draft(self._self, name, size, access, **options)

    def manifest(self, name: str, device: str | None = None) -> Manifest:
        """Describes the name's present version for another host's `pull`."""
        return _manifest.export(self._self, name, device)

    def pull(
        self,
        manifest: Manifest | bytes,
        endpoint: Endpoint,
        name: str | None = None,
        access: str = "r",
        *,
        into: _pull.Into = None,
        tensors: _pull.Tensors = None,
        to: Gpu = None,
        progress: Progress = None,
        chunk_bytes: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> NamedLease:
        """Like `Peer.pull`, through an endpoint that is connected to the manifest's host.

        name: that of a new copy. By default, the source's.
        """
        if not isinstance(manifest, Manifest):
            manifest = Manifest.parse(manifest)
        run = functools.partial(
            _native.pull, self._self._handle, expect(endpoint, Endpoint), manifest._fields()
        )
        return _pull.pull(
            run, manifest.name, name, access, into=into, tensors=tensors, to=to, progress=progress,
            chunk_bytes=chunk_bytes, timeout=timeout, seen=0, wait=0, **options
        )

    def keep_endpoint(self, name: str, endpoint: Endpoint) -> None:
        """The endpoint goes on serving its peer for as long as the name lasts."""
        _native.name_keep_endpoint(endpoint, name)

    def drop_endpoint(self, name: str, id: int) -> None:
        """Undoes `keep_endpoint`. The endpoint ends, unless a client has it."""
        _native.name_drop_endpoint(self._self._handle, name, id)

    def resume_endpoint(self, name: str, id: int) -> Endpoint:
        """Takes over one of the name's `endpoints`, still connected and still kept."""
        handle = _native.name_resume_endpoint(self._self._handle, name, id)
        return Endpoint(self._self, handle, None)
