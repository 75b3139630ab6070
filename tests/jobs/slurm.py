"""Debian's Slurm, as a cluster of one node in the guest.

The guest has no network, so `python3 -m tests.jobs.slurm` fetches the packages beforehand; ./dev
test does that. They are only unpacked: installing them would start their services on the host.
"""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from tests.deploy.packages import run
from tests.support import public_folder, wait_until

UNPACKED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rdmareg/slurm")
PACKAGES = ["slurmd", "slurmctld", "slurm-client", "slurm-wlm-basic-plugins", "munge", "libmunge2"]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=guest(127.0.0.1)
SlurmUser=root
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
MessageTimeout=100
MailProg=/bin/true
ProctrackType=proctrack/cgroup
PrologFlags=Contain
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
NodeName=guest NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=guest Default=YES State=UP
"""


def fetch():
    if UNPACKED.exists():
        return
    UNPACKED.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=UNPACKED.parent) as scratch:
        subprocess.run(["apt-get", "-qq", "download", *PACKAGES], cwd=scratch, check=True)
        for package in list(Path(scratch).iterdir()):
            run("dpkg-deb", "--extract", package, Path(scratch, "root"))
        Path(scratch, "root").rename(UNPACKED)


@contextlib.contextmanager
def cluster():
    """Runs it. What this writes to the guest's root is lost with the guest."""
    for part in ("bin", "sbin", "lib"):
        run("cp", "--archive", "--force", UNPACKED / "usr" / part, "/usr")
    for program in Path("/usr/sbin").glob("slurm*-wlm"):  # As update-alternatives would.
        Path(str(program).removesuffix("-wlm")).symlink_to(program)
    folder = public_folder()
    for each in ("/etc/slurm", "/etc/munge", "/run/munge", "/var/lib/munge"):
        os.makedirs(each, exist_ok=True)
    Path("/etc/slurm/slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    Path("/etc/slurm/cgroup.conf").write_text("CgroupPlugin=cgroup/v2\n")
    Path("/etc/munge/munge.key").write_bytes(os.urandom(32))

    units = {"munge": ["munged", "--foreground", "--force"], "slurmctld": ["slurmctld", "-D"],
             "slurmd": ["slurmd", "-D"]}
    try:
        for unit, (program, *arguments) in units.items():
            run("systemd-run", f"--unit={unit}", "--property=Delegate=yes", f"/usr/sbin/{program}",
                *arguments)
            wait_until(Path("/run/munge/munge.socket.2").exists, "munged")
        wait_until(lambda: subprocess.getoutput("sinfo --noheader --format=%T") == "idle",
                   "the node to be idle")
        yield
    finally:
        print(run("journalctl", "--lines=60", *(f"--unit={unit}" for unit in units)))
        subprocess.run(["systemctl", "stop", *units])


if __name__ == "__main__":
    fetch()
