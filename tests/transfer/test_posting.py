"""Runs posting_test.cc, which tests the calls that only C and C++ have."""

import shlex

import pytest

from tests.support import OUT, run_as


@pytest.mark.host
@pytest.mark.guest
def test_the_c_and_cpp_calls(daemon):
    ctl = [OUT / "bin/rdmaregctl", "--runtime-dir", daemon.runtime_dir]
    done = run_as(None, OUT / "test/posting_test", env={
        "RDMAREG_DIR": daemon.client_dir, "LD_LIBRARY_PATH": OUT / "test/cuda",
        "DAEMON_PID": str(daemon.pid), "RDMAREGCTL": shlex.join(map(str, ctl))})
    assert done.returncode == 0, done.stdout + done.stderr
