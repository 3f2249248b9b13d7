//! Finds the link that a floating address belongs on.

use std::net::IpAddr;

use wgnode_api::Problem;
use wgnode_core::floating::FloatingAddresses;

use crate::node::topology::{Address, Link, MAIN_TABLE, Topology};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Placed {
    pub address: IpAddr,
    pub link: u32,
}

impl From<&Address> for Placed {
    fn from(found: &Address) -> Self {
        Self { address: found.subnet.ip(), link: found.link }
    }
}

/// Puts the address on the link on which the node would look for a neighbour that has it.
pub fn place(topology: &Topology, address: IpAddr) -> Option<Placed> {
    let on_link = topology.routes.iter().filter(|route| {
        route.router.is_none()
            && route.destination.prefix() > 0
            && route.destination.contains(address)
            && route.link.and_then(|index| topology.link(index)).is_some_and(|l| !Link::is_ours(l))
    });
    let best = on_link
        .min_by_key(|route| (route.table != MAIN_TABLE, !route.destination.prefix(), route.metric));
    Some(Placed { address, link: best?.link? })
}

pub fn place_all(
    topology: &Topology,
    floating: &FloatingAddresses,
) -> Result<Vec<Placed>, Problem> {
    let mut all = Vec::new();
    for (field, address) in floating.iter() {
        let cause = || Problem::new(field, format!("{address} is on none of this node's links"));
        all.push(place(topology, address).ok_or_else(cause)?);
    }
    all.sort();
    all.dedup();
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{ip, link, route, tunnel};
    use crate::node::topology::Route;

    #[test]
    fn an_address_goes_on_the_link_with_its_subnet_and_on_no_tunnel_or_default_route() {
        let topology = Topology {
            links: vec![link(2, None), link(3, None), tunnel(4)],
            routes: vec![
                route(2, "0.0.0.0/0"),
                route(2, "192.0.2.0/24"),
                route(3, "192.0.2.128/25"),
                route(4, "10.8.0.0/24"),
                Route { router: Some(ip("192.0.2.1")), ..route(2, "198.51.100.0/24") },
            ],
            ..Topology::default()
        };
        let links = ["192.0.2.7", "192.0.2.200", "10.8.0.9", "198.51.100.7"]
            .map(|text| place(&topology, ip(text)).map(|placed| placed.link));
        assert_eq!(links, [Some(2), Some(3), None, None]);
    }
}
