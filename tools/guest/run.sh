# shellcheck shell=dash
# Runs the user's command in the guest, with its standard streams on the ports that boot.py serves.
cd /run/guest || exit

port() {
  echo "/dev/$(basename "$(dirname "$(grep -lx "$1" /sys/class/virtio-ports/*/name)")")"
}

# Pipes stand between, since a port can be opened only once and programs reopen /dev/stdout.
mkfifo -m 666 stdout stderr
cat stdout >"$(port stdout)" &
cat stderr >"$(port stderr)" &
exec 3>stdout 4>stderr
printf . >&3 # Tells the host that the boot has succeeded.

ulimit -H -n 524288
# shellcheck disable=SC2002
cat "$(port stdin)" | {
  (exec setsid -w sh command.sh >&3 2>&4 3>&- 4>&-)
  status=$?
  sync
  # Processes left behind may keep the pipes open, so the end is marked in the streams.
  printf '\377%s%03d' "$(cat end)" "$status" | tee /dev/fd/4 >&3
}
exec sleep infinity # The host ends the guest once it has read both marks.
