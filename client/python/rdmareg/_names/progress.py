"""Showing how far a load or a pull has come."""

from __future__ import annotations

import sys
import time
from typing import Callable, Union

# Called with the bytes that are done and their total. True prints a bar; None does if standard
# error is a terminal.
Progress = Union[Callable[[int, int], object], bool, None]

_BAR_WIDTH = 20


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def meter(progress: Progress, label: str) -> Callable[[int, int], object]:
    """The function to call for the user's `progress` argument."""
    if callable(progress):
        return progress
    if not (progress or (progress is None and sys.stderr and sys.stderr.isatty())):
        return lambda done, total: None
    import shutil

    start = time.monotonic()
    shown = -1

    def show(done: int, total: int) -> None:
        nonlocal shown
        if (percent := 100 * done // total if total else 100) == shown:
            return
        shown = percent
        rate = done / max(time.monotonic() - start, 1e-9)
        bar = ("#" * (percent * _BAR_WIDTH // 100)).ljust(_BAR_WIDTH)
        figures = f": {percent:3}% of {size_text(total)} [{bar}] {size_text(rate):>10}/s"
        # A line that wraps cannot be drawn over.
        room = max(shutil.get_terminal_size().columns - 1 - len(figures), 0)
        print(f"\r{label[:room]}{figures}", end="\n" if done == total else "", file=sys.stderr,
              flush=True)

    return show
