"""The manual's pages, and the code blocks in them. docs/development.md has the conventions."""

import re
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(
    r"^(?:<!-- Not run: (?P<why>.+?) -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.M)


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    code: str
    why_not_run: str | None

    @property
    def file_name(self):
        """The name in its first line, if the block is a whole program for the reader to save."""
        found = re.match(r"# (\w+\.py)\b", self.code)
        return found and found[1]

    @property
    def prints(self):
        return re.findall(r"(?:#|//) Prints: (.*)", self.code)


def _blocks_of(page):
    text = page.read_text()
    return [Block(page, text.count("\n", 0, found.start("code")) + 1, found["language"],
                  found["code"], found["why"]) for found in _BLOCK.finditer(text)]


BLOCKS = [block for page in PAGES for block in _blocks_of(page)
          if block.language in ("python", "c", "cpp")]
