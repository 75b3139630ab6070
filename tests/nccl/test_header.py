"""Compares our declarations of version 8 with the header in conda-forge's NCCL 2.22."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rdmareg/nccl-2.22")

# What those headers include and the package lacks.
STAND_INS = {
    "cuda_runtime.h": "#include <stddef.h>\ntypedef struct Stream* cudaStream_t;",
    "cuda_fp16.h": "",
    "cuda_bf16.h": "",
    "nccl_common.h": "typedef struct Logger* ncclDebugLogger_t;",
    "net_device.h": """
        typedef enum { NCCL_NET_DEVICE_HOST } ncclNetDeviceType;
        typedef struct Handle ncclNetDeviceHandle_v7_t, ncclNetDeviceHandle_v8_t;""",
}


@pytest.fixture
def compile_check(tmp_path):
    if not CACHE.exists():
        if not shutil.which("micromamba"):
            pytest.skip("NCCL's header is fetched with micromamba, which is not installed")
        CACHE.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE.parent) as scratch:
            subprocess.run(["micromamba", "create", "--quiet", "--yes", "--no-deps", "--prefix",
                            f"{scratch}/nccl", "--override-channels", "--channel", "conda-forge",
                            "nccl=2.22"], check=True)
            os.rename(f"{scratch}/nccl/include", CACHE)
    for name, text in STAND_INS.items():
        (tmp_path / name).write_text(text)
    return lambda: subprocess.run(
        ["clang++", "-std=c++20", "-fsyntax-only", "-DHAVE_NCCL", f"-I{tmp_path}", f"-I{ROOT}",
         f"-I{CACHE}", ROOT / "tests/nccl/header_check.cc"], capture_output=True, text=True)


def test_our_declarations_match(compile_check):
    done = compile_check()
    assert done.returncode == 0, done.stderr


def test_a_wrong_argument_field_or_constant_is_caught(compile_check, tmp_path):
    text = (ROOT / "client/nccl/nccl_net.h").read_text()
    for right, wrong in [("int size, int tag", "size_t size, int tag"),
                         ("float latency_us", "int latency_us"), ("Error = 6", "Error = 7")]:
        assert right in text
        text = text.replace(right, wrong)
    (tmp_path / "client/nccl").mkdir(parents=True)
    (tmp_path / "client/nccl/nccl_net.h").write_text(text)
    assert compile_check().stderr.count("error: static") == 3
