"""./dev bench: measures each row, and prints the table."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from tests.support import MACHINE, OUT, Daemon

sys.path.insert(0, str(OUT / "python"))
from tests.bench import plot, python_calls, scale, shares  # noqa: E402
from tests.names import loading_bench  # noqa: E402
from tests.nccl import bench as nccl  # noqa: E402
from tests.peers import bench as peers  # noqa: E402

# The most that ours / peer may be, or with a sign, the least.
HOST = {"hit_1k": 1.0, "hit_middle": 1.0, "hit_1k_2t": 0.25, "hit_100k": 0.5, "miss_one": 1.3,
        "neighbour": 3, "ring": 3, "ring_idle": None, "ring_pages": -0.7}
PYTHON = {"python_hit": 0.25, "python_write": 0.25}
GUEST = {"miss_batch": None, "model": 1.25, "model_whole": 1.25, "write_bw": -0.95,
         "write_lat": 1.3, "write_idle": None, "paged": 1.05}
GPU = {"gpu_hit": 1.5, "gpu_staged": -0.9, "gpu_pages": 2}
# Below 16 MiB there is no target, since the ranks' turns on the one GPU decide the time.
NCCL = {name: 1.0 if size >= 16 else None for name, size in nccl.MEBIBYTES.items()}
MODELS = {"load_file": 0.2, "load_pinned": 1.1, "attach_ipc": 1.0, "restart_warm": None,
          "restart_cold": None}
SCALE = {scale.idle: {"idle_memory": 1, "idle_cpu": 1},
         scale.regions: {"region_memory": 1, "region_scale": 1.2},
         scale.clients: {"client_memory": 1, "client_scale": 1.2},
         scale.killed: {"killed": 1}}
PEERS = {"peer_tcp": -1.0, "peer_stripe": -3, "peer_failover": 1}
SHARES = {name: target for name, (_, target) in shares.ROWS.items()}
TARGETS = {name: target for group in (HOST, PYTHON, GUEST, GPU, NCCL, MODELS, PEERS, SHARES,
                                      *SCALE.values()) for name, target in group.items()}


def rows_of(*command, **env):
    with subprocess.Popen(command, env={**os.environ, **env}, stdout=subprocess.PIPE) as process:
        yield from map(json.loads, process.stdout)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)


def native(*command, **env):
    with Daemon("[tenants.other]\ndirectory = true\n") as daemon:
        yield from rows_of(*command, RDMAREG_DIR=str(daemon.client_dir), **env)


def measure(wanted):
    for name in filter(wanted.__contains__, HOST):
        yield from native(OUT / "test/bench", name)
    yield from (python_calls.row(name) for name in PYTHON if name in wanted)
    if "peer_tcp" in wanted and not peers.ucx():
        print("skipping peer_tcp: UCX is fetched with micromamba", file=sys.stderr)
        wanted = wanted - {"peer_tcp"}
    on_rxe = [name for name in SHARES if name.endswith("_rxe")]
    yield from (getattr(peers, name)() for name in PEERS if name in wanted)
    yield from (shares.row(name) for name in SHARES if name in wanted and name not in on_rxe)
    if in_guest := [name for name in (*GUEST, *on_rxe) if name in wanted]:
        yield from rows_of("./dev", "vm", "--no-build", sys.executable, "-m", "tests.bench",
                           *in_guest)
    if wanted & GPU.keys():
        yield from native(OUT / "test/gpu_bench")
    yield from nccl.rows([name for name in NCCL if name in wanted])
    yield from loading_bench.rows([name for name in MODELS if name in wanted])
    for function, names in SCALE.items():
        if wanted & names.keys():
            yield from function()


def with_spread(figures):
    median = statistics.median(figures)
    if len(figures) == 1:
        return f"{median:.4g}"
    low, _, high = statistics.quantiles(figures)
    return f"{median:.4g} ±{(high - low) / 2:.2g}"


def print_row(row):
    ratio, target = row["ratio"], TARGETS[row["id"]]
    verdict = "none"
    if target is not None:
        met = ratio <= target if target > 0 else ratio >= -target
        verdict = f"{'≤' if target > 0 else '≥'} {abs(target):<5}{'met' if met else 'MISSED'}"
    print(f"{row['id']:18}{with_spread(row['ours']):>15} {with_spread(row['peer']):>16} "
          f"{row['unit']:6}{ratio:7.2f}  {verdict}", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="./dev bench")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--plot", metavar="FILE", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ID")
    options = parser.parse_args()
    if unknown := set(options.rows) - TARGETS.keys():
        parser.error(f"no row {min(unknown)}; the rows are {', '.join(TARGETS)}")

    if MACHINE != "host":
        for name in options.rows:
            if name in SHARES:
                row = shares.row(name)
            else:
                (row,) = native(OUT / "test/bench", name, LD_LIBRARY_PATH=str(OUT / "test/cuda"))
            print(json.dumps(row), flush=True)
        return

    if not options.json:
        print(f"{'ID':18}{'ours':>16}{'peer':>16} {'unit':6}{'ratio':>7}  target")
    medians = {}
    for row in measure(set(options.rows or TARGETS)):
        ours, peer = statistics.median(row["ours"]), statistics.median(row["peer"])
        medians[row["id"]] = {"ours": ours, "peer": peer, "unit": row["unit"]}
        row["ratio"] = ours / peer
        if not options.json:
            print_row(row)
    if options.json:
        print(json.dumps(medians))
    if options.plot:
        compared = {name: (row["ours"] / row["peer"], TARGETS[name])
                    for name, row in medians.items() if TARGETS[name] is not None}
        options.plot.write_text(plot.chart(compared), "utf-8")


main()
