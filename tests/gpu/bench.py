"""Runs bench.cc against a daemon of its own."""

import os
import subprocess
import sys

from tests.support import OUT, Daemon

if __name__ == "__main__":
    with Daemon() as daemon:
        done = subprocess.run([OUT / "test/gpu_bench"],
                              env={**os.environ, "RDMAREG_DIR": str(daemon.client_dir)})
    sys.exit(done.returncode)
