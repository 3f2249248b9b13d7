//! Checks that need no running wgnode.

use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::path::Path;

use aya::util::KernelVersion;
use wgnode_abi::flow::PORTS;
use wgnode_core::guard::conflict;
use wgnode_core::pool::Family;
use wgnode_core::settings::{DEFAULT_POOL, DEFAULT_PORT};

use super::Checks;
use crate::inspect::system::{kernel_release, sysctl};
use crate::node::topology::Topology;
use crate::node::{self, OVERHEAD, datapath, firewall, forwarding, uplinks};

pub(super) fn check(topology: &Topology, checks: &mut Checks) {
    let release = kernel_release();
    match KernelVersion::current().is_ok_and(|found| found < KernelVersion::new(6, 1, 0)) {
        true => checks.broken(
            "kernel",
            format!("Linux {release} is older than 6.1"),
            "use a newer kernel",
        ),
        false => checks.ok("kernel", format!("Linux {release}")),
    }
    reverse_path(topology, checks);

    let range = sysctl("net/ipv4/ip_local_port_range").unwrap_or_default();
    let (first, last) = (PORTS.start, PORTS.end - 1);
    match range.split_whitespace().filter_map(|port| port.parse().ok()).collect::<Vec<u16>>()[..] {
        [low, high] if low <= last && high >= first => checks.warning(
            "nat-ports",
            format!("the node's own ports, {low} to {high}, overlap the NAT's, {first} to {last}, so its connections take room in the NAT's table"),
            "sysctl -w net.ipv4.ip_local_port_range='32768 60999'",
        ),
        _ => checks.ok("nat-ports", format!("the node leaves ports {first} to {last} to the NAT")),
    }

    let number =
        |name: &str| sysctl(&format!("net/netfilter/nf_conntrack_{name}"))?.parse::<u64>().ok();
    if let Some((count, most)) = number("count")
        .zip(number("max"))
        .filter(|(count, most)| *most > 0 && 10 * count >= 9 * most)
    {
        let fix = format!("sysctl -w net.netfilter.nf_conntrack_max={}", 4 * most);
        checks.broken("conntrack", format!("conntrack holds {count} of {most} entries, and drops new connections when it is full"), fix);
    }

    for (device, cni) in [("cilium_host", "Cilium"), ("bpfin.cali", "Calico's eBPF mode")] {
        if topology.link_named(device).is_some() {
            let cause = format!(
                "{cni} runs here; it is untested, and may send packets past wgnode's programs"
            );
            checks.warning(
                "cni",
                cause,
                "try a peer against a pod and a Service before you rely on this node",
            );
        }
    }
    checks.or_ok("cni", "no eBPF CNI");
}

/// Strict filtering is harmless where every way back is the way in, so only drops count against it.
fn reverse_path(topology: &Topology, checks: &mut Checks) {
    let mode =
        |device: &str| sysctl(&format!("net/ipv4/conf/{device}/rp_filter")).unwrap_or_default();
    let strict = uplinks::uplinks(topology).find(|link| mode("all").max(mode(&link.name)) == "1");
    let statistics = fs::read_to_string("/proc/net/netstat").unwrap_or_default();
    let mut rows =
        statistics.lines().filter(|line| line.starts_with("TcpExt:")).map(str::split_whitespace);
    let dropped = rows.next().zip(rows.next()).and_then(|(names, counts)| {
        names.zip(counts).find(|(name, _)| *name == "IPReversePathFilter")
    });
    match strict.zip(dropped.filter(|(_, count)| *count != "0")) {
        Some((link, (_, count))) => checks.warning(
            "rp-filter",
            format!("rp_filter is strict on {}, and the node has dropped {count} packets that came by another way than their replies would take, which may be clients' or servers'", link.name),
            "sysctl -w net.ipv4.conf.all.rp_filter=2",
        ),
        None => checks.ok("rp-filter", "it has dropped nothing"),
    }
}

