"""The benchmark's rows for all-reduce, through the plugin on `soft` and over NCCL's sockets."""

import json
import re

from tests.nccl.job import RANK_PROGRAM, SOCKETS, Job, through, why_not
from tests.support import Daemon

MEBIBYTES = {"nccl_1m": 1, "nccl_4m": 4, "nccl_16m": 16, "nccl_64m": 64, "nccl_256m": 256,
             "nccl_1g": 1024}


def milliseconds(names, env):
    with Job(2, RANK_PROGRAM, "measure", *map(MEBIBYTES.get, names), env=env) as job:
        return json.loads(re.search("(?m)^milliseconds (.*)", job.finish()[0])[1]).values()


def rows(names):
    """There are none without a GPU."""
    if not names or why_not():
        return
    with Daemon() as daemon:
        both = milliseconds(names, through(daemon)), milliseconds(names, SOCKETS)
    for name, ours, peer in zip(names, *both):
        yield {"id": name, "unit": "ms", "ours": ours, "peer": peer}
