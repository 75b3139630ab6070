"""A tenant for each job that systemd or Slurm starts."""

import contextlib
import re
import subprocess
import sys

import pytest

from tests.jobs import slurm
from tests.support import ROOT, public_out, wait_until

pytestmark = [pytest.mark.systemd, pytest.mark.slow]

NOBODY = 65534
JOB = """
import os, rdmareg, sys
client = rdmareg.connect()
seen = len(client.names())
client.create("weights", 4096).commit()
print(os.getuid(), seen, client.describe().tenant, flush=True)
sys.stdin.read()
"""


def check_two_jobs(daemon, launcher, name):
    """`launcher` runs a command as a job of NOBODY, and `name` matches its tenant's."""
    def owners():
        return {info["tenant"] for info in daemon.json("names")["names"]}

    command = [*launcher, "env", f"RDMAREG_DIR={daemon.client_dir}",
               f"PYTHONPATH={public_out()}/python", sys.executable, "-c", JOB]
    jobs = {}
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            job = stack.enter_context(subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/"))
            uid, seen, tenant = job.stdout.readline().split()
            assert (int(uid), int(seen)) == (NOBODY, 0) and re.fullmatch(name, tenant)
            jobs[tenant] = job
        assert len(owners()) == 2

        while jobs:
            jobs.popitem()[1].stdin.close()
            wait_until(lambda: owners() == set(jobs), "the job's name to end")
    daemon.wait_for(tenants=0, bytes=0)


def test_systemd_scopes(start_daemon):
    daemon = start_daemon('tenants.scope.cgroups = "/jobs.slice/*.scope"')
    check_two_jobs(daemon, ["systemd-run", "--scope", "--slice=jobs", f"--uid={NOBODY}"],
                   r"scope/run-\w+\.scope#\d+")


@pytest.mark.slurm
def test_slurm_jobs_under_the_manuals_configuration(start_daemon):
    if not slurm.UNPACKED.exists():
        pytest.skip("the guest cannot fetch Slurm; run this test through ./dev test")
    manual = (ROOT / "docs/slurm.md").read_text()
    daemon = start_daemon(re.search(r"(?s)```toml\n(.*?)```", manual)[1])
    with slurm.cluster():
        as_nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        check_two_jobs(daemon, [*as_nobody, "srun", "--unbuffered", "--immediate=100"],
                       r"slurm/job_\d+#\d+")
