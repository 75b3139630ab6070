# shellcheck shell=bash
#> vm [--no-build] [--stock | --systemd] [--memory SIZE] [--share DIR]... COMMAND...
#>     Builds, then runs COMMAND as root in a guest with Soft-RoCE (rxe0), from the checkout.
#>     What it writes is lost, except below a shared DIR. --stock leaves out dma-buf support;
#>     --systemd boots with systemd as PID 1. RDMAREG_KERNEL=6.1 boots that kernel, with --stock.
if [[ ${1-} == --no-build ]]; then shift; else build_tree out; fi
need build vm
# shellcheck source=tools/guest/kit.sh
source tools/guest/kit.sh
kit=$(guest_kit)
exec "$PYTHON" tools/guest/boot.py "$kit" "$@"
