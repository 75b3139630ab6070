"""The manual's code compiles, runs, and prints what its comments say.

A page's blocks in one language are one program. To keep this quick, all pages share one C and one
C++ executable, in which each page is a function.
"""

import functools
import os
import re
import subprocess
import sys

import pytest

from tests.docs.manual import BLOCKS
from tests.support import DEADLINE, OUT

COMPILERS = {"c": ["clang", "-std=c11"], "cpp": ["clang++", "-std=c++20"]}
DIRECTIVE = re.compile(r"(?m)^#(?:include|define)(?:.*\\\n)*.*")

PROGRAMS = {}
for block in BLOCKS:
    if not block.why_not_run and not block.file_name:
        PROGRAMS.setdefault((block.page.stem, block.language), []).append(block)


def python_source(blocks):
    """Each line keeps its number in the page, for the sake of tracebacks."""
    source = ""
    for block in blocks:
        source += "\n" * (block.line - 1 - source.count("\n")) + block.code
    return source


def c_source(language):
    directives, functions, calls = ["#include <string.h>"], [], []
    for (page, its_language), blocks in PROGRAMS.items():
        if its_language != language:
            continue
        functions.append(f"static void page_{page}(void) {{")
        for block in blocks:
            directives += DIRECTIVE.findall(block.code)
            statements = DIRECTIVE.sub(lambda found: "\n" * found[0].count("\n"), block.code)
            functions.append(f'#line {block.line} "{block.page}"\n{statements}')
        functions.append("}")
        calls.append(f'if (argc > 1 && strcmp(argv[1], "{page}") == 0) page_{page}();')
    return "\n".join([*directives, *functions, "int main(int argc, char** argv) {", *calls, "}\n"])


@pytest.fixture(scope="module")
def executable(tmp_path_factory):
    @functools.cache
    def build(language):
        source = tmp_path_factory.mktemp(language) / f"manual.{language}"
        source.write_text(c_source(language))
        subprocess.run([*COMPILERS[language], "-O0", "-Wall", "-Werror", f"-I{OUT}/include", source,
                        f"-L{OUT}/lib", "-lrdmareg", "-o", source.with_suffix("")], check=True)
        return source.with_suffix("")

    return build


@pytest.mark.uninstrumented
@pytest.mark.parametrize("page, language", PROGRAMS)
def test_a_page_prints_what_it_says(page, language, daemon, executable):
    blocks = PROGRAMS[page, language]
    command = ([sys.executable, "-c", python_source(blocks)] if language == "python"
               else [executable(language), page])
    # GPU examples get the stand-in CUDA library. It can export dma-bufs only in the guest.
    environment = {**os.environ, "RDMAREG_DIR": daemon.client_dir, "PYTHONPATH": OUT / "python",
                   "LD_LIBRARY_PATH": f"{OUT}/lib:{OUT}/test/cuda", "STANDIN_DMABUF": "0"}
    printed = subprocess.check_output(command, env=environment, text=True, timeout=DEADLINE)
    expected = [line for block in blocks for line in block.prints]
    assert expected, "the page's code has no `Prints:` comment, so nothing checks its result"
    assert printed.splitlines() == expected


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.why_not_run],
                         ids=lambda block: f"{block.page.name}:{block.line}")
def test_a_block_that_cannot_run_here_is_valid_python(block):
    compile(python_source([block]), block.page, "exec")
    pytest.skip(f"only parsed: {block.why_not_run}")
