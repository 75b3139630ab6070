#!/usr/bin/env bash
# Prints the folder of Debian 12's libraries for arm64, fetching them the first time.
# Its toolchain/ has the host's tools under their usual names, aimed at arm64.
set -euo pipefail
# shellcheck source=tools/lib.sh
source tools/lib.sh

mapfile -t packages < <(
  packages_of build | grep -- '-dev$' | grep -vx python3-dev
  packages_of arm64-sysroot
)
folder=$CACHE/arm64/$(cat tools/{arm64,sysroot}.sh - <<<"${packages[*]}" | sha256sum | cut -c -16)

mkdir -p "$CACHE/arm64"
exec 9>"$CACHE/arm64/lock"
flock 9
if [[ ! -x $folder/toolchain/clang ]]; then
  say "fetching Debian's packages for arm64, once"
  rm -rf "$folder"
  tools/sysroot.sh arm64 bookworm "$folder" "${packages[@]}"
  mkdir "$folder/toolchain"
  ln -s /usr/bin/aarch64-linux-gnu-objcopy "$folder/toolchain/objcopy"
  printf '#!/bin/bash\nexec /usr/bin/clang --target=aarch64-linux-gnu --sysroot=%q "$@"\n' \
    "$folder" >"$folder/toolchain/clang"
  chmod +x "$folder/toolchain/clang"
fi
echo "$folder"
