"""A trainer sends each step's weights to rollout workers, which pass them on to others.

Run one of these on each host, with the same secret in the file that RDMAREG_SECRET_FILE names:

    python rl_update.py --listen 0.0.0.0:7000                           # The trainer.
    python rl_update.py --listen 0.0.0.0:7000 --parent trainer:7000     # A worker.
    python rl_update.py --listen 0.0.0.0:7000 --parent worker-1:7000    # A worker below that one.

The arrays could as well be PyTorch tensors on a GPU. Their addresses never change, so a worker's
CUDA graphs stay valid.
"""

from __future__ import annotations

import argparse
import contextlib
import math
import signal
import sys
import threading
import time
from typing import Any

import numpy
import rdmareg

NAME = "policy"


def train(client: rdmareg.Client, steps: int) -> None:
    weights = {f"layers.{i}": numpy.zeros((256, 256), numpy.float32) for i in range(4)}
    policy = client.publish(NAME, weights, metadata=b"0", replace=True)
    for step in range(1, steps + 1):
        time.sleep(0.05)  # The optimiser works on weights of its own, and holds no lock.
        for layer in weights.values():
            layer += 1
        with policy.updating(metadata=b"%d" % step):
            for key, layer in weights.items():
                policy[key][:] = layer
    print(f"trained {steps} steps", flush=True)


def pull(parent: rdmareg.Peer, **options: Any) -> int:
    """Returns the version. A pull is stale if the parent's next update has overtaken it."""
    while True:
        try:
            with parent.pull(NAME, wait=math.inf, **options) as pulled:
                return pulled.version
        except rdmareg.Error as error:
            if error.reason not in ("stale", "peer"):
                raise


def follow(parent: rdmareg.Peer, version: int) -> None:
    try:
        while True:
            version = pull(parent, into=NAME, seen=version)
    except rdmareg.Error as error:
        print(f"no more weights will come: {error}", file=sys.stderr)


def roll_out(client: rdmareg.Client, parent: rdmareg.Peer, steps: int) -> None:
    version = pull(parent, replace=True)
    policy = client.attach(NAME)
    threading.Thread(target=follow, args=(parent, version), daemon=True).start()
    step = version = 0
    while step < steps:
        client.wait_for_version(NAME, seen=version)
        try:
            with policy.reading() as lock:
                version, step = lock.version, int(lock.metadata)
                mean = numpy.mean([layer.mean() for layer in policy.values()])
            print(f"step {step}: the mean weight is {mean:g}", flush=True)
        except rdmareg.Error as error:
            if error.reason != "stale":  # A pull broke off, and the next will make it whole.
                raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__,
                                     formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", default="127.0.0.1:0", help="where workers can pull from")
    parser.add_argument("--parent", help="the host and port to pull from; the trainer has none")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    with rdmareg.connect() as client, contextlib.suppress(KeyboardInterrupt):
        server = client.listen(arguments.listen)
        server.offer_names(NAME)
        print(f"listening on {server.address}", flush=True)
        if arguments.parent:
            roll_out(client, client.dial(arguments.parent), arguments.steps)
        else:
            train(client, arguments.steps)
        signal.pause()  # Others may still be pulling.


if __name__ == "__main__":
    main()
