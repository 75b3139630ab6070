"""Describing a name to another host, and reading it from there."""

from __future__ import annotations

import base64
import contextlib
import json
import re
import struct
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native
from .._errors import Error
from .._memory.lease import Lease, release
from .._native import as_bytes, unsigned
from .._transfer.peers import Remote
from . import model as _model
from .buffers import Gpu, NamedLease
from .progress import Progress, meter

if TYPE_CHECKING:
    from .._client import Client
    from .._transfer.endpoint import Endpoint
    from .._transfer.operations import Operation

_FORMAT = 1
_HEADER = re.compile(rb"rdmareg-manifest (\d{1,9}) (.*)", re.DOTALL)
_STAMP = struct.Struct("<QQ")
_SCRATCH_BYTES = max(_STAMP.size, len(_model.INDEX_FAMILY))
_GRACE_SECONDS = 2.0


class ManifestPart(NamedTuple):
    remote: Remote
    gpu: str | None  # Its UUID, on the source's host.


def _text(data: Any) -> str:
    return base64.b64encode(bytes(data)).decode()


def _data(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


@dataclass(frozen=True, eq=False)
class Manifest:
    """One version of a name, as another host needs it. `bytes()` serializes it, in ASCII.

    It holds keys: whoever has it, and a connection to that tenant, can use the memory.
    """

    name: str
    version: int
    epoch: int
    metadata: bytes = field(repr=False)
    parts: tuple[ManifestPart, ...]
    stamp: Remote = field(repr=False)  # Shows the epoch and version for as long as both hold.

    @property
    def length(self) -> int:
        return sum(part.remote.length for part in self.parts)

    def __bytes__(self) -> bytes:
        fields = {
            "name": self.name,
            "version": self.version,
            "epoch": f"{self.epoch:x}",
            "metadata": _text(self.metadata),
            "parts": [{"remote": _text(part.remote), "gpu": part.gpu} for part in self.parts],
            "stamp": _text(self.stamp),
        }
        body = json.dumps(fields).encode()
        return b"rdmareg-manifest %d %08x %s" % (_FORMAT, zlib.crc32(body), body)

    @classmethod
    def parse(cls, data: bytes) -> Manifest:
        header = _HEADER.fullmatch(as_bytes(data, "a manifest").strip())
        if header and int(header[1]) > _FORMAT:
            raise Error("version", f"the manifest has format {int(header[1])}; upgrade rdmareg")
        try:
            if not header or int(header[1]) != _FORMAT:
                raise ValueError("it does not start as one does")
            checksum, _, body = header[2].partition(b" ")
            if checksum != b"%08x" % zlib.crc32(body):
                raise ValueError("its checksum is wrong")
            return cls._of(json.loads(body))
        except (Error, LookupError, RecursionError, TypeError, ValueError) as error:
            if isinstance(error, Error) and error.reason == "version":
                raise
            raise Error("invalid", f"the manifest is damaged ({error}); fetch it again") from None

    @classmethod
    def _of(cls, fields: Any) -> Manifest:
        manifest = cls(
            name=str(fields["name"]),
            version=unsigned(fields["version"], "the version"),
            epoch=unsigned(int(fields["epoch"], 16), "the epoch"),
            metadata=_data(fields["metadata"]),
            parts=tuple(
                ManifestPart(Remote.parse(_data(part["remote"])), part["gpu"] and str(part["gpu"]))
                for part in fields["parts"]
            ),
            stamp=Remote.parse(_data(fields["stamp"])),
        )
        if not manifest.parts or manifest.stamp.length < _STAMP.size:
            raise ValueError("it lacks its parts or its stamp")
        return manifest


def export(client: Client, name: str, device: str | None) -> Manifest:
    info, epoch, remotes, stamp = _native.name_export(client._handle, name, device)
    parts = (ManifestPart(Remote.parse(data), part.gpu) for data, part in zip(remotes, info.parts))
    return Manifest(
        info.name, info.version, epoch, info.metadata, tuple(parts), Remote.parse(stamp)
    )


def _released(leases: Sequence[Lease]) -> bool:
    try:
        release(leases)
    except Error as error:
        if error.reason == "busy":
            return False
        raise
    return True


class Pull:
    """Reads what a manifest describes, through an endpoint that is connected to its host."""

    def __init__(
        self, client: Client, manifest: Manifest, endpoint: Endpoint, timeout: float | None
    ) -> None:
        self._client = client
        self._manifest = manifest
        self._endpoint = endpoint
        self._timeout = timeout
        self._scratch: Lease | None = None
        self._reading: Operation | None = None  # The latest read.

    def run(
        self, name: str, access: str, to: Gpu, progress: Progress, chunk: int, **options: Any
    ) -> NamedLease:
        if chunk < 1:
            raise Error("invalid", f"chunk_bytes is {chunk}; it must be at least 1")
        report = meter(progress, f"pulling {name}")
        manifest = self._manifest
        options = {"devices": self._endpoint.device, "metadata": manifest.metadata, **options}
        leases: list[NamedLease] = []
        try:
            self._scratch = self._client.allocate(_SCRATCH_BYTES, devices=self._endpoint.device)
            self._check_stamp()
            _model.allocate(leases, self._client, name, self._placement(to), access, **options)
            done = 0
            for lease, part in zip(leases, manifest.parts):
                for offset in range(0, lease.length, chunk):
                    # A read with a key that has ended would make both endpoints fail.
                    self._check_stamp()
                    length = min(chunk, lease.length - offset)
                    self._read((lease, offset, length), part.remote, offset)
                    done += length
                    report(done, manifest.length)
            self._check_stamp()
            leases[0].commit()
            release([*leases[1:], self._scratch])
            return leases[0]
        except BaseException as error:
            with contextlib.suppress(Error):
                self._withdraw([lease for lease in [*leases, self._scratch] if lease], error)
            _model.abandon(leases, error)
            raise

    def _placement(self, to: Gpu) -> list[tuple[Gpu, int]]:
        """By default the source's first GPU becomes our GPU 0, its second our GPU 1, and so on."""
        parts = self._manifest.parts
        gpus = list(dict.fromkeys(part.gpu for part in parts if part.gpu))
        places = [_model.place_of(to, gpus.index(p.gpu) if p.gpu else None) for p in parts]
        if self._peek(parts[-1].remote, len(_model.INDEX_FAMILY)) == _model.INDEX_FAMILY:
            places[-1] = None
        return [(place, part.remote.length) for place, part in zip(places, parts)]

    def _check_stamp(self) -> None:
        manifest = self._manifest
        if _STAMP.unpack(self._peek(manifest.stamp, _STAMP.size)) != (
            manifest.epoch,
            manifest.version,
        ):
            raise self._stale("it has been replaced or removed")

    def _peek(self, remote: Remote, length: int) -> bytes:
        assert self._scratch
        length = min(length, remote.length)
        self._read((self._scratch, 0, length), remote, 0)
        return bytes(self._scratch.memory[:length])

    def _read(self, local: Any, remote: Remote, offset: int) -> None:
        try:
            self._reading = self._endpoint.read(local, remote, offset, timeout=self._timeout)
            self._reading.wait(self._timeout)
        except Error as error:
            if error.reason == "remote_access":
                raise self._stale("it refuses the keys, so the endpoints must connect again")
            raise Error(error.reason, f"the pull has committed nothing: {error.message}") from None

    def _withdraw(self, leases: Sequence[Lease], cause: BaseException) -> None:
        """Releases leases that a read may still have, so that the name is free for another try.

        Only a reset takes a read back from the NIC, and that costs the connection. So a read that
        has not yet outlasted its timeout is given a moment to end by itself.
        """
        late = isinstance(cause, Error) and cause.reason == "timeout"
        deadline = time.monotonic() + (0 if late else _GRACE_SECONDS)
        if self._reading:
            with contextlib.suppress(Error):
                self._reading.cancel()
        while not _released(leases):
            if time.monotonic() >= deadline:
                self._endpoint.reset()
                release(leases)
                break
            time.sleep(0.005)
        if self._reading:  # Its completion is not for the program's queue.
            self._reading.wait(0)

    def _stale(self, why: str) -> Error:
        name = self._manifest.name
        return Error("stale", f"the source has lost this version of {name!r}: {why}; ask it for a "
                     "new manifest")
