# shellcheck shell=bash
#> vm [--stock | --systemd] [--memory SIZE] [--share DIR]... COMMAND...
#>     Builds, then runs COMMAND as root in a guest with Soft-RoCE (rxe0), from the checkout.
#>     What it writes is lost, except below a shared DIR. --stock leaves out dma-buf support;
#>     --systemd boots with systemd as PID 1.
build_tree out
prepare_guest
exec "${GUEST[@]}" "$@"
