"""Where the tests are running, and where the build is."""

import atexit
import functools
import os
import shutil
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / os.environ.get("RDMAREG_OUT", "out")

# "host", or the kind of guest as ./dev vm sets it: "guest", "stock" or "systemd".
MACHINE = os.environ.get("RDMAREG_MACHINE", "host")


def public_folder():
    """A new folder that every user can enter, with a path short enough for sockets."""
    folder = Path(tempfile.mkdtemp(prefix="rr-", dir="/tmp"))
    folder.chmod(0o755)
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    return folder


def _readable_by_all(path):
    return all(folder.stat().st_mode & 0o005 == 0o005 for folder in (path, *path.parents))


@functools.cache
def public_out():
    """OUT, or a copy of it if other users cannot read the checkout."""
    if _readable_by_all(OUT):
        return OUT
    copy = public_folder()
    for part in ("bin", "lib", "python", "test"):
        if (OUT / part).exists():
            shutil.copytree(OUT / part, copy / part, symlinks=True)
    return copy
