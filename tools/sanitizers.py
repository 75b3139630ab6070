"""The environment in which sanitized programs, and a Python that loads our library, can run."""

import contextlib
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

NAMES = ("asan", "tsan")  # The first includes UBSan.


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def _starter(folder: Path) -> Path:
    library = folder / "starter.so"
    subprocess.run(["clang", "tools/sanitize/starter.c", "-D_GNU_SOURCE", "-shared", "-fPIC",
                    "-Wl,-z,initfirst", "-o", library], check=True)
    return library


@contextlib.contextmanager
def _public_folder() -> Iterator[Path]:
    """Tests run programs as other users, who may be unable to read the checkout or the cache."""
    with tempfile.TemporaryDirectory(prefix="rdmareg-sanitizer-", dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@contextlib.contextmanager
def environment(name: str) -> Iterator[dict[str, str]]:
    """Sets the variables for building and running, and yields those that tests need besides."""
    runtime = _output("clang", "-print-runtime-dir")
    # The runtime must be first in a process, and must find the C++ library as it starts.
    preload = f"{runtime}/libclang_rt.{name}-{platform.machine()}.so:libstdc++.so.6"
    shared = "allocator_may_return_null=1"
    with _public_folder() as folder, mock.patch.dict(os.environ, {
        "RDMAREG_SANITIZER": name,
        "RDMAREG_OUT": f"out/{name}",
        "LD_LIBRARY_PATH": runtime,
        "ASAN_OPTIONS": shared,
        # gRPC's own library is not instrumented, so TSan cannot see the atomics that order it.
        "TSAN_OPTIONS": f"{shared}:halt_on_error=1:die_after_fork=0:"
                        "ignore_noninstrumented_modules=1",
    }):
        if name == "tsan":
            abseil = shutil.copy(_output("tools/sanitize/abseil.sh"), folder)
            preload += f":{_starter(folder)}:{abseil}"
        yield {
            "LD_PRELOAD": preload,
            # Python never frees all that it has. The tests' Daemon turns the check on again.
            "ASAN_OPTIONS": f"{shared}:detect_leaks=0",
        }
