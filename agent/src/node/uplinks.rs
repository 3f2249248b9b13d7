//! Finds the uplinks, the devices that peers' packets may leave by, and the programs that each
//! device needs.

use std::collections::{BTreeSet, HashMap};

use aya::programs::TcAttachType;
use netlink_packet_route::link::{InfoKind, LinkLayerType};
use wgnode_abi::{Address, Uplink};
use wgnode_core::pool::{Family, is_single_address};

use super::topology::{Link, Topology};

/// One of the tc programs in the eBPF object.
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

    pub fn direction(self) -> TcAttachType {
        if self.is_ingress() { TcAttachType::Ingress } else { TcAttachType::Egress }
    }
}

/// Every device with a route, but those that [`is_left_to_the_cni`] selects. A device with only an
/// address counts too, so that its programs are in place before its routes come back.
pub fn uplinks(topology: &Topology) -> impl Iterator<Item = &Link> {
    let routed = topology.routes.iter().filter_map(|route| route.link);
    let used: BTreeSet<u32> = routed.chain(topology.addresses.iter().map(|a| a.link)).collect();
    topology.links.iter().filter(move |link| {
        used.contains(&link.index)
            && !link.is_ours()
            && link.layer != LinkLayerType::Loopback
            && !is_left_to_the_cni(topology, link)
    })
}

/// Whether the device leads only to this node's pods, and must have none of our programs. Those pods
/// see peers' own addresses, and answer by their default route.
///
/// Cilium would take a masqueraded request and its restored reply for two flows. And a clsact qdisc
/// on a pod's veth makes the bandwidth plugin fail, which tcx does not.
pub fn is_left_to_the_cni(topology: &Topology, link: &Link) -> bool {
    let is_veth = |link: &Link| link.kind == Some(InfoKind::Veth);
    let mut routes = topology.routes_on(link.index);
    match link.kind {
        Some(InfoKind::Veth | InfoKind::Netkit) if link.name.starts_with("lxc") => true,
        Some(InfoKind::Veth) if topology.lacks_tcx => {
            routes.all(|route| route.router.is_none() && is_single_address(route.destination))
                && topology
                    .addresses_on(link.index)
                    .all(|address| is_single_address(address.subnet))
        }
        Some(InfoKind::Bridge) if topology.lacks_tcx => {
            let mut ports =
                topology.links.iter().filter(|port| port.controller == Some(link.index));
            routes.all(|route| route.router.is_none()) && ports.all(is_veth)
        }
        _ => false,
    }
}

/// The uplinks with a default route, and the network cards that are their ports. Without its programs on
/// one of these, a gateway is of no use.
pub fn main_devices(topology: &Topology) -> BTreeSet<u32> {
    let routed = Family::ALL.into_iter().filter_map(|family| topology.default_route(family)?.link);
    let mut devices: BTreeSet<_> = routed.collect();
    let is_card = |port: &&Link| {
        port.kind != Some(InfoKind::Veth) && port.controller.is_some_and(|up| devices.contains(&up))
    };
    devices
        .extend(topology.links.iter().filter(is_card).map(|port| port.index).collect::<Vec<_>>());
    devices
}

/// The programs that each device should have, by device index.
pub fn hooks(topology: &Topology) -> BTreeSet<(u32, Program)> {
    let tunnels = topology.links.iter().filter(|link| link.is_ours());
    let mut hooks: BTreeSet<_> = tunnels
        .flat_map(|link| [(link.index, Program::FromPeer), (link.index, Program::ToPeer)])
        .collect();
    // A node that serves no network gets no programs, so its packets cost nothing extra.
    if hooks.is_empty() {
        return hooks;
    }
    for link in uplinks(topology) {
        let (from, to) = match link.layer {
            LinkLayerType::Ether => (Program::FromEthernet, Program::ToEthernet),
            _ => (Program::FromIp, Program::ToIp),
        };
        hooks.insert((link.index, to));
        if link.kind == Some(InfoKind::Bridge) {
            // With br_netfilter, conntrack sees a reply between the port and the bridge. If the
            // masquerade were not undone by then, it would be INVALID, and kube-proxy would drop
            // it.
            let ports = topology.links.iter().filter(|port| port.controller == Some(link.index));
            hooks.extend(ports.map(|port| (port.index, from)));
        } else {
            hooks.insert((link.index, from));
        }
    }
    hooks
}

/// The uplinks map of one family. A device without an address of that family gets the node's main
/// one, and no entry if the node has none.
pub fn entries<A: Address>(topology: &Topology) -> HashMap<u32, Uplink<A>> {
    let family = Family::of(A::default().ip());
    let fallback = topology.main_address(family);
    let entry = |link: &Link| {
        let address = A::from_ip(topology.source_on(link.index, family).or(fallback)?)?;
        let takes_redirects = takes_redirects(link).into();
        Some((link.index, Uplink { address, takes_redirects, mtu: link.mtu }))
    };
    uplinks(topology).filter_map(entry).collect()
}

/// Whether the device can send a packet that has no route attached, as the direct path needs.
/// IP-in-IP and tunnels in external mode cannot, so a kind that is not listed here stays on the
/// kernel's path.
pub fn takes_redirects(link: &Link) -> bool {
    use InfoKind::{Bond, Bridge, MacVlan, Tun, Veth, Vlan, Vxlan, Wireguard};
    match &link.kind {
        None => link.layer == LinkLayerType::Ether,
        Some(Vxlan) => !link.is_external,
        Some(kind) => matches!(kind, Bond | Bridge | MacVlan | Tun | Veth | Vlan | Wireguard),
    }
}

#[cfg(test)]
mod tests {
    use wgnode_abi::{V4, V6};

