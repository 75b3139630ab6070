"""The benchmark's rows for peers. Each side is a process of its own, as with ucx_perftest."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import rdmareg

from tests.peers.support import MIB, SECRET, Faults, joined
from tests.support import DEADLINE, Daemon, Process, conda, wait_until

ROUNDS = 5
MESSAGE, WINDOW = MIB, 16  # ucx_perftest is given the same.

SERVE = """
    client = rdmareg.connect()
    server = client.listen("127.0.0.1:0", secret=secret)
    server.offer("pool", client.allocate(size), "w")
    server.address
"""


def ucx():
    """The folder of conda-forge's current UCX, or None without micromamba."""
    return conda.environment("ucx", ["ucx"])


@contextlib.contextmanager
def writer(near, far, size=MESSAGE):
    """Yields a function that makes `count` writes and returns their GB/s."""
    with Process(env={"RDMAREG_DIR": far.client_dir}) as target, \
            rdmareg.connect(str(near.client_dir)) as client:
        peer = client.dial(target.run(SERVE, secret=SECRET, size=size), secret=SECRET)
        source, remote = client.allocate(size), peer.lookup("pool")

        def write(count):
            start, writes = time.perf_counter(), []
            for _ in range(count):
                writes.append(peer.write(source, remote))
                if len(writes) == WINDOW:
                    writes.pop(0).wait()
            for each in writes:
                each.wait()
            return count * size / (time.perf_counter() - start) / 1e9

        write(WINDOW)
        yield write


def ucx_perftest(count):
    """Tagged messages, which UCX sends faster over TCP than its puts."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [ucx() / "bin/ucx_perftest", "-p", str(port)]
    env = {**os.environ, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    settings = f"127.0.0.1 -t tag_bw -s {MESSAGE} -O {WINDOW} -w {WINDOW} -n {count} -f -v".split()
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text())
            output = subprocess.check_output(command + settings, env=env, timeout=DEADLINE)
        finally:
            server.kill()
    # The overall bandwidth, in MiB/s.
    return float(output.splitlines()[-1].split(b",")[5]) * MIB / 1e9


def alternate(name, unit, ours, peer):
    figures = [(ours(), peer()) for _ in range(ROUNDS)]
    return {"id": name, "unit": unit, "ours": [row[0] for row in figures],
            "peer": [row[1] for row in figures]}


def peer_tcp():
    with Daemon() as near, Daemon() as far, writer(near, far) as write:
        return alternate("peer_tcp", "GB/s", lambda: write(2000), lambda: ucx_perftest(2000))


def peer_stripe():
    with Daemon(devices=["soft"] * 4) as four, Daemon() as one, \
            writer(four, four, 64 * MIB) as striped, writer(one, one, 64 * MIB) as single:
        return alternate("peer_stripe", "GB/s", lambda: striped(64), lambda: single(64))


def peer_failover():
    """From the event that reports the link's loss to the end of a write that was on that link."""
    milliseconds = []
    with tempfile.TemporaryDirectory() as folder:
        faults = Faults(Path(folder), 2)
        with Daemon(devices=faults.devices) as daemon, joined(daemon, daemon) as pair, \
                rdmareg.connect(str(daemon.client_dir)) as observer:
            _, remote = pair.offer(MIB)
            source = pair.source(bytes(MIB))
            for _ in range(ROUNDS):
                pair.wait_for_rails(4)
                observer.process_events()
                faults.start(0, "link_down")
                reported = None
                while reported is None:
                    write = pair.peer.write(source, remote)
                    while reported is None and not write.done:
                        if any(event.kind == "port_down" for event in observer.process_events()):
                            reported = time.perf_counter()
                write.wait()
                pair.peer.write(source, remote).wait()
                milliseconds.append(1000 * (time.perf_counter() - reported))
                faults.stop(0, "link_down")
    return {"id": "peer_failover", "unit": "ms", "ours": milliseconds, "peer": [100]}
