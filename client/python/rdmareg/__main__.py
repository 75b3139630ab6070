"""python -m rdmareg COMMAND"""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path

_NCCL_FOLDER = Path(__file__).absolute().with_name("_nccl")


def _nccl_variables() -> dict[str, str]:
    # NCCL takes a path in NCCL_NET_PLUGIN only from 2.21 on, so the loader has to find the file.
    # An empty entry would make it search the working directory too.
    others = [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(":")
              if each not in ("", str(_NCCL_FOLDER))]
    return {"NCCL_NET_PLUGIN": "rdmareg", "NCCL_NET": "rdmareg",
            "LD_LIBRARY_PATH": ":".join([str(_NCCL_FOLDER), *others])}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rdmareg")
    commands = parser.add_subparsers(dest="command", required=True)
    purpose = "print the variables that make NCCL or RCCL use this package's network plugin"
    commands.add_parser("nccl-env", help=purpose, description=purpose,
                        epilog="For example: env $(python -m rdmareg nccl-env) torchrun ...")
    parser.parse_args()
    for name, value in _nccl_variables().items():
        print(f"{name}={shlex.quote(value)}")


if __name__ == "__main__":
    main()
