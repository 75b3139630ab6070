"""The first release's Debian package, built once in a per-user cache.

./dev test builds it beforehand, with `python3 -m tests.deploy.released`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.compatibility.release import CACHE, COMMIT, extract

DEB = CACHE / "rdmareg.deb"


def deb():
    if not DEB.exists():
        pytest.skip(f"release {COMMIT} has not been built: run this test through ./dev test")
    return DEB


def build():
    with tempfile.TemporaryDirectory(prefix="rdmareg-release-") as folder:
        source = Path(folder, "source")
        source.mkdir()
        extract(source)
        for command in (["bazel", "--batch", f"--output_base={folder}/b", "build", "//:products"],
                        [sys.executable, "tools/copy_tree.py", "bazel-bin/products.json", "out"],
                        [sys.executable, "deploy/debian/build_deb.py", source / "out", folder]):
            subprocess.run(command, cwd=source, check=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        # The name appears only when the file is whole.
        built, = Path(folder).glob("*.deb")
        shutil.copyfile(built, CACHE / f"partial.{os.getpid()}").rename(DEB)


if __name__ == "__main__":
    try:
        if not DEB.exists():
            build()
    except pytest.skip.Exception as reason:
        print(f"dev: {reason}")
