# shellcheck shell=bash
#> test [--all] [--config=asan|tsan | --with=asan|tsan | --on=oldest|arm64] [PATH...]
#>     Runs the C++ tests, then the end-to-end tests on the host and in the guest. --config runs
#>     those of the host under a sanitizer instead, and --with does so afterwards; asan includes
#>     UBSan. --on runs them on RHEL 9's glibc and libstdc++, or under qemu-user.
#>     --all adds all of those, the slow tests and a short run of each fuzzer.
#>     tests/frameworks runs under conda-forge's PyTorch and JAX, which micromamba fetches on first
#>     use.
need build test
[[ $* != *--all* && $* != *--config* && $* != *--with* ]] || need sanitize
exec "$PYTHON" tools/run_tests.py "$@"
