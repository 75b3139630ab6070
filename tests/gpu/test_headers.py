"""Compares our declarations with each vendor's real headers: the host's, or conda-forge's."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, conda

CUDA = ("CUDA_HOME", "/usr/local/cuda", ["cuda-cudart-dev_linux-64=13", "cuda-nvml-dev=13"])
# conda-forge's HIP runtime has no headers, but its Triton carries those of ROCm 7.1.
ROCM = ("ROCM_PATH", "/opt/rocm", ["triton=3.6"])

# Where to look, for which header, and a word that releases too old for us lack.
VENDORS = {
    "CUDA": (CUDA, "cuda.h", "cuMemGetHandleForAddressRange"),
    "NVML": (CUDA, "nvml.h", "nvmlDeviceGetNvLinkRemoteDeviceType"),
    "ROCM": (ROCM, "hip/hip_runtime_api.h", "hipMemoryTypeUnregistered"),
}


@pytest.fixture(params=VENDORS)
def compile_check(request):
    (variable, default, packages), header, marker = VENDORS[request.param]
    prefixes = [*os.environ.get(variable, "").split(":"), default, "/usr"]
    headers = (Path(prefix, "include", header) for prefix in prefixes if prefix)
    found = next((path for path in headers if path.exists() and marker in path.read_text()), None)
    if found is None:
        fetched = conda.environment("headers", ["--no-deps", *packages])
        if fetched is None:
            pytest.skip(f"no recent {header} is installed; set {variable}, or install micromamba")
        found = next(fetched.glob(f"**/include/{header}"))
    include = str(found).removesuffix(header)

    def run(*first):
        return subprocess.run(
            ["clang++", "-std=c++20", "-fsyntax-only", f"-DCHECK_{request.param}",
             "-D__HIP_PLATFORM_AMD__", *first, f"-I{ROOT}", f"-I{include}",
             ROOT / "tests/gpu/header_check.cc"], capture_output=True, text=True)

    return run


def test_our_declarations_match(compile_check):
    done = compile_check()
    assert done.returncode == 0, done.stderr


def test_a_wrong_type_constant_or_struct_is_caught(compile_check, tmp_path):
    text = (ROOT / "client/gpu/vendor_api.h").read_text()
    for right, wrong in [("Code(size_t*, int)", "Code(int*, int)"),
                         ("Code(const char*, Handle*)", "Code(const char*, Handle)"),
                         (", 704)", ", 705)"), ("LINKS, 18)", "LINKS, 17)"),
                         ("uint16_t usage;", "uint8_t usage;"), ("uint64_t used;", "int used;")]:
        assert right in text
        text = text.replace(right, wrong)
    (tmp_path / "client/gpu").mkdir(parents=True)
    (tmp_path / "client/gpu/vendor_api.h").write_text(text)
    assert compile_check(f"-I{tmp_path}").stderr.count("error: static") == 3
