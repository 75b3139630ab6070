"""The guide's two programs move their bytes: within one daemon on soft, between two on rxe."""

import os
import socket
import subprocess
import sys

import pytest

from tests.docs.manual import BLOCKS
from tests.support import DEADLINE, MACHINE, OUT

PROGRAMS = {block.file_name: block.code for block in BLOCKS if block.page.name == "guide.md"}


def start(name, daemon, port):
    environment = {**os.environ, "RDMAREG_DIR": daemon.client_dir, "PYTHONPATH": OUT / "python"}
    return subprocess.Popen([sys.executable, "-uc", PROGRAMS[name], "127.0.0.1", str(port)],
                            env=environment, stdout=subprocess.PIPE, text=True)


@pytest.fixture
def devices(request):
    return ["soft"] if MACHINE == "host" else ["rxe0", request.getfixturevalue("rxe1")]


@pytest.mark.host
@pytest.mark.guest
def test_the_writer_fills_the_targets_buffer(devices, start_daemon):
    daemons = [start_daemon(devices=[device]) for device in devices]
    here, there = daemons[0], daemons[-1]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    with start("target.py", there, port) as target:
        try:
            assert target.stdout.readline().startswith("waiting")
            with start("writer.py", here, port) as writer:
                wrote = writer.communicate(timeout=4 * DEADLINE)[0].splitlines()
            received = target.communicate(timeout=DEADLINE)[0].splitlines()
        finally:
            target.kill()

    assert (writer.returncode, target.returncode) == (0, 0)
    digest = wrote[0].split()[-1]
    assert received == [f"received 1048576 bytes, sha256 {digest}"]
    assert wrote[1].startswith("the next write failed: remote_access")
