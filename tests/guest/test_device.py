"""The conformance suite of tests/daemon/device, on the kernel's verbs stack."""

import os
import re
import subprocess

import pytest

from tests.support import OUT

NEEDS_DMABUF = "Regions.ASliceOfADmaBufOutlivesItsDescriptor"
NEEDS_NO_DMABUF = "Regions.ANicWithoutDmaBufSupportSaysSo"


@pytest.mark.parametrize("device, tests, skipped", [
    pytest.param("rxe0", "*", NEEDS_NO_DMABUF, marks=pytest.mark.guest),
    pytest.param("soft", "Regions.*", NEEDS_NO_DMABUF, marks=pytest.mark.guest),
    pytest.param("rxe0", "Regions.*", NEEDS_DMABUF, marks=pytest.mark.stock),
])
def test_conformance(device, tests, skipped):
    done = subprocess.run(
        [OUT / "test/conformance_test", f"--gtest_filter={tests}"],
        env={**os.environ, "RDMAREG_TEST_DEVICE": device},
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    assert done.returncode == 0, done.stdout
    assert set(re.findall(r"SKIPPED \] (\w+\.\w+)", done.stdout)) == {skipped}
