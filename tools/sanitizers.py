"""The environment in which sanitized programs, and a Python that loads our library, can run."""

import contextlib
import os
import platform
import subprocess
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

NAMES = ("asan", "tsan")  # The first includes UBSan.


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def _starter(folder: Path) -> Path:
    """A library that starts clang 14's shared TSan, which would otherwise be entered unready."""
    library = folder / "starter.so"
    source = "void __tsan_init(); __attribute__((constructor)) void start() { __tsan_init(); }"
    subprocess.run(["clang", "-xc", "-", "-shared", "-fPIC", "-Wl,-z,initfirst", "-o", library],
                   input=source, text=True, check=True)
    return library


@contextlib.contextmanager
def environment(name: str) -> Iterator[dict[str, str]]:
    """Sets the variables for building and running, and yields those that tests need besides."""
    folders = [_output("clang", "-print-runtime-dir")]
    # The runtime must be first in a process, and must find the C++ library as it starts.
    preload = f"{folders[0]}/libclang_rt.{name}-{platform.machine()}.so:libstdc++.so.6"
    if name == "tsan":
        folders.append(_output("tools/sanitize/abseil.sh"))
        preload += f":{_starter(Path(folders[-1]))}"
    shared = "allocator_may_return_null=1"
    with mock.patch.dict(os.environ, {
        "RDMAREG_SANITIZER": name,
        "RDMAREG_OUT": f"out/{name}",
        "LD_LIBRARY_PATH": ":".join(folders),
        "ASAN_OPTIONS": shared,
        "TSAN_OPTIONS": f"{shared}:halt_on_error=1:die_after_fork=0:"
                        "ignore_noninstrumented_modules=1:"
                        f"suppressions={Path('tools/sanitize/tsan.supp').resolve()}",
    }):
        yield {
            "LD_PRELOAD": preload,
            # TSan turns vfork into fork, in which the handlers of Python's gRPC can deadlock.
            "GRPC_ENABLE_FORK_SUPPORT": "0",
            # Python never frees all that it has. The tests' Daemon turns the check on again.
            "ASAN_OPTIONS": f"{shared}:detect_leaks=0",
        }
