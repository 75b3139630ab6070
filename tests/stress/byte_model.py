"""What every byte should be, in the program's memory and in the staging copies that peers see."""

import dataclasses
import mmap
import os

import rdmareg

from tests.support import PAGE, memfd

ARENA_BYTES = 16 * PAGE


class Expected:
    """The bytes that one piece of memory should hold."""

    def __init__(self, name, contents):
        self.name, self.contents = name, bytearray(contents)
        self.possible = []  # (start, data) of failed operations, which may have moved any part.

    def get(self, start, length):
        return bytes(self.contents[start:start + length])

    def put(self, start, data, certain=True):
        if certain:
            self.contents[start:start + len(data)] = data
        else:
            self.possible.append((start, data))

    def check(self, start, actual):
        """Compares, and learns how much the failed operations moved."""
        expected = self.get(start, len(actual))
        if actual == expected:
            return
        wrong = [at for at, (found, old) in enumerate(zip(actual, expected), start)
                 if found != old and not self.is_possible(at, found)]
        assert not wrong, (f"{len(wrong)} wrong bytes in {self.name}, {wrong[0]} to {wrong[-1]}: "
                           f"{actual[wrong[0] - start:][:16].hex()}...")
        self.put(start, actual)

    def is_possible(self, at, value):
        return any(0 <= at - start < len(data) and data[at - start] == value
                   for start, data in self.possible)


class Arena:
    """Memory of the program's: a memfd, which the NIC reaches, or heap, which is staged."""

    def __init__(self, name, contents, staged):
        self.staged = staged
        self.fd = None if staged else memfd(ARENA_BYTES, contents)
        self.memory = memoryview(bytearray(contents) if staged else mmap.mmap(self.fd, ARENA_BYTES))
        self.expected = Expected(name, contents)

    def store(self, start, data):
        self.memory[start:start + len(data)] = data
        self.expected.put(start, data)

    def close(self):
        if self.fd is not None:
            os.close(self.fd)


@dataclasses.dataclass(eq=False)
class Range:
    arena: Arena
    start: int
    length: int

    @property
    def end(self):
        return self.start + self.length

    def overlaps(self, other):
        return self.arena is other.arena and self.start < other.end and other.start < self.end

    def actual(self):
        return bytes(self.arena.memory[self.start:self.end])


@dataclasses.dataclass(eq=False)
class Held(Range):
    """A lease. `exposed` is what its key reaches: the arena, or a staging copy indexed like it."""

    lease: rdmareg.Lease
    remote: rdmareg.Remote
    exposed: Expected

    def whole(self):
        return Slice(self.arena, self.start, self.length, self)


@dataclasses.dataclass(eq=False)
class Slice(Range):
    held: Held

    @property
    def offset(self):
        return self.start - self.held.start

    def argument(self):
        return self.held.lease, self.offset, self.length

    def copy_in(self, certain=True):
        """From the program's memory to the staging copy, if there is one."""
        self.held.exposed.put(self.start, self.arena.expected.get(self.start, self.length), certain)

    def copy_out(self):
        self.arena.expected.put(self.start, self.held.exposed.get(self.start, self.length))
