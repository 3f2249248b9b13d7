//! Chooses a tunnel's MTU.

use wgnode_core::desired::Network;
use wgnode_core::pool::Family;

use super::topology::Topology;

/// The bytes that WireGuard adds to a packet: over IPv4, and over IPv6.
pub const OVERHEAD: [u32; 2] = [60, 80];
const ETHERNET_MTU: u32 = 1500;

/// The MTU of the device with the default route.
pub fn uplink_mtu(topology: &Topology) -> u32 {
    let uplink = Family::ALL
        .into_iter()
        .find_map(|family| topology.link(topology.default_route(family)?.link?));
    uplink.map_or(ETHERNET_MTU, |link| link.mtu)
}

/// The spec's MTU, lowered to what fits the main uplink over IPv4. Without one in the spec, the
/// largest that fits over IPv6 too, on a path of at most 1,500 bytes.
pub fn tunnel_mtu(network: &Network, topology: &Topology) -> u32 {
    let room = uplink_mtu(topology);
    let mtu = match network.settings.mtu {
        Some(asked) => u32::from(asked).min(room.saturating_sub(OVERHEAD[0])),
        None => room.min(ETHERNET_MTU).saturating_sub(OVERHEAD[1]),
    };
    // Below 1280 the kernel turns IPv6 off on the device.
    mtu.max(if network.settings.pool(Family::V6).is_some() { 1280 } else { 576 })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{link, network, route};
    use crate::node::topology::Link;

    fn mtu(spec: &str, uplink: u32) -> u32 {
        let links = vec![Link { mtu: uplink, ..link(2, None) }];
        let topology = Topology { links, routes: vec![route(2, "::/0")], ..Topology::default() };
        tunnel_mtu(&network(spec, &[]), &topology)
    }

    #[test]
    fn the_default_fits_the_uplink_over_ipv6_and_ignores_jumbo_frames() {
        assert_eq!([1500, 1450, 9000].map(|uplink| mtu("", uplink)), [1420, 1370, 1420]);
        assert_eq!(tunnel_mtu(&network("", &[]), &Topology::default()), 1420, "no default route");
    }

    #[test]
    fn the_specs_mtu_is_lowered_to_what_fits_the_uplink_over_ipv4() {
        assert_eq!([1500, 9000].map(|uplink| mtu("mtu: '8000'", uplink)), [1440, 8000]);
    }

    #[test]
    fn a_narrow_uplink_does_not_turn_ipv6_off() {
        assert_eq!(
            [mtu("peerCIDRv6: 'fd00:8::/64'", 1300), mtu("", 1300), mtu("", 600)],
            [1280, 1220, 576]
        );
    }
}
