"""What peers exchange: an endpoint's address and a lease's remote descriptor."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import _native
from .._errors import Error

if TYPE_CHECKING:
    from .._memory.lease import Segment


@dataclass(frozen=True)
class Address:
    """All that one side of a connection must know of the other. `bytes()` serializes it.

    For a plain verbs peer, fill in what is known. `psn` is that of the first packet that this
    side sends, and `read_depth` is how many reads and atomics it serves at once.
    """

    gid: ipaddress.IPv6Address
    qp_number: int
    psn: int = 0
    mtu: int = 0
    lid: int = 0
    transport: str = "rc"
    read_depth: int = 0
    epoch: int = 0

    @classmethod
    def from_ip(cls, ip: object, qp_number: int, psn: int = 0, **fields: Any) -> Address:
        """The address of a RoCE peer at an IPv4 or IPv6 address."""
        return cls(ipaddress.IPv6Address(_native.gid_of(str(ip))), qp_number, psn, **fields)

    @classmethod
    def parse(cls, data: bytes) -> Address:
        return cls._of(_native.address_parse(data))

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        """What the GID stands for on RoCE."""
        return self.gid.ipv4_mapped or self.gid

    def __bytes__(self) -> bytes:
        return _native.address_serialize(self._fields())

    @classmethod
    def _of(cls, fields: _native._Address) -> Address:
        return cls(ipaddress.IPv6Address(fields[0]), *fields[1:])

    def _fields(self) -> _native._Address:
        try:
            gid = ipaddress.IPv6Address(self.gid).packed
        except ValueError as error:
            raise Error("invalid", f"the GID is bad: {error}; see Address.from_ip") from None
        return (gid, self.qp_number, self.psn, self.mtu, self.lid, self.transport, self.read_depth,
                self.epoch)


class Remote:
    """A peer's memory, from `lease.remote()` on its side. `bytes()` serializes it.

    It holds keys: whoever has it, and a connection to that tenant, can use the memory.
    """

    def __init__(self, handle: _native.Remote) -> None:
        self._handle = handle

    @classmethod
    def parse(cls, data: bytes) -> Remote:
        return cls(_native.remote_parse(data))

    @classmethod
    def from_segments(cls, segments: Iterable[tuple[int, int, int]], access: str = "rwa") -> Remote:
        """A plain verbs peer's memory: the (address, length, rkey) of each part, in order."""
        return cls(_native.remote_from_segments(segments, access))

    def __bytes__(self) -> bytes:
        return _native.remote_serialize(self._handle)

    def __reduce__(self) -> Any:
        return Remote.parse, (bytes(self),)

    def __repr__(self) -> str:
        return f"<rdmareg.Remote of {self.length} bytes, access {self.access!r}>"

    @property
    def length(self) -> int:
        return _native.remote_info(self._handle)[0]

    @property
    def access(self) -> str:
        return _native.remote_info(self._handle)[1]

    @property
    def epoch(self) -> int:
        return _native.remote_info(self._handle)[2]

    @property
    def path(self) -> str:
        """That of the peer's lease. If it is "staged", the peer must sync around our access."""
        return _native.remote_info(self._handle)[3]

    @property
    def segments(self) -> list[Segment]:
        """Their lkeys are 0."""
        return _native.remote_segments(self._handle)
