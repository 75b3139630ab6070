# shellcheck shell=bash
#> bench [--json] [--plot FILE] [ID...]
#>     Measures ours beside each peer, and prints the table of docs/performance.md. Leave the
#>     machine otherwise idle.
need build test
build_tree out
exec "$PYTHON" -m tests.bench "$@"
