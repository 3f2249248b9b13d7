# The guest's first process once the root is in place: it runs the scripts that the host sends.
# channel.rs describes the exchange.
set -eu

/run/lab/busybox --install -s /run/lab/bin
export PATH=/run/lab/bin
cd /run/lab

hostname guest
ip link set lo up
# Nothing loads these on demand without udev: /dev/net/tun appears only once its module is in.
/sbin/modprobe --all tun virtio_net

until [ -e /dev/vport*p1 ] && [ -e /dev/vport*p2 ]; do usleep 10000; done
exec 3<>"$(echo /dev/vport*p1)" 4>"$(echo /dev/vport*p2)"

# A port can be open only once, so scripts write to pipes, where /dev/stderr works as usual.
mkfifo stdout stderr
exec 5<>stdout 6<>stderr
cat stdout >&3 &
cat stderr >&4 &

finish() {
    for pipe in stdout stderr; do printf '\036wgnode-lab-%s %s\n' "$1" "$2" >"$pipe"; done
}

finish booted 0
while read -r marker length <&3; do
    head -c "$length" <&3 >"$marker"
    # In the background, so that a script which hangs does not block the next.
    (
        status=0
        # The shell makes background jobs ignore SIGINT, which their children would inherit.
        PATH=/usr/sbin:/usr/bin:/sbin:/bin /usr/bin/env --default-signal /bin/sh "/run/lab/$marker" \
            </dev/null >&5 2>&6 3>&- 4>&- 5>&- 6>&- || status=$?
        finish "$marker" "$status"
    ) &
done &

# While it waits, the shell also reaps the orphans that the kernel hands to the first process.
wait $!
