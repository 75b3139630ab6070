# shellcheck shell=dash
# The guest's first process, under BusyBox. It makes the host's files the guest's root, with a
# layer in memory that takes the writes, brings up RDMA, and hands over to run.sh or systemd.
set -eu

# boot.py sets these.
machine='' checkout='' modules=''
# shellcheck source=/dev/null
. /job/settings

mkdir -p /host /layer /new /checkout
# The cache starts empty at each boot, so the guest sees the host's files as they are now.
mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 host /host
mount -t tmpfs -o size=75% layer /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work,redirect_dir=on \
  root /new

mount --bind "/new$checkout" /checkout
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t debugfs debugfs /new/sys/kernel/debug
mount -t devtmpfs dev /new/dev
mount -t tmpfs -o mode=755 run /new/run
mkdir -p /new/dev/pts /new/dev/shm /new/run/guest
mount -t devpts devpts /new/dev/pts
mount -t tmpfs shm /new/dev/shm
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
if [ ! -d "/new$checkout" ]; then # Under /run or /dev/shm.
  mkdir -p "/new$checkout"
  mount --bind /checkout "/new$checkout"
fi

number=0
while read -r folder; do
  mkdir -p "/new$folder"
  mount -t 9p -o trans=virtio,msize=512000 "share$number" "/new$folder"
  number=$((number + 1))
done </job/shares

cp /job/run.sh /job/command.sh /job/end /new/run/guest
mkdir -p /new/usr/lib/modules
ln -sfn "$modules" "/new/usr/lib/modules/$(uname -r)"
hostname guest
echo guest >/new/etc/hostname
printf '127.0.0.1 localhost guest\n::1 localhost\n' >/new/etc/hosts

if [ -e /new/dev/udmabuf ]; then  # Debian's 6.1 has neither source of dma-bufs.
  chmod 666 /new/dev/udmabuf /new/dev/dma_heap/system
  echo 65536 >/new/sys/module/udmabuf/parameters/size_limit_mb
  echo 65536 >/new/sys/module/udmabuf/parameters/list_limit
fi

# Two ends of one cable. Both addresses are the guest's own, so each end has to accept packets
# that come from a local address, and to answer ARP for its own address alone.
echo 1 >/new/proc/sys/net/ipv4/conf/all/accept_local
echo 1 >/new/proc/sys/net/ipv4/conf/all/arp_ignore
echo 0 >/new/proc/sys/net/ipv6/conf/default/accept_dad
chroot /new /usr/bin/ip -batch - <<EOF
link set lo up
link add rdma0 mtu 4200 type veth peer name rdma1 mtu 4200
address add 192.0.2.1/24 dev rdma0
address add 192.0.2.2/24 dev rdma1
link set rdma0 up
link set rdma1 up
EOF
chroot /new /usr/bin/rdma link add rxe0 type rxe netdev rdma0

if [ "$machine" != stock ]; then
  insmod /rxe_dmabuf.ko
  cp /rxe_shim.so /new/usr/lib/rxe_shim.so
  echo /usr/lib/rxe_shim.so >/new/etc/ld.so.preload
fi

[ "$machine" = systemd ] || exec switch_root /new /bin/sh /run/guest/run.sh

# The host's disks, services and container markers are not the guest's.
rm -rf /new/etc/fstab /new/etc/systemd/system/*.wants /new/.dockerenv /new/usr/sbin/policy-rc.d
cp /job/job.service /new/etc/systemd/system
# tmpfiles would empty /tmp, where the checkout may be, and sysctl would undo the settings above.
for unit in tmpfiles-setup sysctl udevd udev-trigger modules-load firstboot binfmt; do
  ln -sf /dev/null "/new/etc/systemd/system/systemd-$unit.service"
done
umount /new/sys/fs/cgroup
exec switch_root /new /lib/systemd/systemd --unit=job.service
