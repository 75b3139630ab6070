"""Runs rdmaregctl's doctor, topo and selftest, which need no daemon or fail in their own ways."""

import json
import os
import subprocess

from tests.support import DEADLINE, OUT


def command(runtime_dir, *args):
    return [OUT / "bin/rdmaregctl", "--runtime-dir", runtime_dir, *map(str, args)]


def run(runtime_dir, *args, env=None, **options):
    return subprocess.run(command(runtime_dir, *args), env={**os.environ, **(env or {})},
                          capture_output=True, text=True, timeout=DEADLINE, **options)


def report(*args, **options):
    """What --json prints, having checked that the exit status agrees with it."""
    done = run(*args, "--json", **options)
    assert done.stdout, done.stderr
    printed = json.loads(done.stdout)
    assert done.returncode == (0 if printed.get("ok", True) else 1), done.stderr
    return printed


def gpus(vendor="cuda", **settings):
    """The environment for stand-in GPUs; see tests/gpu/standin/machine.h."""
    return {"LD_LIBRARY_PATH": str(OUT / "test" / vendor),
            **{f"STANDIN_{name.upper()}": str(value) for name, value in settings.items()}}


def gpu_address(number):
    return f"0000:{0x1a + 0x10 * number:02x}:00.0"
