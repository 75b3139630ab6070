from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Layout(NamedTuple):
    """Where an array's elements lie in its lease. Strides and the offset are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @classmethod
    def of(cls, shape: Iterable[int], strides: Iterable[int] | None, itemsize: int) -> Layout:
        """No strides means C order."""
        shape = tuple(shape)
        if strides is None:
            steps = [itemsize]
            for size in reversed(shape):
                steps.insert(0, steps[0] * size)
            strides = steps[1:]
        return cls(shape, tuple(strides), itemsize)

    @property
    def offset(self) -> int:
        """Of the first element, which only a negative stride moves from 0."""
        if 0 in self.shape:
            return 0
        return sum((1 - size) * step for size, step in zip(self.shape, self.strides) if step < 0)

    @property
    def length(self) -> int:
        """From the lowest byte to the highest."""
        if 0 in self.shape:
            return 0
        return self.itemsize + sum((size - 1) * step for step, size in self._axes())

    @property
    def dense(self) -> bool:
        """Whether every byte within `length` belongs to an element."""
        return 0 in self.shape or not self._runs()[1]

    @property
    def contiguous(self) -> bool:
        """Whether it is dense and in C order."""
        packed = self.of(self.shape, None, self.itemsize).strides
        return all(size <= 1 or a == b for size, a, b in zip(self.shape, self.strides, packed))

    def _runs(self) -> tuple[int, list[tuple[int, int]]]:
        """The length of each run of bytes without a gap, and the axes along which it repeats."""
        run, axes = self.itemsize, sorted(self._axes())
        while axes and axes[0][0] <= run:
            step, size = axes.pop(0)
            run += (size - 1) * step
        return run, axes

    def _axes(self) -> list[tuple[int, int]]:
        return [(abs(step), size) for size, step in zip(self.shape, self.strides) if size > 1]
