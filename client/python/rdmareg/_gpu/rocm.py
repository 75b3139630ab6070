"""Keeps the library from starting another copy of ROCm than the one that PyTorch will load."""

import importlib.machinery
import os


def prefer_pytorchs_copy() -> None:
    spec = importlib.machinery.PathFinder.find_spec("torch")
    for folder in (spec and spec.submodule_search_locations) or ():
        if os.path.exists(path := os.path.join(folder, "lib", "libamdhip64.so")):
            os.environ.setdefault("RDMAREG_HIP_LIBRARY", path)
