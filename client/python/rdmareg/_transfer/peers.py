"""What peers exchange: an endpoint's address and a lease's remote descriptor."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable
from ctypes import POINTER, byref, create_string_buffer
from ctypes import c_char_p, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, Callable

from .._errors import Error
from .._memory.lease import _PATHS, Lease, Segment, _Segment, borrow
from .._native import Sized, checked, declare, encode, unsigned
from .._memory.options import access_bits, access_letters

_TRANSPORTS = ["rc", "uc"]
_NUMBERS = ["qp_number", "psn", "mtu", "lid", "read_depth"]


class NativeAddress(Sized):
    _fields_ = [
        ("gid", c_uint8 * 16),
        ("qp_number", c_uint32),
        ("psn", c_uint32),
        ("mtu", c_uint32),
        ("lid", c_uint32),
        ("transport", c_uint32),
        ("read_depth", c_uint32),
        ("epoch", c_uint64),
    ]

    def unpack(self) -> Address:
        if self.transport >= len(_TRANSPORTS):
            raise Error("version", f"the address has transport {self.transport}; upgrade rdmareg")
        return Address(
            gid=ipaddress.IPv6Address(bytes(self.gid)),
            transport=_TRANSPORTS[self.transport],
            epoch=self.epoch,
            **{name: getattr(self, name) for name in _NUMBERS},
        )


class _RemoteInfo(Sized):
    _fields_ = [
        ("length", c_uint64),
        ("epoch", c_uint64),
        ("path", c_uint32),
        ("access", c_uint32),
        ("segments", POINTER(_Segment)),
        ("segment_count", c_size_t),
    ]


_set_ip = checked("address_set_ip", POINTER(NativeAddress), c_char_p)
_address_serialize = checked("address_serialize", c_void_p, c_void_p, c_size_t, POINTER(c_size_t))
_address_parse = checked("address_parse", c_char_p, c_size_t, POINTER(NativeAddress))
_from_lease = checked("remote_from_lease", c_void_p, c_char_p, POINTER(c_void_p))
_from_segments = checked("remote_from_segments", c_void_p, c_size_t, c_uint32, POINTER(c_void_p))
_remote_serialize = checked("remote_serialize", c_void_p, c_void_p, c_size_t, POINTER(c_size_t))
_remote_parse = checked("remote_parse", c_char_p, c_size_t, POINTER(c_void_p))
_remote_info = checked("remote_get_info", c_void_p, POINTER(_RemoteInfo))
_remote_free = declare("remote_free", None, c_void_p)


def transport_number(name: str) -> int:
    if str(name).lower() not in _TRANSPORTS:
        raise Error("invalid", f"the transport is {name!r}; use 'rc' or 'uc'")
    return _TRANSPORTS.index(name.lower())


def as_bytes(data: Any, what: str) -> bytes:
    try:
        return memoryview(data).tobytes()
    except TypeError:
        raise Error("invalid", f"{what} must be bytes, not a {type(data).__name__}") from None


def _serialize(function: Callable[..., None], value: Any) -> bytes:
    length = c_size_t()
    function(value, None, 0, length)
    data = create_string_buffer(length.value)
    function(value, data, len(data), length)
    return data.raw


@dataclass(frozen=True)
class Address:
    """All that one side of a connection must know of the other. `bytes()` gives its serial form.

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
        native = NativeAddress()
        _set_ip(native, encode(str(ip), "the IP address"))
        return cls(ipaddress.IPv6Address(bytes(native.gid)), qp_number, psn, **fields)

    @classmethod
    def parse(cls, data: bytes) -> Address:
        native = NativeAddress()
        data = as_bytes(data, "an address")
        _address_parse(data, len(data), native)
        return native.unpack()

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        """What the GID stands for on RoCE."""
        return self.gid.ipv4_mapped or self.gid

    def __bytes__(self) -> bytes:
        return _serialize(_address_serialize, byref(self._native()))

    def _native(self) -> NativeAddress:
        try:
            gid = ipaddress.IPv6Address(self.gid).packed
        except ValueError as error:
            raise Error("invalid", f"the GID is bad: {error}; see Address.from_ip") from None
        return NativeAddress(
            gid=(c_uint8 * 16)(*gid),
            transport=transport_number(self.transport),
            epoch=unsigned(self.epoch, "the epoch", reason="invalid"),
            **{name: unsigned(getattr(self, name), name, 32, "invalid") for name in _NUMBERS},
        )


class Remote:
    """A peer's memory, from `lease.remote()` on its side. `bytes()` gives its serial form.

    It holds keys: whoever has it, and a connection to that tenant, can use the memory.
    """

    def __init__(self, make: Callable[..., None], *arguments: Any) -> None:
        self._handle = c_void_p()
        make(*arguments, self._handle)
        self._info = _RemoteInfo()
        _remote_info(self._handle, self._info)

    def __del__(self, free: Callable[..., None] = _remote_free) -> None:
        free(self._handle)

    @classmethod
    def parse(cls, data: bytes) -> Remote:
        data = as_bytes(data, "a remote descriptor")
        return cls(_remote_parse, data, len(data))

    @classmethod
    def from_segments(cls, segments: Iterable[tuple[int, int, int]], access: str = "rwa") -> Remote:
        """A plain verbs peer's memory: the (address, length, rkey) of each part, in order."""
        parts = [
            _Segment(unsigned(at, "address"), unsigned(n, "length"), 0, unsigned(key, "rkey", 32))
            for at, n, key in segments
        ]
        return cls(_from_segments, (_Segment * len(parts))(*parts), len(parts), access_bits(access))

    @classmethod
    def _of(cls, lease: Lease, device: str | None) -> Remote:
        with borrow(lease) as (handle,):
            return cls(_from_lease, handle, encode(device, "the device's name"))

    def __bytes__(self) -> bytes:
        return _serialize(_remote_serialize, self._handle)

    def __reduce__(self) -> Any:
        return Remote.parse, (bytes(self),)

    def __repr__(self) -> str:
        return f"<rdmareg.Remote of {self.length} bytes, access {self.access!r}>"

    @property
    def length(self) -> int:
        return int(self._info.length)

    @property
    def access(self) -> str:
        return access_letters(self._info.access)

    @property
    def epoch(self) -> int:
        return int(self._info.epoch)

    @property
    def path(self) -> str:
        """That of the peer's lease. If it is "staged", the peer must sync around our access."""
        return _PATHS.get(self._info.path, "unknown")

    @property
    def segments(self) -> list[Segment]:
        """Their lkeys are 0."""
        return [part.unpack() for part in self._info.segments[: self._info.segment_count]]
