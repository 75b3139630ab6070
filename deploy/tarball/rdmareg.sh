#!/bin/sh
# The command that pip installs with the wheel.
root=$(dirname "$(readlink -f "$0")")/..
PYTHONPATH="$root/python${PYTHONPATH:+:$PYTHONPATH}" exec python3 -m rdmareg "$@"
