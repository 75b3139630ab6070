# shellcheck shell=bash
# Builds what the guest boots from, once per user, in $CACHE/guest:
#   VERSION/       Debian's kernel, unpacked: installing it would rewrite the host's boot files
#   VERSION/HASH/  the kit: what is made from that kernel and our sources

# Only the usual series gets the dma-buf addition. Debian 12's own, 6.1, boots with --stock.
USUAL_SERIES=6.12
SERIES=${RDMAREG_KERNEL:-$USUAL_SERIES}
KIT_SOURCES=(tools/guest/{kit.sh,rxe_dmabuf.c,rxe_shim.c})
BOOT_MODULES=(
  virtio_pci virtio_console 9pnet_virtio 9p overlay veth dummy crc32_generic rdma_rxe rdma_ucm
  ib_uverbs
)

# What else the guest can modprobe. Indexing all of Debian's modules would take much longer.
MODULE_TREES=(
  crypto lib drivers/infiniband/{core,sw} drivers/net/{dummy,veth}'.ko*'
  drivers/virtio drivers/char
  fs/{9p,autofs,configfs,'f[su]*',netfs,overlayfs}
  net/{802,9p,bridge,ipv4,ipv6,llc,netfilter,sched}
)

# The release that Debian's metapackage stands for today: it drops the older ones.
newest_release() {
  apt-cache depends "linux-image-$SERIES-amd64" linux-image-amd64 2>/dev/null |
    sed -n "s/^ *Depends: linux-image-\($SERIES\.\)/\1/p" | head -n 1
}

unpack_sources() {
  local package
  [[ $(dpkg-deb -f linux-source-*.deb Version) == "$(dpkg-deb -f linux-kbuild-*.deb Version)" ]] ||
    die "Debian's kernel and its source differ in version; run apt-get update and try again"
  for package in linux-{headers,kbuild}-*.deb; do dpkg-deb -x "$package" kernel; done
  dpkg-deb --fsys-tarfile linux-source-*.deb | tar -xO "./usr/src/linux-source-$SERIES.tar.xz" |
    xz -dT0 | tar -x -C kernel/rxe --strip-components=5 --wildcards '*/infiniband/sw/rxe/*.h'
}

# fetch_kernel SCRATCH: prints the folder of the kernel.
fetch_kernel() (
  cd "$1" || exit
  say "guest 1/3: downloading Linux $SERIES (up to 280 MB, once)"
  download() {
    release=$(newest_release)
    apt-get -q download "linux-image-$release" >&2 || return
    [[ $SERIES == "$USUAL_SERIES" ]] || return 0
    apt-get -q download "linux-headers-$release" \
      "linux-headers-${release%-amd64}-common" "linux-kbuild-${release%-amd64}" \
      "linux-source-$SERIES" >&2
  }
  download || { apt_get update && download; } || die "could not download Linux $SERIES"

  say "guest 2/3: unpacking Linux $release"
  mkdir -p kernel/rxe
  dpkg-deb --fsys-tarfile linux-image-*.deb | tar -x -C kernel --wildcards ./boot \
    "./lib/modules/*/modules.*" "${MODULE_TREES[@]/#/./lib/modules/$release/kernel/}"
  /sbin/depmod -b kernel "$release"
  [[ $SERIES != "$USUAL_SERIES" ]] || unpack_sources
  mv kernel "$CACHE/guest/$release"
  echo "$CACHE/guest/$release"
)

# build_kit KERNEL SCRATCH: fills SCRATCH/kit.
build_kit() {
  local kernel=$1 scratch=$2 release=${1##*/} module name
  local initrd=$scratch/initrd headers=$kernel/usr/src/linux-headers-$release
  say "guest 3/3: building the dma-buf addition and the initial file system"
  mkdir -p "$scratch"/{kit,module} "$initrd"/{bin,modules,job}

  if [[ $SERIES == "$USUAL_SERIES" ]]; then
    cp tools/guest/rxe_dmabuf.c "$kernel"/rxe/*.h "$scratch/module"
    echo 'obj-m := rxe_dmabuf.o' >"$scratch/module/Kbuild"
    make -s -C "$headers" -f "${headers%-amd64}-common/Makefile" M="$scratch/module" \
      CONFIG_DEBUG_INFO_BTF_MODULES= modules >&2
    cp "$scratch/module/rxe_dmabuf.ko" "$initrd"
    clang -O2 -Wall -Werror -shared -fPIC tools/guest/rxe_shim.c -o "$initrd/rxe_shim.so"
  fi

  cp /bin/busybox "$initrd/bin"
  {
    echo '#!/bin/busybox sh'
    echo '/bin/busybox --install -s /bin'
    /sbin/modprobe -C /dev/null -d "$kernel" -S "$release" --show-depends -a "${BOOT_MODULES[@]}" |
      awk '$1 == "insmod" && !seen[$2]++ { print $2 }' | while read -r module; do
      name=modules/$(basename "$module" .xz)
      xz -dcf "$module" >"$initrd/$name"
      echo "insmod /$name"
    done
    echo 'mount -t 9p -o trans=virtio job /job && exec sh /job/init.sh'
  } >"$initrd/init"
  chmod +x "$initrd/init"
  (cd "$initrd" && find . | cpio --quiet -o -H newc -R 0:0) >"$scratch/kit/initrd"
  ln -s "../boot/vmlinuz-$release" "$scratch/kit/vmlinuz"
  ln -s "../lib/modules/$release" "$scratch/kit/modules"
}

# Prints the folder of the kit, after building it if need be.
guest_kit() (
  shopt -s inherit_errexit
  set -e
  [[ $(uname -m) == x86_64 ]] || die "the guest runs the host's programs, and is set up for x86-64"
  mkdir -p "$CACHE/guest"
  exec 9>"$CACHE/guest/lock"
  flock -n 9 || { say "waiting for another process to build the guest" && flock 9; }
  scratch=$(mktemp -d "$CACHE/guest/scratch.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT

  kernel=$(find "$CACHE/guest" -maxdepth 1 -name "$SERIES.*" | sort -V | tail -n 1)
  [[ $kernel ]] || kernel=$(fetch_kernel "$scratch")
  kit=$kernel/$(cat "${KIT_SOURCES[@]}" | sha256sum | cut -c -16)
  if [[ ! -d $kit ]]; then
    build_kit "$kernel" "$scratch"
    mv "$scratch/kit" "$kit"
  fi
  echo "$kit"
)
