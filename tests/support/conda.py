"""Programs from conda-forge, fetched on first use into a per-user cache."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rdmareg")


def environment(name, packages):
    """The folder that has these packages, or None if they cannot be had without micromamba."""
    folder = CACHE / name / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    complete = folder / "complete"
    if not complete.exists():
        if not shutil.which("micromamba"):
            return None
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not complete.exists():
                shutil.rmtree(folder, ignore_errors=True)
                subprocess.run(["micromamba", "create", "--quiet", "--yes", "--prefix", folder,
                                "--override-channels", "--channel", "conda-forge", *packages],
                               check=True, stdout=sys.stderr)
                complete.touch()
    return folder
