"""Loads librdmareg and declares its functions. ctypes releases the GIL during each call."""

from __future__ import annotations

import ctypes
import operator
import os
from typing import Any, Callable

from ._errors import Error

_SONAME = "librdmareg.so.1"


def _load() -> ctypes.CDLL:
    package = os.path.dirname(os.path.abspath(__file__))
    for directory in (package, os.path.join(package, os.pardir, os.pardir, "lib")):
        path = os.path.join(directory, _SONAME)
        if os.path.exists(path):
            return ctypes.CDLL(path)
    try:
        return ctypes.CDLL(_SONAME)
    except OSError as error:
        raise ImportError(
            f"{_SONAME} is neither in {package} nor installed; install the rdmareg wheel or package"
        ) from error


_library = _load()


def declare(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """The C function rdmareg_NAME, as it is."""
    function = _library["rdmareg_" + name]
    function.restype = result
    function.argtypes = arguments
    return function


_version = declare("version", ctypes.c_char_p)
_reason_name = declare("reason_name", ctypes.c_char_p, ctypes.c_int32)
_last_error = declare("last_error", ctypes.c_char_p)


def decode(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def version() -> str:
    return decode(_version())


def error_of(reason: int, message: bytes | None = None) -> Error:
    """The exception for a C reason. The message defaults to this thread's last error."""
    return Error(decode(_reason_name(reason)), decode(message or _last_error()))


def checked(name: str, *arguments: Any) -> Callable[..., None]:
    """The C function rdmareg_NAME, which returns a reason, made to raise Error instead."""
    function = declare(name, ctypes.c_int32, *arguments)

    def call(*values: Any) -> None:
        reason = function(*values)
        if reason:
            raise error_of(reason)

    return call


class Sized(ctypes.Structure):
    """A C struct whose first field is its own size. Subclasses list the other fields."""

    _fields_: Any = [("size", ctypes.c_size_t)]

    def __init__(self, **fields: Any) -> None:
        super().__init__(size=ctypes.sizeof(self), **fields)


def encode(text: str | os.PathLike[str] | None, what: str) -> bytes | None:
    """Text for C, which would silently stop at a NUL."""
    if text is None:
        return None
    raw = os.fsencode(text)
    if b"\0" in raw:
        raise Error("invalid", f"{what} contains a NUL character")
    return raw


def unsigned(value: int, what: str, bits: int = 64, reason: str = "range") -> int:
    """An integer for C, which would silently wrap it."""
    value = operator.index(value)
    if not 0 <= value < 1 << bits:
        raise Error(reason, f"{what} is {value}; it must be from 0 to 2**{bits} - 1")
    return value
