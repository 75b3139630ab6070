"""The `rdmareg` command, which acts on the caller's own tenant and so needs no root."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import select
import shlex
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

from . import __version__
from ._client import connect
from ._errors import Error
from ._names.buffers import NameInfo
from ._names.load import place_named
from ._names.progress import size_text

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _duration(text: str) -> float:
    if text == "forever":
        return math.inf
    if not (found := re.fullmatch(r"\s*(\d+(?:\.\d*)?)\s*([smhd]?)\s*", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time such as 90s, 10m, 2h or 1d")
    return float(found[1]) * _SECONDS[found[2]]


def _duration_text(seconds: float | None) -> str:
    if seconds is None or math.isinf(seconds):
        return "-"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def _finite(seconds: float | None) -> float | None:
    return None if seconds is None or math.isinf(seconds) else seconds


def _record(info: NameInfo) -> dict[str, Any]:
    return {
        "name": info.name,
        "version": info.version,
        "bytes": info.length,
        "parts": [{"kind": p.kind, "gpu": p.gpu, "bytes": p.length} for p in info.parts],
        "state": info.state,
        "access": info.access,
        "leases": info.leases,
        "ttl_seconds": _finite(info.ttl),
        "age_seconds": info.age,
        "expires_in_seconds": _finite(info.expires_in),
        "stored": info.stored,
    }


def _places(info: NameInfo) -> str:
    return ",".join(dict.fromkeys(part.gpu or "host" for part in info.parts))


def _report(options: argparse.Namespace, record: dict[str, Any], text: str) -> None:
    print(json.dumps(record) if options.json else text, flush=True)


def _report_kept(options: argparse.Namespace, info: NameInfo) -> None:
    kept = "until it is removed" if math.isinf(info.ttl) else (
        f"for {_duration_text(info.ttl)} after its last use")
    _report(options, _record(info), f"{info.name} has {size_text(info.length)} in "
            f"{info.parts[0].gpu or 'host memory'}, and is kept {kept}")


def _load(options: argparse.Namespace) -> None:
    with connect() as client, client.load(
        options.name, options.path, to=options.to, framework="bytes", ttl=options.ttl,
        replace=options.replace, wait=options.wait,
    ) as model:
        _report_kept(options, model.info)


def _list(options: argparse.Namespace) -> None:
    with connect() as client:
        names = client.names(options.prefix)
    rows = [("NAME", "STATE", "SIZE", "LEASES", "AGE", "EXPIRES", "MEMORY")]
    rows += [(info.name, info.state, size_text(info.length), str(info.leases),
              _duration_text(info.age), _duration_text(info.expires_in), _places(info))
             for info in names]
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    _report(options, {"names": list(map(_record, names))}, "\n".join(table))


def _remove(options: argparse.Namespace) -> None:
    failures = []
    with connect() as client:
        for name in options.names:
            try:
                client.remove(name)
                _report(options, {"removed": name}, f"removed {name}")
            except Error as error:
                failures.append(error)
    if failures:
        raise Error(failures[0].reason, "\n".join(error.message for error in failures))


def _serve(options: argparse.Namespace) -> None:
    with connect() as client, client.listen(
        options.address, tcp=options.tcp, insecure=options.insecure
    ) as server:
        for pattern in options.patterns or [None]:
            server.offer_names(pattern)
        try:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            _report(options, {"address": server.address}, f"serving on {server.address}")
            while True:
                select.select([client], [], [])
                for event in client.process_events():
                    print(f"rdmareg: {event.kind}: {event.message}", file=sys.stderr)
        except KeyboardInterrupt:
            pass  # This is how a server is meant to end.


def _pull(options: argparse.Namespace) -> None:
    target: dict[str, Any]
    if not options.in_place:
        place = options.to and place_named(options.to)
        target = {"rename": options.rename, "ttl": options.ttl, "replace": options.replace,
                  "to": "host" if options.to and place is None else place}
    elif options.to or options.ttl is not None or options.replace:
        raise Error("invalid", "--in-place keeps the name as it is; drop --to, --ttl and --replace")
    else:
        target = {"into": options.rename or options.name}
    with connect() as client, client.dial(
        options.address, tcp=options.tcp, retry=options.wait or None
    ) as peer, peer.pull(options.name, tensors=options.tensors, wait=options.wait,
                         **target) as lease:
        _report_kept(options, lease.info)


def _print_search_path(variable: str, first: str) -> None:
    folder = str(Path(__file__).absolute().with_name(first))
    # An empty entry would have the working directory searched too.
    others = [each for each in os.environ.get(variable, "").split(":") if each not in ("", folder)]
    print(f"{variable}={shlex.quote(':'.join([folder, *others]))}")


def _nccl_env(options: argparse.Namespace) -> None:
    print("NCCL_NET_PLUGIN=rdmareg\nNCCL_NET=rdmareg")
    # NCCL takes a path in NCCL_NET_PLUGIN only from 2.21 on, so the loader has to find the file.
    _print_search_path("LD_LIBRARY_PATH", "_nccl")


def _mooncake_env(options: argparse.Namespace) -> None:
    _print_search_path("PYTHONPATH", "_mooncake")


def _add_placement(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument("--to", metavar="PLACE",
                         help=f"'host', or a GPU's number or UUID (default: {default})")
    command.add_argument("--ttl", type=_duration, metavar="TIME",
                         help="how long the name outlives its last use (default: 1h)")


def _add_connection(command: argparse.ArgumentParser) -> None:
    command.add_argument("address", metavar="HOST:PORT")
    command.add_argument("--no-tcp", dest="tcp", action="store_false",
                         help="move bytes only by RDMA")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rdmareg", description="Keeps model weights in memory, under names that outlive you.",
        epilog="RDMAREG_DIR is the folder of the daemon's sockets (default: /run/rdmareg/client). "
        "RDMAREG_SECRET_FILE is the file with the secret that serve and pull share.")
    parser.add_argument("--version", action="version", version=f"rdmareg {__version__}")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each result")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add(
        name: str, run: Callable[[argparse.Namespace], None], purpose: str, example: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose,
                                      epilog=f"For example: {example}")
        command.set_defaults(run=run)
        if not name.endswith("-env"):
            command.add_argument("--json", action="store_true", default=argparse.SUPPRESS,
                                 help="print a line of JSON for each result")
        return command

    command = add("load", _load, "read a safetensors checkpoint into a name, unless it is there",
                  "rdmareg load llama/8b /models/llama-8b --to 0")
    command.add_argument("name")
    command.add_argument("path", help="a file, an index of shards, or a folder with either")
    _add_placement(command, "host")
    command.add_argument("--replace", action="store_true",
                         help="take the name even if it was not made by load, or has been updated")
    command.add_argument("--wait", type=_duration, default="1h", metavar="TIME",
                         help="how long to wait for another loader of the name (default: 1h)")

    command = add("list", _list, "show your tenant's names", "rdmareg list llama/")
    command.add_argument("prefix", nargs="?", default="")

    command = add("remove", _remove, "end names; a process that has one attached keeps the memory",
                  "rdmareg remove llama/8b")
    command.add_argument("names", nargs="+", metavar="name")

    command = add("serve", _serve, "let other hosts pull your names, until you stop it",
                  "RDMAREG_SECRET_FILE=secret rdmareg serve 0.0.0.0:7471 'llama/*'")
    _add_connection(command)
    command.add_argument("patterns", nargs="*", default=[], metavar="pattern",
                         help="the names to serve, with * and ? as in a shell (default: all)")
    command.add_argument("--insecure", action="store_true",
                         help="serve other hosts with no secret, so that anyone can read the names")

    command = add("pull", _pull, "copy a name from a host that serves it",
                  "RDMAREG_SECRET_FILE=secret rdmareg pull trainer:7471 llama/8b")
    _add_connection(command)
    command.add_argument("name")
    command.add_argument("--as", dest="rename", metavar="NAME", help="the name of the copy")
    _add_placement(command, "as at the source")
    command.add_argument("--replace", action="store_true", help="replace a copy that exists")
    command.add_argument("--in-place", action="store_true",
                         help="update a copy that exists, under the processes that use it")
    command.add_argument("--tensor", dest="tensors", action="append", metavar="PATTERN",
                         help="pull only the tensors that match; it may be repeated")
    command.add_argument("--wait", type=_duration, default="0", metavar="TIME",
                         help="how long to wait for the server, and then for the name (default: 0)")

    add("nccl-env", _nccl_env,
        "print the variables that make NCCL or RCCL use this package's network plugin",
        "env $(python -m rdmareg nccl-env) torchrun ...")
    add("mooncake-env", _mooncake_env,
        "print the variable that makes `import mooncake.engine` find this package's engine",
        "env $(python -m rdmareg mooncake-env) vllm serve ...")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    # As a container's first process we would otherwise ignore it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    warnings.formatwarning = lambda message, *_: f"rdmareg: {message}\n"
    try:
        options.run(options)
    except Error as error:
        if options.json:
            print(json.dumps({"error": {"reason": error.reason, "message": error.message}}))
        print(f"rdmareg: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 128 + signal.SIGPIPE
    return 0
