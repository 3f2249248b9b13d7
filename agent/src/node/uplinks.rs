//! Finds the devices that peers' packets may leave by, and the hooks that each needs.

use std::collections::BTreeSet;

use netlink_packet_route::link::{InfoKind, LinkLayerType};

use super::topology::{Link, Topology};

/// A program, by its name in the object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Program {
    FromPeer,
    ToPeer,
    FromEthernet,
    ToEthernet,
    FromIp,
    ToIp,
}

impl Program {
    pub const ALL: [Self; 6] = [
        Self::FromPeer,
        Self::ToPeer,
        Self::FromEthernet,
        Self::ToEthernet,
        Self::FromIp,
        Self::ToIp,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::FromPeer => "wgn_from_peer",
            Self::ToPeer => "wgn_to_peer",
            Self::FromEthernet => "wgn_from_ether",
            Self::ToEthernet => "wgn_to_ether",
            Self::FromIp => "wgn_from_ip",
            Self::ToIp => "wgn_to_ip",
        }
    }

    pub fn is_ingress(self) -> bool {
        matches!(self, Self::FromPeer | Self::FromEthernet | Self::FromIp)
    }
}

/// Every device with a route, and so pods' devices too. One with an address alone counts as well,
/// so that its programs are in place before its routes come back.
pub fn uplinks(topology: &Topology) -> impl Iterator<Item = &Link> {
    let routed = topology.routes.iter().filter_map(|route| route.link);
    let used: BTreeSet<u32> = routed.chain(topology.addresses.iter().map(|a| a.link)).collect();
    topology.links.iter().filter(move |link| {
        used.contains(&link.index) && !link.is_ours() && link.layer != LinkLayerType::Loopback
    })
}

/// The programs for each uplink, by device index.
pub fn hooks(topology: &Topology) -> BTreeSet<(u32, Program)> {
    let mut hooks = BTreeSet::new();
    for link in uplinks(topology) {
        let (from, to) = match link.layer {
            LinkLayerType::Ether => (Program::FromEthernet, Program::ToEthernet),
            _ => (Program::FromIp, Program::ToIp),
        };
        hooks.insert((link.index, to));
        if link.kind == Some(InfoKind::Bridge) {
            // With br_netfilter, conntrack sees a reply between the port and the bridge. Were it
            // still translated there, it would be judged INVALID, and kube-proxy would drop it.
            let ports = topology.links.iter().filter(|port| port.controller == Some(link.index));
            hooks.extend(ports.map(|port| (port.index, from)));
        } else {
            hooks.insert((link.index, from));
        }
    }
    hooks
}

/// Whether the device can send a packet that has no route attached. IP-in-IP cannot, nor can a
/// tunnel in external mode, so a kind that is not known to stays on the kernel's path.
pub fn takes_redirects(link: &Link) -> bool {
    use InfoKind::{Bond, Bridge, MacVlan, Tun, Veth, Vlan, Vxlan, Wireguard};
    match &link.kind {
        None => link.layer == LinkLayerType::Ether,
        Some(Vxlan) => !link.is_external,
        Some(kind) => matches!(kind, Bond | Bridge | MacVlan | Tun | Veth | Vlan | Wireguard),
    }
}
