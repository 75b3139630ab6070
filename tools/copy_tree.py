"""copy_tree.py MANIFEST FOLDER: makes FOLDER hold what a `tree` rule (tree.bzl) describes.

Unchanged files are left alone and changed ones are replaced by renaming, so programs that are
running from the folder are not disturbed.
"""

import filecmp
import json
import os
import shutil
import sys
from pathlib import Path


def scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{os.getpid()}")


def copy(source: Path, path: Path) -> None:
    if path.is_file() and filecmp.cmp(source, path, shallow=False):
        return
    scratch = scratch_beside(path)
    shutil.copyfile(source, scratch)
    # Bazel marks everything that it generates as executable.
    with source.open("rb") as file:
        scratch.chmod(0o755 if file.read(4).startswith((b"\x7fELF", b"#!")) else 0o644)
    scratch.replace(path)


def link(target: str, path: Path) -> None:
    if path.is_symlink() and os.readlink(path) == target:
        return
    scratch = scratch_beside(path)
    scratch.symlink_to(target)
    scratch.replace(path)


def main(manifest: Path, folder: Path) -> None:
    os.umask(0o022)
    tree = json.loads(manifest.read_text())
    record = folder / f".{manifest.name}"
    if record.exists():
        before = json.loads(record.read_text())
        for gone in {*before["files"], *before["links"]} - {*tree["files"], *tree["links"]}:
            (folder / gone).unlink(missing_ok=True)
    for path, source in tree["files"].items():
        copy(Path(source), folder / path)
    for path, target in tree["links"].items():
        link(target, folder / path)
    copy(manifest, record)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
