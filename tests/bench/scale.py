"""How the daemon's memory and speed change with its load. Each function yields rows."""

import contextlib
import os
import re
import statistics
import time
from pathlib import Path

import rdmareg

from tests.support import PAGE, Daemon, Process, memfd

ROOMY = "[defaults]\nlimits = { clients = 2000, connections = 2000 }\n"


def row(name, unit, ours, peer):
    return {"id": name, "unit": unit, "ours": ours, "peer": peer}


def resident(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) << 10


def cpu_seconds(daemon):
    return sum(int((task / "schedstat").read_text().split()[0])
               for task in Path(f"/proc/{daemon.pid}/task").iterdir()) / 1e9


@contextlib.contextmanager
def loaded(clients, regions):
    """Yields a daemon's first client, and the memory that the load cost the daemon."""
    with Daemon(ROOMY) as daemon, contextlib.ExitStack() as stack:
        def connect():
            return stack.enter_context(rdmareg.connect(daemon.client_dir))

        first, fd = connect(), memfd(PAGE + 8 * regions)
        stack.callback(os.close, fd)
        first.register_fd(fd, 0, 8).release()
        before = resident(daemon)
        for _ in range(clients - 1):
            connect().describe()
        leases = first.register([rdmareg.FdRange(fd, 8 * i, 8) for i in range(regions)], "w")
        yield first, resident(daemon) - before
        first.close()
        del leases


def cycle(client):
    """Microseconds to register a new region and release it."""
    times, fd = [], memfd(PAGE)
    for _ in range(500):
        start = time.perf_counter()
        client.register_fd(fd, 0, PAGE, "w").release()
        times.append((time.perf_counter() - start) * 1e6)
    os.close(fd)
    return statistics.median(times)


def growth(noun, small, large, count, most):
    with loaded(*small) as (few, _), loaded(*large) as (many, cost):
        ours, peer = zip(*((cycle(many), cycle(few)) for _ in range(7)))
    yield row(f"{noun}_memory", "KiB", [cost / count / 1024], [most])
    yield row(f"{noun}_scale", "us", ours, peer)


def regions():
    return growth("region", (1, 10_000), (1, 100_000), 100_000, most=1)


def clients():
    return growth("client", (100, 0), (1000, 0), 999, most=128)


def idle():
    with Daemon() as daemon, rdmareg.connect(daemon.client_dir) as client, client.endpoint():
        time.sleep(3)  # Its workers end.
        before = cpu_seconds(daemon)
        time.sleep(5)
        yield row("idle_cpu", "ms/s", [max(0, cpu_seconds(daemon) - before) * 1e3 / 5], [1])
        yield row("idle_memory", "MiB", [resident(daemon) / 2**20], [40])


def killed():
    times = []
    with Daemon() as daemon, rdmareg.connect(daemon.client_dir) as observer:
        for _ in range(5):
            with Process(env={"RDMAREG_DIR": daemon.client_dir}) as victim:
                victim.run("""
                    client, fd = rdmareg.connect(), memfd(1000 * PAGE)
                    held = [client.register_fd(fd, i * PAGE, PAGE, "w") for i in range(1000)]
                """)
                assert observer.quota()["regions"].used == 1000
                start = time.perf_counter()
            while observer.quota()["regions"].used:
                pass
            times.append((time.perf_counter() - start) * 1e3)
    yield row("killed", "ms", times, [1000])
