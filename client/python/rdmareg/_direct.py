from __future__ import annotations

from ctypes import POINTER, c_char_p, c_void_p
from typing import NamedTuple

from ._native import checked, encode

_direct_verbs = checked("direct_verbs", c_void_p, c_char_p, POINTER(c_void_p), POINTER(c_void_p))


class Verbs(NamedTuple):
    """The addresses of a direct client's `struct ibv_context` and `struct ibv_pd`."""

    context: int
    pd: int


def verbs(client: int, device: str | None) -> Verbs:
    context, pd = c_void_p(), c_void_p()
    _direct_verbs(client, encode(device, "the device"), context, pd)
    return Verbs(context.value or 0, pd.value or 0)
