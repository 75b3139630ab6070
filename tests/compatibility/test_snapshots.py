"""Nothing that has been released changes."""

import re
import subprocess

import pytest

from tests.compatibility.interfaces import INTERFACES, released
from tests.support import OUT


@pytest.mark.parametrize("name", INTERFACES)
def test_the_interface_has_only_grown(name):
    now, before = set(INTERFACES[name]()), set(released(name))
    assert not sorted(before - now), "these were released, and programs rely on them"
    assert not sorted(now - before), (
        "these are new; to release them, run /usr/bin/python3 -m tests.compatibility.interfaces")


def test_the_library_exports_every_released_function():
    symbols = subprocess.check_output(
        ["nm", "-D", "--defined-only", OUT / "lib/librdmareg.so.1"], text=True)
    functions = set(re.findall(r"(?m)^(rdmareg_\w+):", "\n".join(released("c_abi"))))
    assert functions and functions <= set(re.findall(r"rdmareg_\w+", symbols))
