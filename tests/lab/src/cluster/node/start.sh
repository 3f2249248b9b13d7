# Turns the guest into a node. Runs there, in the folder that mod.rs prepared.
set -eu
name=$1 address=$2 prefix=$3 gateway=$4

mkdir /run/node
cp -a . /run/node
cd /run/node
export PATH="/run/node/bin:$PATH"

echo "$name" >/proc/sys/kernel/hostname
ip address add "$address/$prefix" dev eth0
ip link set eth0 up
# Connecting to a ClusterIP needs a route before DNAT applies. The next hop forwards nothing.
ip route add default via "$gateway"
# Until kube-proxy has rules for a ClusterIP, packets for it leave by the link that they came from.
# An ICMP redirect would then make their sender bypass the node for five minutes.
for link in all eth0; do echo 0 >"/proc/sys/net/ipv4/conf/$link/send_redirects"; done
modprobe --all br_netfilter nf_conntrack
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables
echo 1 >/proc/sys/net/ipv4/ip_forward

# overlayfs cannot hold the upper layer of another overlay, which containerd puts under /var/lib.
for folder in /var/lib /var/log; do mount -t tmpfs -o mode=755 tmpfs "$folder"; done
mount --make-rshared /

: >exits
start() {
    {
        "$@" &
        echo $! >"$1.pid"
        wait $! || echo "$1 exited with status $?" >>exits
    } >"/var/log/$1.log" 2>&1 &
}

start containerd --config containerd.toml --log-level warn
start kube-proxy --config kube-proxy.json
until [ -S /run/containerd/containerd.sock ]; do
    [ ! -s exits ]
    sleep 0.1
done
for archive in images/*.tar; do ctr --namespace k8s.io images import "$archive"; done
start kubelet --config kubelet.json --kubeconfig kubeconfig \
    --hostname-override "$name" --node-ip "$address"
