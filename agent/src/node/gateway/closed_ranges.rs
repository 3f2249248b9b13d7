//! The destinations that the install settings close to every peer.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::node::topology::Topology;

/// The `listed` ranges and, with `close_nodes`, the addresses of this node and of the `other_nodes`.
pub fn closed_ranges(
    listed: &[IpNetwork],
    close_nodes: bool,
    topology: &Topology,
    other_nodes: impl Iterator<Item = IpAddr>,
) -> Vec<IpNetwork> {
    // A subnet's broadcast address reaches the node too. A /31 and a /32 have none.
    let own = topology.addresses.iter().flat_map(|address| match address.subnet {
        IpNetwork::V4(subnet) if subnet.prefix() < 31 => {
            vec![subnet.ip().into(), subnet.broadcast().into()]
        }
        subnet => vec![subnet.ip()],
    });
    let nodes = own.chain(other_nodes).filter(|_| close_nodes);
    nodes.map(IpNetwork::from).chain(listed.iter().copied()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{address, ip, prefix};

    #[test]
    fn closing_nodes_adds_their_addresses_and_this_nodes_broadcast_addresses() {
        let subnets = ["192.0.2.1/24", "198.51.100.0/31", "2001:db8::1/64"];
        let addresses = subnets.map(|subnet| address(2, subnet)).into();
        let topology = Topology { addresses, ..Topology::default() };
        let closed = |close_nodes| {
            let others = [ip("192.0.2.7")].into_iter();
            closed_ranges(&[prefix("10.96.0.0/12")], close_nodes, &topology, others)
        };
        assert_eq!(closed(false), [prefix("10.96.0.0/12")]);
        let all = [
            "192.0.2.1",
            "192.0.2.255",
            "198.51.100.0",
            "2001:db8::1",
            "192.0.2.7",
            "10.96.0.0/12",
        ];
        assert_eq!(closed(true), all.map(prefix));
    }
}
