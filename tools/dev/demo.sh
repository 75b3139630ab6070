# shellcheck shell=bash
#> demo [--vm | --soft]
#>     Shows and checks the main job: on a real NIC if there is one, else in the guest. --soft is
#>     the quick way, with no NIC and no bytes on a wire.
demo=("$PYTHON" -B -m tests.demo)
CANNOT_RUN_HERE=3

case $* in
  --soft)
    build_tree out
    exec "${demo[@]}" --soft
    ;;
  --vm) ;;
  '')
    if grep -qs ACTIVE /sys/class/infiniband/*/ports/*/state; then
      build_tree out
      # Root, to start clients as other users.
      as_root env RDMAREG_OUT="$OUT" "${demo[@]}" && exit
      status=$?
      ((status == CANNOT_RUN_HERE)) || exit "$status"
    else
      say "this host has no active RDMA NIC"
    fi
    say "running the demo in a guest with Soft-RoCE"
    ;;
  *) die "usage: ./dev demo [--vm | --soft]" ;;
esac
exec ./dev vm "${demo[@]}"
