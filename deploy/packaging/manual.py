"""The parts of the manual pages that come from the programs' own --help."""

import re
import subprocess
from pathlib import Path


def roff(text: str) -> str:
    escaped = text.replace("\\", r"\e").replace("-", r"\-")
    return re.sub(r"(?m)^(?=[.'])", r"\\&", escaped)


class Help:
    """What CLI11 prints for one command: sections of entries, each a term and its meaning."""

    def __init__(self, program: list[str | Path], *path: str) -> None:
        self._program, self._path = program, path
        self._text = subprocess.check_output([*program, *path, "--help"], text=True)

    def _entries(self, section: str) -> list[tuple[str, str]]:
        found = re.search(rf"(?m)^{section}:\n((?: .*\n)+)", self._text)
        # A term ends at column 30, unless it is too long and has a line to itself.
        entries = re.split(r"\n(?=  \S)", found[1].rstrip()) if found else []
        parts = (re.split(r"\n {30}", entry, maxsplit=1) if re.match(r".{29}\S", entry + " ")
                 else [entry[:30], entry[30:]] for entry in entries)
        return [(term.strip(), " ".join("".join(rest).split())) for term, *rest in parts]

    def options(self) -> str:
        entries = self._entries("Positionals") + self._entries("Options")
        return "\n".join(f".TP\n\\fB{roff(term)}\\fR\n{roff(meaning)}"
                         for term, meaning in entries if not (self._path and "--help" in term))

    def commands(self) -> str:
        lines = []
        for name, meaning in self._entries("Subcommands"):
            path = (*self._path, name)
            inner = Help(self._program, *path)
            lines += [".TP", f".B {roff(' '.join(path))}", roff(meaning),
                      ".RS", inner.options(), ".RE", inner.commands()]
        return "\n".join(filter(None, lines))
