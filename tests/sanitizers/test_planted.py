"""A sanitizer that reports nothing is worth something only if it can report."""

import os
import subprocess

import pytest

from tests.support import DEADLINE, OUT


@pytest.mark.parametrize("sanitizer, fault, report", [
    ("asan", "overrun", "heap-buffer-overflow"),
    ("asan", "overflow", "signed integer overflow"),
    ("tsan", "race", "data race"),
    ("tsan", "none", None),
])
def test_a_planted_fault_is_caught(sanitizer, fault, report):
    if os.environ.get("RDMAREG_SANITIZER") != sanitizer:
        pytest.skip(f"runs under ./dev test --config={sanitizer}")
    done = subprocess.run([OUT / "test/planted", fault], capture_output=True, text=True,
                          timeout=DEADLINE)
    if report:
        assert done.returncode != 0 and report in done.stderr
    else:
        assert (done.returncode, done.stderr) == (0, "")
