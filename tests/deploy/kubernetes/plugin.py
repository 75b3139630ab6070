"""The device plugin under test."""

import signal
import subprocess

from tests.support import DEADLINE, OUT, public_folder, wait_until


class Plugin:
    def __init__(self, daemon, kubelet, config=None, args=(), health_grace="1ms"):
        self._folder = public_folder()
        self.config_path = self._folder / "classes.toml"
        self.state_path = self._folder / "state/state.json"
        self.command = [
            OUT / "bin/rdmareg-device-plugin", f"--runtime-dir={daemon.runtime_dir}",
            f"--kubelet-dir={kubelet.root}", f"--state-dir={self.state_path.parent}",
            "--interval=50ms", f"--health-grace={health_grace}", *args]
        if config is not None:
            self.configure(config)
            self.command.append(f"--config={self.config_path}")
        self.start()

    def configure(self, text):
        """At one stroke, as the kubelet updates a ConfigMap."""
        draft = self._folder / "draft"
        draft.write_text(text)
        draft.rename(self.config_path)

    def start(self):
        with (self._folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log,
                                            stderr=log)

    def stop(self, signum=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(signum)
        return self.process.wait(DEADLINE)

    def log(self):
        return (self._folder / "log").read_text()

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log(), f"{text!r} in the plugin's log")


def tenants(daemon):
    """The declared tenants by name."""
    return {tenant["name"]: tenant for tenant in daemon.json("tenants")["tenants"]
            if tenant["labels"]}