/// What a running wgnode would report by itself, for a network with the default settings.
pub(super) fn before_install(topology: &Topology, checks: &mut Checks) {
    let modules = Path::new("/lib/modules").join(kernel_release());
    let lists = |file: &str| {
        fs::read_to_string(modules.join(file)).is_ok_and(|all| all.contains("/wireguard.ko"))
    };
    if Path::new("/sys/module/wireguard").exists()
        || lists("modules.dep")
        || lists("modules.builtin")
    {
        checks.ok("wireguard", "the kernel has it");
    } else if Path::new("/dev/net/tun").exists() {
        checks.ok("wireguard", "the kernel has none, so the slower userspace device will serve");
    } else {
        checks.broken(
            "wireguard",
            "there is neither the kernel's WireGuard nor /dev/net/tun",
            "modprobe wireguard",
        );
    }

    if node::require_privileges().is_err() {
        checks.warning("bpf", "only root can check eBPF and the firewall", "run this with sudo");
    } else {
        match datapath::probe() {
            Ok(()) => checks.ok("bpf", "the kernel loads tc programs"),
            Err(error) => checks.broken(
                "bpf",
                format!("the kernel refuses a tc program: {error}"),
                "allow bpf(), and use a kernel with CONFIG_NET_CLS_BPF",
            ),
        }
        for blocker in firewall::forwarding_blockers() {
            checks.broken("firewall", blocker.forwarding_cause(), blocker.forwarding_fix());
        }
        port_in_firewall(DEFAULT_PORT, checks);
        checks.or_ok("firewall", "nothing drops peers' packets by default");
    }

    match forwarding::is_enabled(Family::V4) {
        Ok(true) => checks.ok("forwarding", "on"),
        Ok(false) => checks.ok("forwarding", "off; wgnode will turn it on"),
        Err(error) => checks.broken("forwarding", format!("{error:#}"), "mount /proc"),
    }
    let is_served = topology.links.iter().any(|link| link.is_ours());
    match UdpSocket::bind((Ipv4Addr::UNSPECIFIED, DEFAULT_PORT)) {
        Err(error) if error.kind() == ErrorKind::AddrInUse && !is_served => {
            checks.warning(
                "listen-port",
                format!("UDP port {DEFAULT_PORT} is in use"),
                "free it, or set spec.agentListenPort",
            );
        }
        _ => checks.ok("listen-port", format!("nothing else has UDP port {DEFAULT_PORT}")),
    }
    let clash = DEFAULT_POOL
        .parse()
        .ok()
        .and_then(|pool| conflict(pool, &super::gateway::others(topology)));
    match clash {
        Some(cause) => {
            checks.warning("routes", format!("the default pool {cause}"), "set spec.peerCIDR")
        }
        None => checks.ok("routes", format!("the default pool {DEFAULT_POOL} is free")),
    }
    mtu(None, topology, checks);
}

pub(super) fn port_in_firewall(port: u16, checks: &mut Checks) {
    for blocker in firewall::port_blockers(port).iter().filter(|blocker| blocker.covers(Family::V4))
    {
        let cause = format!(
            "the firewall's chain {} in table {} drops by default, and no rule names UDP port {port}",
            blocker.chain, blocker.table
        );
        checks.warning("firewall", cause, blocker.port_fix(port));
    }
}

pub(super) fn mtu(asked: Option<u16>, topology: &Topology, checks: &mut Checks) {
    /// What wg-quick picks on an ordinary link.
    const CLIENT_DEFAULT: u16 = 1420;
    let (room, wanted) = (node::uplink_mtu(topology), u32::from(asked.unwrap_or(CLIENT_DEFAULT)));
    match wanted + OVERHEAD[0] > room {
        true => checks.warning(
            "mtu",
            format!("clients use an MTU of {wanted}, which with WireGuard's {} bytes does not fit the uplink's {room}", OVERHEAD[0]),
            format!("set spec.mtu to \"{}\", and hand out the configs again", room.saturating_sub(OVERHEAD[1])),
        ),
        false => checks.ok("mtu", format!("{wanted} fits the uplink's {room}")),
    }
}
