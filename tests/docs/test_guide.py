"""The guide's two programs move their bytes: within one daemon on soft, between two on rxe."""

import os
import subprocess
import sys

import pytest

from tests.docs.manual import BLOCKS
from tests.support import DEADLINE, MACHINE, OUT

PROGRAMS = {block.file_name: block.code for block in BLOCKS if block.page.name == "guide.md"}


def start(name, daemon, address, secret):
    environment = {**os.environ, "RDMAREG_DIR": daemon.client_dir, "PYTHONPATH": OUT / "python",
                   "RDMAREG_SECRET_FILE": secret}
    return subprocess.Popen([sys.executable, "-uc", PROGRAMS[name], address],
                            env=environment, stdout=subprocess.PIPE, text=True)


@pytest.fixture
def devices(request):
    return ["soft"] if MACHINE == "host" else ["rxe0", request.getfixturevalue("rxe1")]


@pytest.mark.host
@pytest.mark.guest
def test_the_writer_fills_the_targets_buffer(devices, start_daemon, tmp_path):
    daemons = [start_daemon(devices=[device]) for device in devices]
    here, there = daemons[0], daemons[-1]
    secret = tmp_path / "secret"
    secret.write_text("made by openssl\n")

    with start("target.py", there, "127.0.0.1:0", secret) as target:
        try:
            address = target.stdout.readline().removeprefix("waiting on ").strip()
            with start("writer.py", here, address, secret) as writer:
                wrote = writer.communicate(timeout=4 * DEADLINE)[0].splitlines()
            received = target.communicate(timeout=DEADLINE)[0].splitlines()
        finally:
            target.kill()

    assert (writer.returncode, target.returncode) == (0, 0)
    assert received == [f"received request 7, sha256 {wrote[0].split()[-1]}"]
    assert wrote[1].startswith("1048576 bytes by rdma")
