"""The daemon under test."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

from .machine import MACHINE, OUT, public_folder
from .waiting import DEADLINE, wait_until

TOTALS = ("clients", "regions", "leases", "bytes")


class Daemon:
    """One rdmaregd with a runtime directory of its own, started and ready.

    `devices` defaults to soft on the host and rxe0 in the guest; () lets the daemon choose.
    `config` is the text of a policy file. `program` is a command that becomes another rdmaregd.
    Leaving a `with` block calls finish().
    """

    def __init__(self, config=None, devices=None, args=(), env=None,
                 program=(OUT / "bin/rdmaregd",), **popen):
        self.folder = public_folder()
        self.runtime_dir = self.folder / "run"
        self.client_dir = self.runtime_dir / "client"
        self.config_path = self.folder / "rdmareg.toml"
        self._log_path = self.folder / "log"
        env = {**os.environ, "LSAN_OPTIONS": "detect_leaks=1", **(env or {})}
        self._popen = {"env": env, **popen}

        self._command = [*program, "--runtime-dir", self.runtime_dir, *args]
        if devices is None:
            devices = ["soft" if MACHINE == "host" else "rxe0"]
        for device in devices:
            self._command += ["--device", device]
        if config is not None:
            self.config_path.write_text(config)
            self._command += ["--config", self.config_path]
        self.start()

    def start(self):
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._popen)
        self.pid = self.process.pid
        try:
            wait_until(self._listening, "the daemon to listen")
            totals = self.totals()
            wait_until(lambda: not self._admin_connections(), "the daemon to close admin.sock")
        except BaseException:
            self.kill()
            raise
        # A client with peers reconnects by itself, and the counts of the earlier run then stand.
        if not totals["clients"]:
            self._starting_totals, self._starting_descriptors = totals, self.descriptors()

    def stop(self, signum=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(signum)
        return self.process.wait(DEADLINE)

    def kill(self):
        self.stop(signal.SIGKILL)

    def restart(self, signum=signal.SIGKILL):
        self.stop(signum)
        self.start()

    def ctl(self, *args, check=True):
        """Runs rdmaregctl against this daemon, and returns the CompletedProcess."""
        done = subprocess.run(
            [OUT / "bin/rdmaregctl", "--runtime-dir", self.runtime_dir, *map(str, args)],
            capture_output=True, text=True, timeout=DEADLINE)
        assert not check or done.returncode == 0, f"rdmaregctl {args}: {done.stderr}"
        return done

    def json(self, *args):
        return json.loads(self.ctl(*args, "--json").stdout)

    def status(self):
        return self.json("status")

    def totals(self):
        status = self.status()
        return {name: status[name] for name in TOTALS}

    def wait_for(self, **expected):
        """Waits until `status` shows these values: wait_for(regions=0, leases=0)."""
        wait_until(lambda: expected.items() <= self.status().items(),
                   lambda: f"{expected} in {self.status()}")

    def descriptors(self):
        return len(self._open_files())

    def threads(self):
        return len(os.listdir(f"/proc/{self.pid}/task"))

    def log(self):
        return self._log_path.read_text(errors="replace")

    def wait_until_idle(self):
        """Waits until the totals and the descriptors are back at their starting counts."""
        self.wait_for(**self._starting_totals)
        wait_until(lambda: self.descriptors() <= self._starting_descriptors,
                   lambda: f"{self._starting_descriptors} descriptors, not {self._open_files()}")

    def finish(self, check=True):
        """Checks that nothing leaked and that SIGTERM ends it cleanly, unless it was stopped."""
        try:
            if check and self.process.returncode is None:
                assert self.process.poll() is None, f"rdmaregd died: {self.process.returncode}"
                self.wait_until_idle()
                assert self.stop() == 0, f"SIGTERM ended rdmaregd with {self.process.returncode}"
        finally:
            self.kill()
            shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, kind, *details):
        self.finish(check=kind is None)

    def _listening(self):
        assert self.process.poll() is None, (
            f"rdmaregd ended with {self.process.returncode}:\n{self.log()}")
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.runtime_dir / "admin.sock")) == 0

    def _open_files(self):
        files = []
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                files.append(os.readlink(link))
        return files

    def _admin_connections(self):
        # An accepted socket is listed under its listener's path, in state 3.
        rows = map(str.split, Path(f"/proc/{self.pid}/net/unix").read_text().splitlines())
        path = str(self.runtime_dir / "admin.sock")
        return [row for row in rows if row[-1] == path and row[5] == "03"]
