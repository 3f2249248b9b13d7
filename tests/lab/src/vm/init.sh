#!/busybox sh
# The guest's first process. It makes the host's files the root, under an overlay that keeps every
# write in the guest's memory. If it fails, the kernel panics and the emulator exits.
set -eu

/busybox mkdir -p /bin /proc /host /changes /merged
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin

while read -r module; do insmod "/$module"; done </modules-order

mount -t virtiofs -o ro host /host
mount -t tmpfs -o size=75% changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work root /merged

cd /merged
# A guest with another processor has programs of its own.
if [ -e /programs-path ]; then mount -o bind "/merged$(cat /programs-path)" usr; fi
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 run run
mount -t devtmpfs dev dev
mkdir -p dev/pts dev/shm run/lab/bin
mount -t devpts -o ptmxmode=666 devpts dev/pts
mount -t tmpfs shm dev/shm
ln -s /proc/self/fd dev/fd
ln -s /proc/self/fd/0 dev/stdin
ln -s /proc/self/fd/1 dev/stdout
ln -s /proc/self/fd/2 dev/stderr

# With the modules in their usual place, the kernel loads them on demand through the host's modprobe.
modules="lib/modules/$(uname -r)"
mkdir -p "$modules"
mount -o bind "/host$(cat /modules-path)" "$modules"

cp /busybox /serve run/lab
exec switch_root /merged /run/lab/busybox sh /run/lab/serve
