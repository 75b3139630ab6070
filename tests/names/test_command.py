"""The `rdmareg` command, as a user with no privileges runs it."""

import json
import os
import pty
import subprocess
import sys

import pytest
import yaml

from tests.names.checkpoints import save
from tests.names.helpers import listed, stand_in
from tests.names.test_load import no_real_gpu
from tests.support import DEADLINE, OUT, ROOT, public_folder, run_as

USER = 1000 if os.geteuid() == 0 else None
COMMAND = [sys.executable, "-m", "rdmareg"]


@pytest.fixture
def checkpoint():
    path = save(public_folder() / "model.safetensors", w=b"w" * 2048)
    path.chmod(0o644)
    yield path
    path.unlink()
    path.parent.rmdir()


def command(daemon, *arguments):
    return run_as(USER, *COMMAND, *arguments, env={"RDMAREG_DIR": daemon.client_dir})


def test_load_list_and_remove(daemon, spawn, checkpoint):
    done = command(daemon, "load", "llama/8b", checkpoint.parent, "--ttl", "10m")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("KiB in host memory, and is kept for 10m00s after its last use\n")
    attach = "bytes(rdmareg.connect().attach('llama/8b', framework='bytes')['w'])"
    assert spawn(daemon, uid=USER).run(attach) == b"w" * 2048

    again = json.loads(command(daemon, "--json", "load", "llama/8b", checkpoint).stdout)
    (shown,) = json.loads(command(daemon, "list", "--json").stdout)["names"]
    assert (shown["name"], shown["version"], shown["ttl_seconds"], shown["parts"][0]) == (
        "llama/8b", again["version"], 600, {"kind": "host", "gpu": None, "bytes": 2048})
    heading, row = map(str.split, command(daemon, "list", "llama/").stdout.splitlines())
    assert (heading[0], row[0], row[-1]) == ("NAME", "llama/8b", "host")

    done = command(daemon, "remove", "--json", "typo", "llama/8b")
    removed, failed = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, removed) == (1, {"removed": "llama/8b"})
    assert failed["error"]["reason"] == "not_found" and "no name typo" in done.stderr
    assert not listed(daemon)


def test_serve_and_pull_between_two_daemons(start_daemon, tmp_path):
    import rdmareg

    near, far = start_daemon(), start_daemon()
    (tmp_path / "secret").write_text("a secret for this test\n")
    env = {**os.environ, "PYTHONPATH": OUT / "python", "RDMAREG_SECRET_FILE": tmp_path / "secret"}

    def pull(*arguments):
        done = run_as(None, *COMMAND, "pull", "--json", address, *arguments,
                      env={**env, "RDMAREG_DIR": near.client_dir})
        return json.loads(done.stdout)

    with subprocess.Popen([*COMMAND, "serve", "--json", "127.0.0.1:0", "llama/*"],
                          stdout=subprocess.PIPE, env={**env, "RDMAREG_DIR": far.client_dir}
                          ) as server, rdmareg.connect(far.client_dir) as source, \
            rdmareg.connect(near.client_dir) as worker:
        try:
            address = json.loads(server.stdout.readline())["address"]
            for name in ("llama/8b", "private"):
                source.load(name, save(tmp_path / "old", w=b"old", b=b"bias")).release()
            assert pull("private")["error"]["reason"] == "not_found"
            assert pull("llama/8b", "--to=host")["version"] == source.names("llama")[0].version
            assert pull("llama/8b")["error"]["reason"] == "exists"
            assert pull("llama/8b", "--as=part", "--tensor=b", "--ttl=1m")["ttl_seconds"] == 60
            with worker.attach("part") as part, worker.attach("llama/8b") as state:
                assert (list(part), bytes(state["w"])) == (["b"], b"old")
                with source.attach("llama/8b", writable=True) as writer, writer.updating():
                    writer["w"][:] = list(b"new")
                assert pull("llama/8b", "--in-place")["version"] == source.names("llama")[0].version
                assert bytes(state["w"]) == b"new"
        finally:
            server.terminate()
    assert server.returncode == 0


def test_a_mistake_gets_a_line_and_no_traceback(daemon, checkpoint):
    for arguments, status, words in [
        (["load", "model", "/missing"], 1, "cannot read '/missing'"),
        (["load", "model", checkpoint, "--to", "disk"], 1, "give 'host', or a GPU's"),
        (["load", "model", checkpoint, "--ttl", "soon"], 2, "such as 90s"),
    ]:
        done = command(daemon, *arguments)
        assert done.returncode == status and words in done.stderr and "Traceback" not in done.stderr
    done = run_as(USER, *COMMAND, "list", env={"RDMAREG_DIR": checkpoint.parent})
    assert done.returncode == 1 and done.stderr.endswith("[unavailable]\n")


def test_a_terminal_shows_a_bar(daemon, checkpoint):
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, "load", "model", checkpoint], stderr=theirs, check=True,
                   env={**os.environ, "PYTHONPATH": OUT / "python", "COLUMNS": "80",
                        "RDMAREG_DIR": daemon.client_dir}, timeout=DEADLINE)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"\rloading model: 100% of 2.0 KiB [" + b"#" * 20 + b"]" in terminal.read(4096)


@no_real_gpu
def test_the_example_pods_worker_gets_what_its_init_container_loaded(daemon, checkpoint):
    pod = yaml.safe_load((ROOT / "examples/names/preload.yaml").read_text())["spec"]
    (init,), (worker,) = pod["initContainers"], pod["containers"]
    assert init["resources"] == worker["resources"]  # Or they would not share tenant and GPU.
    env = {"RDMAREG_DIR": daemon.client_dir, **stand_in("cuda")}
    assert init["command"][0] == "rdmareg" and worker["command"][0] == "python3"
    arguments = [checkpoint.parent if word.startswith(init["volumeMounts"][0]["mountPath"])
                 else word for word in init["command"][1:]]
    assert run_as(None, *COMMAND, *arguments, env=env).returncode == 0
    assert listed(daemon)["llama/8b"]["parts"][0]["kind"] == "gpu"
    done = run_as(None, sys.executable, *worker["command"][1:], env=env)
    assert done.stdout == "attached 1 tensors\n", done.stderr
