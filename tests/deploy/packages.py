"""The packages under test."""

import subprocess
from pathlib import Path

from tests.support import OUT, ROOT

VERSION = (ROOT / "VERSION").read_text().strip()
CONSUMER = Path(__file__).with_name("consumer")
MAIN_JOB_DONE = f"{VERSION} moved by RDMA\n"


def run(*command, **options):
    """Returns the standard output, and shows all output if the command fails."""
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL,
                          **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
    return done.stdout


def package(kind):
    """The path of the "deb", "wheel" or "image". Mark the test `packaged`."""
    suffix = {"deb": ".deb", "wheel": ".whl", "image": ".oci.tar"}[kind]
    found = list(OUT.glob(f"dist/rdmareg[-_]{VERSION}[-_]*{suffix}"))
    assert found, "run ./dev package first, as ./dev test does"
    return found[0]
