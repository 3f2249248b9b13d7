//! Reads the facts that `doctor` judges.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use aya::util::KernelVersion;
use jiff::Timestamp;
use wgnode_core::pool::Family;
use wgnode_core::settings::DEFAULT_PORT;

use super::facts::{GatewayFacts, MachineFacts, PeerFacts, PreinstallFacts, PrivilegedFacts};
use super::gateway::has_no_client;
use crate::inspect::inspection::Inspection;
use crate::inspect::question::Transport;
use crate::inspect::system::{kernel_release, sysctl};
use crate::inspect::trace::{self, Packet};
use crate::inspect::view::Peer;
use crate::inspect::{drops, flows, services, status};
use crate::node::topology::Topology;
use crate::node::{self, datapath, firewall, forwarding, uplinks};

/// Each Service that a peer's rules name costs two requests to the API server.
const MOST_SERVICES: usize = 16;

pub fn machine(topology: &Topology) -> MachineFacts {
    let rp_filter = |device: &str| {
        Some((
            device.to_owned(),
            sysctl(&format!("net/ipv4/conf/{device}/rp_filter"))?.parse().ok()?,
        ))
    };
    let devices = uplinks::uplinks(topology).map(|link| link.name.as_str()).chain(["all"]);
    let conntrack = |name| sysctl(&format!("net/netfilter/nf_conntrack_{name}"))?.parse().ok();
    let netstat = fs::read_to_string("/proc/net/netstat").unwrap_or_default();
    MachineFacts {
        kernel_release: kernel_release(),
        kernel_version: KernelVersion::current().ok(),
        rp_filter: devices.filter_map(rp_filter).collect(),
        reverse_path_drops: reverse_path_drops(&netstat).unwrap_or(0),
        ephemeral_ports: sysctl("net/ipv4/ip_local_port_range").as_deref().and_then(port_range),
        conntrack: conntrack("count").zip(conntrack("max")),
        aws_snat_exemptions: firewall::compared_in_nat_chains("AWS-SNAT-CHAIN"),
    }
}

/// `/proc/net/netstat` has two lines for each group of counters: their names, then their values.
fn reverse_path_drops(netstat: &str) -> Option<u64> {
    let mut rows =
        netstat.lines().filter(|line| line.starts_with("TcpExt:")).map(str::split_whitespace);
    let (_, count) =
        rows.next()?.zip(rows.next()?).find(|(name, _)| *name == "IPReversePathFilter")?;
    count.parse().ok()
}

fn port_range(text: &str) -> Option<(u16, u16)> {
    let mut ports = text.split_whitespace().map(|port| port.parse().ok());
    ports.next()?.zip(ports.next()?)
}

pub fn preinstall() -> PreinstallFacts {
    let modules = Path::new("/lib/modules").join(kernel_release());
    let lists_wireguard = |file: &str| {
        fs::read_to_string(modules.join(file)).is_ok_and(|all| all.contains("/wireguard.ko"))
    };
    PreinstallFacts {
        has_kernel_wireguard: Path::new("/sys/module/wireguard").exists()
            || lists_wireguard("modules.dep")
            || lists_wireguard("modules.builtin"),
        has_tun: Path::new("/dev/net/tun").exists(),
        privileged: node::require_privileges().is_ok().then(|| PrivilegedFacts {
            bpf: datapath::probe().map_err(|error| error.to_string()),
            forwarding_blockers: firewall::forwarding_blockers(),
            port_blockers: firewall::port_blockers(DEFAULT_PORT),
        }),
        forwarding: forwarding::is_enabled(Family::V4).map_err(|error| format!("{error:#}")),
        is_default_port_in_use: UdpSocket::bind((Ipv4Addr::UNSPECIFIED, DEFAULT_PORT))
            .is_err_and(|error| error.kind() == ErrorKind::AddrInUse),
    }
}

pub async fn gateway(inspection: &Inspection, only: Option<Peer<'_>>) -> Result<GatewayFacts> {
    let status = status::read(inspection, only).await?;
    // A node may have thousands of firewall chains, so they are read only for a port in doubt.
    let port_blockers: BTreeMap<_, _> = (status.networks.iter())
        .filter(|network| has_no_client(network))
        .map(|network| (network.listen_port, firewall::port_blockers(network.listen_port)))
        .collect();
    let is_off =
        |name: &str| sysctl(&format!("net/ipv4/conf/{name}/forwarding")).as_deref() == Some("0");
    let links = inspection.view.topology.links.iter();
    Ok(GatewayFacts {
        status,
        drops: drops::read(inspection, None)?,
        forwarding: (Family::ALL.into_iter())
            .filter(|family| forwarding::is_enabled(*family).unwrap_or(false))
            .collect(),
        links_not_forwarding: links.filter(|link| is_off(&link.name)).map(|l| l.index).collect(),
        port_blockers,
        dns: inspection.resolvers.iter().map(|(id, one)| (id.clone(), one.health())).collect(),
        now: Instant::now(),
    })
}

pub async fn peer(inspection: &Inspection, peer: Peer<'_>) -> Result<PeerFacts> {
    let mut dns_traces = Vec::new();
    for server in peer.entry.iter().flat_map(|member| peer.network.dns_servers(member)) {
        let query = Packet::new(server, 53, Transport::Udp);
        dns_traces.push(trace::run(inspection, peer, query, None).await);
    }
    let mut dead_services = Vec::new();
    let accepted = peer.entry.iter().flat_map(|member| peer.network.named_services(member));
    for (service, _) in accepted.filter(|(_, is_accepted)| *is_accepted).take(MOST_SERVICES) {
        if services::read(inspection, &service).await.is_some_and(|found| !found.has_endpoint) {
            dead_services.push(service);
        }
    }
    Ok(PeerFacts {
        flows: flows::read(inspection, Some(peer))?,
        dns_traces,
        dead_services,
        now: Timestamp::now(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reverse_path_counter_is_found_by_its_column() {
        let netstat = "TcpExt: SyncookiesSent IPReversePathFilter TCPTimeWaitOverflow\n\
                       TcpExt: 1 22 3\nIpExt: InNoRoutes\nIpExt: 4\n";
        assert_eq!(reverse_path_drops(netstat), Some(22));
        assert_eq!(reverse_path_drops("TcpExt: SyncookiesSent\nTcpExt: 1\n"), None);
        assert_eq!(reverse_path_drops(""), None);
    }

    #[test]
    fn a_port_range_is_two_numbers() {
        assert_eq!(port_range("32768\t60999"), Some((32768, 60999)));
        assert_eq!(port_range("32768"), None);
    }
}
