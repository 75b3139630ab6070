"""A Python with PyTorch and JAX for the CPU, made on first use in a per-user cache.

`python3 -m tests.frameworks.environment` prints its path. ./dev test runs this folder with it.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rdmareg/frameworks")

CONDA_FORGE = ["python=3.11", "pytorch-cpu=2", "jax", "jaxlib=*=cpu*", "numpy", "ml_dtypes",
               "safetensors", "transformers", "pytest"]

MISSING = "is not installed; ./dev test fetches it from conda-forge, if micromamba is installed"


def python():
    """Without micromamba it is this Python, under which the tests say why they are skipped."""
    folder = CACHE / hashlib.sha256(" ".join(CONDA_FORGE).encode()).hexdigest()[:12]
    complete = folder / "complete"
    if not complete.exists():
        if not shutil.which("micromamba"):
            return Path(sys.executable)
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                subprocess.run(["micromamba", "create", "--quiet", "--yes", "--prefix", folder,
                                "--override-channels", "--channel", "conda-forge", *CONDA_FORGE],
                               check=True, stdout=sys.stderr)
                complete.touch()
    return folder / "bin/python"


if __name__ == "__main__":
    print(python())
