"""Describing a name to another host."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from .. import _native
from .._transfer.peers import Remote

if TYPE_CHECKING:
    from .._client import Client


class ManifestPart(NamedTuple):
    remote: Remote
    gpu: str | None  # Its UUID, on the source's host.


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
        return _native.manifest_serialize(self._fields())

    @classmethod
    def parse(cls, data: bytes) -> Manifest:
        return cls._of(_native.manifest_parse(data))

    def _fields(self) -> _native._Manifest:
        return self.name, self.version, self.epoch, self.metadata, self.parts, self.stamp

    @classmethod
    def _of(cls, fields: _native._ManifestFromC) -> Manifest:
        name, version, epoch, metadata, remotes, gpus, stamp = fields
        parts = (ManifestPart(Remote.parse(data), gpu or None) for data, gpu in zip(remotes, gpus))
        return cls(name, version, epoch, metadata, tuple(parts), Remote.parse(stamp))


def export(client: Client, name: str, device: str | None) -> Manifest:
    return Manifest._of(_native.name_manifest(client._handle, name, device))
