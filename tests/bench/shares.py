"""How tenants share a NIC. Each function returns one row's unit and its two lists of figures."""

import contextlib
import os
import statistics
import time

import rdmareg

from tests.support import MACHINE, Daemon, Process

ROUNDS, MIB = 5, 1 << 20
# Soft-RoCE is about a hundred times slower than `soft`, and the guest has little memory.
LARGEST, LIMIT = (1024 * MIB, 1e9) if MACHINE == "host" else (128 * MIB, 2e6)

# Keeps 32 operations in flight. Python cannot post small messages fast enough to fill a NIC, so
# those go as lists of pages that are not adjacent.
HOG = """
    import threading
    client = rdmareg.connect(directory, timeout=600)
    a, b = (client.endpoint(send_entries=32768, ack_timeout_us=4_000_000) for _ in range(2))
    a.connect(b.address), b.connect(a.address)
    offsets = range(0, 1024 * size, 2 * size) if size <= 4096 else [0]
    length = offsets[-1] + size
    source, target = client.allocate(length), client.allocate(length, "w")
    pages = [rdmareg.Pages(source, target.remote(), list(offsets), list(offsets), size)]

    def run():
        for _ in range(32):
            a.write_pages(pages)
        while True:
            for _ in a.queue.wait(600):
                a.write_pages(pages)

    threading.Thread(target=run, daemon=True).start()
"""


@contextlib.contextmanager
def host(red="", **options):
    """Yields a daemon with the tenants red and blue, and a function that starts a busy client."""
    config = f"[tenants.blue]\ndirectory = true\n[tenants.red]\ndirectory = true\n{red}"
    with Daemon(config, **options) as daemon, contextlib.ExitStack() as stack:
        def hog(tenant, size):
            stack.enter_context(Process()).run(
                HOG, directory=str(daemon.runtime_dir / "tenants" / tenant), size=size)

        yield daemon, hog


def rates(daemon):
    """Red's and blue's MB/s, in each of several rounds."""
    def sample():
        time.sleep(1 if MACHINE == "host" else 3)
        start = time.monotonic()
        blue, red = (t["counters"]["transferred_bytes"] for t in daemon.json("tenants")["tenants"])
        return (start + time.monotonic()) / 2, red, blue

    samples = [sample() for _ in range(ROUNDS + 1)]
    return [[(b[i] - a[i]) / (b[0] - a[0]) / 1e6 for a, b in zip(samples, samples[1:])]
            for i in (1, 2)]


def larger_first(*figures):
    """So that a ratio is as far above 1 as the two are apart."""
    return "MB/s", *sorted(figures, key=statistics.median, reverse=True)


def by_weight(red_size, blue_size, blue_clients):
    with host("weight = 2") as (daemon, hog):
        hog("red", red_size)
        for _ in range(blue_clients):
            hog("blue", blue_size)
        red, blue = rates(daemon)
    return larger_first([rate / 2 for rate in red], blue)


def limit():
    with host(f"limits.bandwidth = {LIMIT:.0f}") as (daemon, hog):
        hog("red", MIB)
        return larger_first(rates(daemon)[0], [LIMIT / 1e6])


def connected(client, device=None):
    a, b = client.endpoint(device), client.endpoint(device)
    a.connect(b.address)
    b.connect(a.address)
    return a, b


def latency():
    def tail():
        times = []
        for _ in range(400):
            time.sleep(0.001)
            start = time.perf_counter()
            a.write(word, remote).wait()
            times.append((time.perf_counter() - start) * 1e6)
        return statistics.quantiles(times, n=100)[-1]

    with host() as (daemon, hog), rdmareg.connect(daemon.runtime_dir / "tenants/red") as client:
        a, _ = connected(client)
        word = client.allocate(8, "w")
        remote = word.remote()
        quiet = [tail() for _ in range(ROUNDS)]
        hog("blue", LARGEST)
        return "us", [tail() for _ in range(ROUNDS)], quiet


def nics():
    """One process moves 1 GiB in slices of 1 MiB, over four NICs and over one."""
    def speed(count):
        start = time.perf_counter()
        writes = [pairs[i % count][0].write((source, i * MIB, MIB), remotes[i % count], i * MIB)
                  for i in range(LARGEST // MIB)]
        for write in writes:
            write.wait()
        return LARGEST / (time.perf_counter() - start) / 1e6

    names = [f"soft{i}" for i in range(4)]
    with Daemon(devices=["soft"] * 4) as daemon, rdmareg.connect(daemon.client_dir) as client:
        pairs = [connected(client, name) for name in names]
        source, target = (client.allocate(LARGEST, access, devices=names) for access in ("", "w"))
        source.memory[-8:] = os.urandom(8)
        remotes = [target.remote(name) for name in names]
        speed(4), speed(1)  # The daemon's mappings are cold.
        four, one = zip(*((speed(4), speed(1)) for _ in range(ROUNDS)))
        assert target.memory[-8:] == source.memory[-8:]
    return "MB/s", four, one


# With their targets. A row whose name ends in _rxe runs in the guest.
ROWS = {"share_clients": (lambda: by_weight(MIB, MIB, 16), 1.1),
        "share_sizes": (lambda: by_weight(4096, LARGEST, 1), 1.1),
        "share_limit": (limit, 1.05),
        "share_tail": (latency, 5)}
ROWS |= {f"{name}_rxe": row for name, row in ROWS.items()} | {"four_nics": (nics, -3)}


def row(name):
    unit, ours, peer = ROWS[name][0]()
    return {"id": name, "unit": unit, "ours": ours, "peer": peer}
