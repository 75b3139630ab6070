"""The daemon stays up under the limits of its own process, and takes no more than it needs."""

import contextlib
import json
import os
import re
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

import grpc
import pytest

from tests.daemon.service import wire as w
from tests.support import DEADLINE, OUT, PAGE, wait_until

from proto import endpoints_pb2  # Made by importing `wire`.

UID = 2152
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start it as another user")


@contextlib.contextmanager
def unprivileged_daemon(threads):
    """The limit on threads does not bind root."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, UID, UID)
        program = shutil.copy(OUT / "bin/rdmaregd", folder)
        with subprocess.Popen(
                ["prlimit", f"--nproc={threads}", program, "--runtime-dir", folder,
                 "--device=soft"], user=UID, group=UID,
                stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process, Path(folder)
            finally:
                process.kill()


@as_root
@pytest.mark.uninstrumented
@pytest.mark.parametrize("threads", [1, 4, 10])
def test_too_few_threads_at_the_start_are_explained(threads):
    with unprivileged_daemon(threads) as (process, _):
        assert process.wait(DEADLINE) == 1
        assert "ulimit -u" in process.stderr.read()


@as_root
@pytest.mark.uninstrumented
def test_with_no_thread_to_be_had_everyone_is_still_served(buffer):
    with unprivileged_daemon(100) as (process, folder):
        def ctl(*words):
            return subprocess.check_output(
                [OUT / "bin/rdmaregctl", "--runtime-dir", folder, *words], timeout=DEADLINE)

        assert any("is ready" in line for line in process.stderr)
        subprocess.run(["prlimit", f"--pid={process.pid}", "--nproc=1"], user=UID, group=UID,
                       check=True)
        with contextlib.closing(w.WireClient(folder / "client")) as wire:
            wire.release(wire.register(buffer, 0, PAGE).id)
            ctl("revoke", "region", str(wire.register(buffer, 0, PAGE).placements[0].region))
            wire.register(buffer, 0, PAGE)
        wait_until(lambda: json.loads(ctl("status", "--json"))["regions"] == 0)
        process.terminate()
        assert process.wait(DEADLINE) == 0
        assert "cannot start a worker" in process.stderr.read()


def test_a_ring_over_the_limit_on_file_size_fails_alone(daemon, wire):
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with pytest.raises(grpc.RpcError) as refusal:
        wire.invoke("Endpoints", "CreateQueue", endpoints_pb2.CreateQueueRequest(entries=65536))
    assert w.call_reason(refusal.value) == "exhausted"
    assert wire.invoke("Endpoints", "CreateQueue", endpoints_pb2.CreateQueueRequest()).id


@pytest.mark.uninstrumented
def test_the_heap_of_a_client_goes_with_it(daemon, wire, buffer):
    def heap():
        status = Path(f"/proc/{daemon.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1])

    before = heap()
    for _ in range(100):
        one = w.pb.Range(descriptor_id=wire.send(buffer), length=1, label="x" * 100)
        wire.call("Register", ranges=[one] * 1000)
    grown = heap() - before
    assert daemon.totals()["leases"] == 100_000
    wire.close()
    wait_until(lambda: heap() - before < grown / 4, lambda: f"{heap() - before} of {grown} KiB")
