"""The first release: its files, taken from git, and its library, built once in a per-user cache."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import ROOT

COMMIT = "12f93b9"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rdmareg/release", COMMIT)
LIBRARY = "librdmareg.so.1"


def extract(folder, *paths):
    """Writes the release's `paths`, or all of it, below `folder`. Skips the test if it cannot."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT, *paths], capture_output=True)
    if archive.returncode != 0:
        pytest.skip(f"needs release {COMMIT} in git's history: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-m", "-C", folder], input=archive.stdout, check=True)
    return folder


def library_folder():
    """A folder that holds the released library."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / LIBRARY).exists():
            _build()
    return CACHE


def _build():
    with tempfile.TemporaryDirectory(prefix="rdmareg-release-") as folder:
        source = Path(folder, "source")
        source.mkdir()
        subprocess.run(["bazel", "--batch", f"--output_base={folder}/output", "build",
                        f"//client:{LIBRARY}"], cwd=extract(source), check=True)
        # The name appears only when the file is whole.
        partial = shutil.copyfile(source / "bazel-bin/client" / LIBRARY, CACHE / "partial")
        os.rename(partial, CACHE / LIBRARY)
