"""Real NCCL jobs on one GPU. Each rank poses as a host of its own, so all bytes use the network."""

import importlib.util
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import DEADLINE, ROOT, public_folder, public_out, wait_until

RANK_PROGRAM = Path(__file__).with_name("torch_rank.py")
TRAINING = ROOT / "examples/nccl/train.py"
SOCKETS = {"NCCL_NET_PLUGIN": "none", "NCCL_NET": "Socket"}


def why_not():
    """What this host lacks for running a job, or None."""
    if not os.path.exists("/dev/nvidiactl"):
        return "this host has no NVIDIA GPU"
    return None if importlib.util.find_spec("torch") else "PyTorch is not installed"


def through(daemon, version=10):
    """The variables with which a job uses the plugin."""
    folder, name = ("lib", "rdmareg") if version == 10 else ("test", "rdmareg-v8")
    return {"NCCL_NET_PLUGIN": name, "NCCL_NET": "rdmareg", "RDMAREG_DIR": daemon.client_dir,
            "LD_LIBRARY_PATH": f"{public_out() / folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"}


def _drop_privileges():
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(1000)
        os.setuid(1000)


class Job:
    """Its ranks run as a user with no locked memory. Leaving the `with` block kills them."""

    def __init__(self, ranks, program, *arguments, env, torchrun=False):
        folder = public_folder()
        folder.chmod(0o777)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [shutil.copy(program, folder), *map(str, arguments)]
        self._logs = [folder / f"{rank}.log" for rank in range(ranks)]
        self.processes = []
        for rank, path in enumerate(self._logs):
            variables = {
                **os.environ, "HOME": folder, "USER": "rank", "NCCL_SOCKET_IFNAME": "lo",
                "NCCL_HOSTID": f"host{rank}", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port,
                "RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "OMP_NUM_THREADS": 1, **env}
            launcher = ["-m", "torch.distributed.run", f"--nnodes={ranks}", f"--node-rank={rank}",
                        f"--master-port={port}"] if torchrun else []
            with path.open("w") as log:
                self.processes.append(subprocess.Popen(
                    [sys.executable, *launcher, *command], cwd=folder, stdin=subprocess.PIPE,
                    stdout=log, stderr=log, preexec_fn=_drop_privileges, start_new_session=True,
                    env={name: str(value) for name, value in variables.items()}))

    def logs(self):
        return [path.read_text(errors="replace") for path in self._logs]

    def tails(self):
        return "\n\n".join(log[-6000:] for log in self.logs())

    def wait_for(self, text):
        def printed():
            assert all(process.poll() is None for process in self.processes), self.tails()
            return all(text in log for log in self.logs())

        wait_until(printed, self.tails)

    def wait(self):
        """Returns the ranks' exit statuses."""
        wait_until(lambda: all(each.poll() is not None for each in self.processes), self.tails)
        return [process.returncode for process in self.processes]

    def finish(self):
        """Checks that every rank succeeds, and returns what they printed."""
        assert not any(self.wait()), self.tails()
        return self.logs()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.stdin.close()
            process.wait(DEADLINE)
