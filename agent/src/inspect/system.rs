//! Describes the machine for `wgnode bundle`. Only the files listed here are read, so that no secret
//! can get into a bug report.

use std::collections::BTreeMap;

use crate::node::topology::Topology;

const SYSCTLS: [&str; 9] = [
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
    "net/ipv4/conf/all/rp_filter",
    "net/ipv4/ip_local_port_range",
    "net/netfilter/nf_conntrack_count",
    "net/netfilter/nf_conntrack_max",
    "net/netfilter/nf_conntrack_tcp_be_liberal",
    "net/bridge/bridge-nf-call-iptables",
    "net/core/bpf_jit_enable",
];
/// Counters in `/proc/net`.
const NET_FILES: [&str; 4] = ["dev", "snmp", "snmp6", "netstat"];

pub(super) fn kernel_release() -> String {
    nix::sys::utsname::uname()
        .map(|name| name.release().to_string_lossy().into_owned())
        .unwrap_or_default()
}

/// `key` is a path under `/proc/sys`.
pub(super) fn sysctl(key: &str) -> Option<String> {
    Some(std::fs::read_to_string(format!("/proc/sys/{key}")).ok()?.trim().to_owned())
}

/// Returns the contents of the bundle's files, by file name.
pub fn describe(topology: &Topology, log: Option<String>) -> BTreeMap<String, String> {
    fn lines<T: std::fmt::Debug>(items: &[T]) -> String {
        items.iter().map(|item| format!("{item:?}\n")).collect()
    }
    let sysctls = SYSCTLS.iter().filter_map(|key| Some(format!("{key} = {}\n", sysctl(key)?)));
    let files = NET_FILES.iter().filter_map(|name| {
        Some((format!("net-{name}"), std::fs::read_to_string(format!("/proc/net/{name}")).ok()?))
    });
    let own = [
        ("versions", format!("wgnode {}\nLinux {}\n", env!("CARGO_PKG_VERSION"), kernel_release())),
        ("sysctls", sysctls.collect()),
        ("links", lines(&topology.links)),
        ("addresses", lines(&topology.addresses)),
        ("routes", lines(&topology.routes)),
    ];
    let all = own
        .into_iter()
        .chain(log.map(|log| ("log", log)))
        .map(|(name, text)| (name.to_owned(), text));
    all.chain(files).map(|(name, text)| (name + ".txt", text)).collect()
}