    use super::Program::{FromEthernet, FromIp, FromPeer, ToEthernet, ToIp, ToPeer};
    use super::*;
    use crate::node::testing::{address, link, route, tunnel, v4};

    /// Loopback, a network card with the default route, our tunnel, and `others`.
    fn node(others: Vec<Link>) -> Topology {
        let loopback = Link { layer: LinkLayerType::Loopback, ..link(1, None) };
        Topology {
            links: [vec![loopback, link(2, None), tunnel(3)], others].concat(),
            addresses: vec![
                address(1, "203.0.113.9/32"),
                address(2, "192.0.2.1/24"),
                address(3, "10.8.0.1/24"),
            ],
            routes: vec![route(2, "0.0.0.0/0")],
            ..Topology::default()
        }
    }

    fn programs_on(topology: &Topology, device: u32) -> Vec<Program> {
        hooks(topology).into_iter().filter(|hook| hook.0 == device).map(|hook| hook.1).collect()
    }

    #[test]
    fn a_device_with_a_route_or_an_address_is_an_uplink_unless_it_is_loopback_or_ours() {
        let mut topology = node(vec![link(4, None), link(5, None), link(6, None)]);
        topology.routes.push(route(4, "10.244.0.2/32"));
        topology.addresses.push(address(5, "198.51.100.1/24"));
        assert!(uplinks(&topology).map(|link| link.index).eq([2, 4, 5]));
    }

    #[test]
    fn each_device_gets_the_programs_for_its_link_layer() {
        let mut topology = node(vec![Link { layer: LinkLayerType::None, ..link(4, None) }]);
        topology.routes.push(route(4, "10.244.1.0/24"));
        assert_eq!(programs_on(&topology, 2), [FromEthernet, ToEthernet]);
        assert_eq!(programs_on(&topology, 3), [FromPeer, ToPeer]);
        assert_eq!(programs_on(&topology, 4), [FromIp, ToIp]);
    }

    #[test]
    fn replies_are_translated_on_a_bridges_ports_but_not_on_a_bonds() {
        for (kind, on_controller, on_port) in [
            (InfoKind::Bridge, vec![ToEthernet], vec![FromEthernet]),
            (InfoKind::Bond, vec![FromEthernet, ToEthernet], vec![]),
        ] {
            let port = Link { controller: Some(4), ..link(5, None) };
            let mut topology = node(vec![link(4, Some(kind)), port]);
            topology.addresses.push(address(4, "10.244.0.1/24"));
            assert_eq!(
                [4, 5].map(|device| programs_on(&topology, device)),
                [on_controller, on_port]
            );
        }
    }

    #[test]
    fn a_default_route_on_a_bridge_needs_its_network_card_and_none_of_its_pods() {
        let port = |index, kind| Link { controller: Some(2), ..link(index, kind) };
        let topology = node(vec![port(4, None), port(5, Some(InfoKind::Veth)), link(6, None)]);
        assert_eq!(main_devices(&topology), [2, 4].into());
    }

    #[test]
    fn a_node_that_serves_no_network_gets_no_programs() {
        let mut topology = node(Vec::new());
        topology.links.retain(|link| !link.is_ours());
        assert_eq!(hooks(&topology), BTreeSet::new());
    }

    #[test]
    fn packets_get_their_uplinks_address_or_else_the_nodes_main_one() {
        let mut topology = node(vec![link(4, None), Link { mtu: 1450, ..link(5, None) }]);
        topology.addresses.push(address(4, "10.244.0.1/24"));
        topology.routes.push(route(5, "10.244.1.0/24"));
        let found = entries::<V4>(&topology);
        assert_eq!(found[&4].address, v4("10.244.0.1"));
        assert_eq!(found[&5], Uplink { address: v4("192.0.2.1"), takes_redirects: 1, mtu: 1450 });
        assert!(entries::<V6>(&topology).is_empty());
    }

    #[test]
    fn only_devices_known_to_send_without_a_route_take_redirects() {
        let vxlan = link(4, Some(InfoKind::Vxlan));
        assert!(takes_redirects(&link(4, None)) && takes_redirects(&vxlan));
        assert!(!takes_redirects(&Link { is_external: true, ..vxlan }));
        assert!(!takes_redirects(&Link { layer: LinkLayerType::Ppp, ..link(4, None) }));
        for kind in [InfoKind::IpIp, InfoKind::Other("new".to_owned())] {
            assert!(!takes_redirects(&link(4, Some(kind))));
        }
    }

    #[test]
    fn ciliums_pod_devices_get_no_programs_and_without_tcx_no_pods_device_does() {
        let veth =
            |index, name: &str| Link { name: name.to_owned(), ..link(index, Some(InfoKind::Veth)) };
        let port = Link { controller: Some(7), ..veth(8, "veth8") };
        let bridge = link(7, Some(InfoKind::Bridge));
        let mut topology =
            node(vec![veth(4, "lxc1"), veth(5, "cali1"), veth(6, "eth1"), bridge, port]);
        let routes =
            [(4, "10.244.0.4"), (5, "10.244.0.5"), (6, "198.51.100.0/24"), (7, "10.245.0.0/24")];
        topology.routes.extend(routes.map(|(link, to)| route(link, to)));
        assert!(uplinks(&topology).map(|link| link.index).eq([2, 5, 6, 7]));
        topology.lacks_tcx = true;
        assert!(uplinks(&topology).map(|link| link.index).eq([2, 6]));
        topology.links.push(Link { controller: Some(7), ..link(9, None) });
        assert!(
            uplinks(&topology).map(|link| link.index).eq([2, 6, 7]),
            "a network card is a port"
        );
    }
}
