"""Keyword arguments, as the option structs of the C ABI."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Sequence

from .._errors import Error
from .._native import Sized, encode, unsigned

LOCAL_WRITE = 1
_REMOTE_ACCESS = {"r": 4, "w": 2, "a": 8}

_CONNECT_DIRECT = 1

_EXACT = 1 << 0
_INEXACT = 1 << 1
_EXCLUSIVE = 1 << 2
_RELAXED_ORDERING = 1 << 3
_KEEP = 1 << 4
_LOCAL_WRITE_IF_POSSIBLE = 1 << 5
_REQUIRE_DIRECT = 1 << 6
_FORCE_STAGING = 1 << 7
_ALLOW_STAGING = 1 << 8


def access_bits(access: str | None) -> int:
    if access is None:
        return 0
    if not isinstance(access, str) or not set(access) <= set(_REMOTE_ACCESS):
        raise Error(
            "invalid",
            f"access is {access!r}; use any of the letters r (read), w (write), a (atomic)",
        )
    return sum(_REMOTE_ACCESS[letter] for letter in set(access))


def access_letters(bits: int) -> str:
    return "".join(letter for letter, bit in _REMOTE_ACCESS.items() if bits & bit)


class ConnectOptions(Sized):
    _fields_ = [
        ("directory", ctypes.c_char_p),
        ("flags", ctypes.c_uint32),
        ("timeout_ms", ctypes.c_uint32),
        ("keep_count", ctypes.c_uint64),
        ("keep_bytes", ctypes.c_uint64),
    ]


def _bound(value: int | None, what: str) -> int:
    if value is not None and value < 1:
        raise Error("invalid", f"{what} is {value}; it must be at least 1")
    return unsigned(value or 0, what, reason="invalid")


def connect_options(
    directory: str | os.PathLike[str] | None,
    timeout: float | None,
    direct: bool = False,
    keep_count: int | None = None,
    keep_bytes: int | None = None,
) -> ConnectOptions:
    if timeout is not None and not timeout > 0:
        raise Error("invalid", f"timeout is {timeout}; it must be a positive number of seconds")
    return ConnectOptions(
        directory=encode(directory, "the socket directory"),
        flags=_CONNECT_DIRECT if direct else 0,
        timeout_ms=math.ceil(min((timeout or 0) * 1000, 2**32 - 1)),
        keep_count=_bound(keep_count, "keep_count"),
        keep_bytes=_bound(keep_bytes, "keep_bytes"),
    )


class RegisterOptions(Sized):
    _fields_ = [
        ("access", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
        ("devices", ctypes.POINTER(ctypes.c_char_p)),
        ("device_count", ctypes.c_size_t),
        ("label", ctypes.c_char_p),
    ]

    def for_read_only_memory(self) -> RegisterOptions:
        """A copy without local write. It borrows this object's strings."""
        if self.access & ~_REMOTE_ACCESS["r"]:
            raise Error("denied", "the object is read-only; register it without write access")
        copy = RegisterOptions.from_buffer_copy(self)
        copy.flags &= ~_LOCAL_WRITE_IF_POSSIBLE
        return copy

    @property
    def may_stage_for_peers(self) -> bool:
        return bool(self.access & ~LOCAL_WRITE and self.flags & (_ALLOW_STAGING | _FORCE_STAGING))

    @property
    def remote_write(self) -> bool:
        return bool(self.access & (_REMOTE_ACCESS["w"] | _REMOTE_ACCESS["a"]))


def register_options(
    access: str | None = "",
    *,
    exact: bool | None = None,
    exclusive: bool = False,
    relaxed: bool = False,
    keep: bool = False,
    local_write: bool | None = None,
    devices: str | Sequence[str] | None = None,
    label: str | None = None,
    require_direct: bool = False,
    force_staging: bool = False,
    allow_staging: bool = False,
) -> RegisterOptions:
    flags = {
        _EXACT: exact,
        _INEXACT: exact is not None and not exact,
        _EXCLUSIVE: exclusive,
        _RELAXED_ORDERING: relaxed,
        _KEEP: keep,
        _LOCAL_WRITE_IF_POSSIBLE: local_write is None,
        _REQUIRE_DIRECT: require_direct,
        _FORCE_STAGING: force_staging,
        _ALLOW_STAGING: allow_staging,
    }
    options = RegisterOptions(
        access=access_bits(access) | (LOCAL_WRITE if local_write else 0),
        flags=sum(flag for flag, wanted in flags.items() if wanted),
        label=encode(label, "the label"),
    )
    if devices:
        names = [devices] if isinstance(devices, str) else devices
        encoded = [encode(name, "a device's name") for name in names]
        options.devices = (ctypes.c_char_p * len(encoded))(*encoded)
        options.device_count = len(encoded)
    return options
