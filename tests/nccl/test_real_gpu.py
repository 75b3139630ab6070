"""Unmodified torch.distributed on a real GPU, with the daemon on `soft`. Run tests/gpu/run."""

import functools
import re

import pytest

from tests.nccl.job import RANK_PROGRAM, SOCKETS, TRAINING, Job, through, why_not
from tests.nccl.support import each_version

pytestmark = pytest.mark.skipif(why_not() is not None, reason=str(why_not()))

each_size = pytest.mark.parametrize("ranks", [2, 4], ids=["two", "four"])
VERBOSE = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET,TUNING"}
# After an error, PyTorch by default waits a minute for the ranks to write their traces.
PROMPT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 500}


def check_used_the_plugin(logs, version):
    for log in logs:
        assert f"Loaded net plugin rdmareg (v{version})" in log
        assert set(re.findall(r"\] via (\w+/\w+)", log)) == {"NET/rdmareg"}


@each_version
@each_size
@pytest.mark.parametrize("protocol", ["Simple", "LL", "LL128"])
def test_collectives_give_the_right_results(daemon, version, ranks, protocol):
    env = {**through(daemon, version), **VERBOSE, "NCCL_PROTO": protocol}
    with Job(ranks, RANK_PROGRAM, "collectives", env=env) as job:
        logs = job.finish()
    assert all("all results are right" in log for log in logs)
    check_used_the_plugin(logs, version)
    assert set(re.findall(r"-> Algo \w+ proto (\w+)", logs[0])) == {protocol.upper()}


def train(ranks, env):
    # The order of a sum must not depend on the speed that each network reports.
    alike = {"NCCL_ALGO": "Ring", "NCCL_PROTO": "Simple", "NCCL_MIN_NCHANNELS": 2,
             "NCCL_MAX_NCHANNELS": 2}
    with Job(ranks, TRAINING, env={**env, **alike, **VERBOSE}, torchrun=True) as job:
        logs = job.finish()
    return logs, [list(map(float, re.findall(r"step \d+ loss ([\d.e-]+)", log))) for log in logs]


@functools.cache
def losses_over_sockets(ranks):
    logs, losses = train(ranks, SOCKETS)
    assert "via NET/Socket" in logs[0]
    return losses


@each_version
@each_size
def test_training_gives_the_same_losses_as_over_sockets(daemon, version, ranks):
    logs, losses = train(ranks, through(daemon, version))
    check_used_the_plugin(logs, version)
    print("first and last loss:", losses[0][0], losses[0][-1])
    assert all(len(each) == 50 and each[-1] < each[0] / 2 for each in losses)
    assert losses == losses_over_sockets(ranks)


@each_version
def test_the_daemons_death_ends_the_job_with_its_cause(daemon, version):
    with Job(2, RANK_PROGRAM, "reduce_for_ever", env={**through(daemon, version), **PROMPT}) as job:
        job.wait_for("reduced")
        assert "NCCL send to" in daemon.ctl("endpoints").stdout
        daemon.kill()
        assert all(job.wait())
        for log in job.logs():
            cause = re.search(r"NET/rdmareg: .*\[unavailable\]", log)
            assert cause, log
            print(cause[0])


def test_a_job_can_end_all_its_communicators_and_make_more(daemon):
    with Job(2, RANK_PROGRAM, "start_again", env={**through(daemon), **VERBOSE}) as job:
        logs = job.finish()
    assert all("all results are right" in log for log in logs)
    check_used_the_plugin(logs, 10)


def test_without_a_daemon_the_job_says_so_and_does_not_start(daemon):
    daemon.stop()
    with Job(2, RANK_PROGRAM, "collectives", env=through(daemon)) as job:
        assert job.wait() == [1, 1], job.tails()  # An exception, and no crash.
        assert all(re.search("NET/rdmareg: .*rdmaregd", log) for log in job.logs()), job.tails()


@each_version
def test_nccls_own_dma_bufs_are_registered_although_soft_cannot_move_them(start_daemon, version):
    daemon = start_daemon(devices=["soft:gpudirect=1"])
    env = {**through(daemon, version), **VERBOSE, **PROMPT, "NCCL_NET_GDR_LEVEL": "SYS",
           "NCCL_RUNTIME_CONNECT": 0}
    with Job(2, RANK_PROGRAM, "reduce_on_request", env=env) as job:
        job.wait_for("connected\n")
        assert all("/GDRDMA" in log for log in job.logs())
        regions = [each for each in daemon.json("regions")["regions"] if each["kind"] == "dmabuf"]
        print(len(regions), "dma-bufs, of", sorted({each["bytes"] for each in regions}), "bytes")
        assert {(holder["pid"], holder["label"]) for each in regions for holder in each["holders"]
                } == {(process.pid, "NCCL GPU buffer") for process in job.processes}

        for process in job.processes:
            process.stdin.close()
        assert all(job.wait())
        print(*re.findall("NET/rdmareg: cannot.*", "".join(job.logs()))[:2], sep="\n")
        assert all("NET/rdmareg: cannot" in log for log in job.logs()), job.tails()
