# shellcheck shell=bash
#> test [--all] [--config=NAME] [PATH...]
#>     Runs the C++ tests, then the end-to-end tests on the host and in the guest. --all adds the
#>     slow ones. --config is Bazel's, and builds into out/NAME.
need build test
exec "$PYTHON" tools/run_tests.py "$@"
