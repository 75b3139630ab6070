import sys

import pytest

from tests.support import OUT, ROOT, run_as


@pytest.mark.host
@pytest.mark.guest
@pytest.mark.parametrize("command, output", [
    ([sys.executable, ROOT / "examples/transfers/kv_cache.py"],
     "320 blocks of 2621440 bytes in all arrived intact\n"),
    ([OUT / "test/examples/loopback"], "one two ten in order\n12 bytes\n"),
], ids=["kv_cache", "loopback"])
def test_example(daemon, command, output):
    done = run_as(None, *command, env={"RDMAREG_DIR": daemon.client_dir})
    assert (done.returncode, done.stderr, done.stdout) == (0, "", output)
