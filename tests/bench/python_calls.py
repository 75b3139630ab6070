"""The CPU time of the Python package's calls, beside that of the first release's package.

    ./dev build && /usr/bin/python3 -m tests.bench.python_calls

Both packages use today's library and daemon, so only the Python layer differs. Each figure is the
calling thread's CPU time for one call, in the best of several rounds, and the two sides take turns.
Setting a round up is not timed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

from tests.support import OUT, ROOT, Daemon

RELEASE = "12f93b9"
TARGET = 0.25
CALLS = 1000  # In a round. An endpoint's ring holds this many without waiting.
ROUNDS = 7
TURNS = 3


def cost(call, before=lambda: None, calls=CALLS):
    def one_round():
        before()
        start = time.thread_time()
        for _ in range(calls):
            call()
        return time.thread_time() - start

    return min(one_round() for _ in range(ROUNDS)) / CALLS * 1e6


def measure():
    import numpy

    import rdmareg

    client = rdmareg.connect()
    source, target = client.allocate(4096, "r"), client.allocate(4096, "w")
    view, remote = source.memory, target.remote()
    array = numpy.frombuffer(view, "f4")
    near, far = client.endpoint(), client.endpoint()
    near.connect(far.address)
    far.connect(near.address)
    pages = rdmareg.Pages(source, remote, numpy.arange(1), numpy.arange(1), 8)

    def take_all():
        while near.queue.poll():
            pass

    def finish_writes():
        near.write(None, remote).wait()
        take_all()

    def complete_writes():
        for _ in range(CALLS):
            near.write((source, 0, 8), remote)
        near.write(None, remote).wait()

    return {
        "register and release a memoryview": cost(lambda: client.register(view, "r").release()),
        "register and release an array": cost(lambda: client.register(array, "r").release()),
        "register and drop": cost(lambda: client.register(view, "r")),
        "lease.rkey": cost(lambda: source.rkey),
        "lease.check": cost(source.check),
        "lease.remote": cost(source.remote),
        "lease.sync": cost(source.sync),
        "poll an empty queue": cost(near.queue.poll),
        "post a write": cost(lambda: near.write((source, 0, 8), remote), finish_writes),
        "post pages": cost(lambda: near.write_pages(pages), finish_writes),
        "take a completion": cost(take_all, complete_writes, calls=1),
    }


def measure_with(package, daemon):
    environment = {**os.environ, "PYTHONPATH": f"{package}:{ROOT}", "LD_LIBRARY_PATH": OUT / "lib",
                   "RDMAREG_DIR": daemon.client_dir}
    return json.loads(subprocess.check_output([sys.executable, "-m", __spec__.name, "--measure"],
                                              env=environment))


def main():
    with tempfile.TemporaryDirectory() as earlier, Daemon() as daemon:
        archive = subprocess.check_output(["git", "archive", f"{RELEASE}:client/python"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        turns = [[measure_with(package, daemon) for package in (earlier, OUT / "python")]
                 for _ in range(TURNS)]
    print(f"{'microseconds of CPU':36}{RELEASE:>9}{'now':>9}{'ratio':>7}  target {TARGET}")
    for row in turns[0][0]:
        before, now = (min(turn[side][row] for turn in turns) for side in (0, 1))
        verdict = "met" if now / before <= TARGET else "MISSED"
        print(f"{row:36}{before:9.2f}{now:9.2f}{now / before:7.2f}  {verdict}")


if __name__ == "__main__":
    print(json.dumps(measure())) if sys.argv[1:] == ["--measure"] else main()
