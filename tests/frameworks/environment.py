"""A Python with PyTorch and JAX for the CPU, made on first use in a per-user cache.

`python3 -m tests.frameworks.environment` prints its path. ./dev test runs this folder with it.
"""

import sys
from pathlib import Path

from tests.support import conda

CONDA_FORGE = ["python=3.11", "pytorch-cpu=2", "jax", "jaxlib=*=cpu*", "numpy", "ml_dtypes",
               "safetensors", "transformers", "pytest"]

MISSING = "is not installed; ./dev test fetches it from conda-forge, if micromamba is installed"


def python():
    """Without micromamba it is this Python, under which the tests say why they are skipped."""
    folder = conda.environment("frameworks", CONDA_FORGE)
    return folder / "bin/python" if folder else Path(sys.executable)


if __name__ == "__main__":
    print(python())
