//! Describes this node to [`wgnode_core::assemble`].

use std::collections::BTreeSet;

use wgnode_core::alias::Alias;
use wgnode_core::assemble::{DeviceFacts, NodeFacts};
use wgnode_core::desired::DEVICE_PREFIX;
use wgnode_core::pool::Pool;

use super::options::Options;
use super::topology::{Link, Topology};

/// `alias_on` reads a device's alias from the eBPF maps, by the device's index.
pub fn node_facts(
    topology: &Topology,
    options: &Options,
    alias_on: impl Fn(u32) -> Option<Alias>,
) -> NodeFacts {
    // A process that was killed right after it created a device left that device unmarked.
    let is_device = |link: &&Link| link.is_ours() || link.name.starts_with(DEVICE_PREFIX);
    let devices = || topology.links.iter().filter(is_device);
    let indexes: BTreeSet<u32> = devices().map(|link| link.index).collect();
    let facts_of = |link: &Link| DeviceFacts {
        is_ours: link.is_ours(),
        ranges: (topology.addresses_on(link.index))
            .filter_map(|address| Pool::new(address.subnet).ok())
            .collect(),
        routes: topology.routes_on(link.index).map(|route| route.destination).collect(),
        alias: alias_on(link.index),
        reserved: topology.reserved_on(|index| index == Some(link.index)),
    };
    NodeFacts {
        reserved: topology.reserved_on(|index| index.is_none_or(|index| !indexes.contains(&index))),
        devices: devices().map(|link| (link.name.clone(), facts_of(link))).collect(),
        bounds: options.bounds(),
        alias_range: options.alias_range,
        ..NodeFacts::default()
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};
    use wgnode_api::ObjectId;
    use wgnode_core::desired::device_name;
    use wgnode_core::guard::ReservedPrefix;

    use super::super::topology::{Address, Route};
    use super::*;
    use crate::node::testing;

    fn link(index: u32, name: &str, alias: &str) -> Link {
        Link { name: name.to_owned(), alias: alias.to_owned(), ..testing::link(index, None) }
    }

    fn route(destination: &str, link: Option<u32>, router: Option<&str>) -> Route {
        Route { link, router: router.map(testing::ip), ..testing::route(0, destination) }
    }

    fn lines(reserved: &[ReservedPrefix]) -> Vec<String> {
        let line = |ReservedPrefix { prefix, kind, description }: &ReservedPrefix| {
            format!("{prefix} {kind:?}, {description}")
        };
        reserved.iter().map(line).collect()
    }

    #[test]
    fn the_prefixes_of_our_devices_are_kept_apart_from_the_rest_of_the_node() {
        let [vpn, unmarked] = ["vpn", "new"].map(|name| device_name(&ObjectId::new("team", name)));
        let address =
            |link, text: &str| Address { link, subnet: text.parse().unwrap(), is_primary: true };
        let topology = Topology {
            links: vec![
                link(1, "eth0", ""),
                link(2, &vpn, "wgnode:team/vpn"),
                link(3, &unmarked, ""),
            ],
            addresses: vec![address(1, "192.0.2.1/24"), address(2, "250.0.0.1/24")],
            routes: vec![
                route("0.0.0.0/0", Some(1), Some("192.0.2.254")),
                route("192.0.2.0/24", Some(1), None),
                route("10.99.0.0/16", None, None),
                route("172.16.0.0/24", Some(2), None),
            ],
            ..Topology::default()
        };
        let pool = |text: &str| Pool::new(text.parse().unwrap()).unwrap();
        let alias = Alias { pool: pool("10.8.0.0/24"), range: pool("250.0.0.0/24") };
        let flags = ["wgnode", "--allowed-namespaces=team", "--alias-range=240.0.0.0/8"];
        let matches = Options::augment_args(Command::new("wgnode")).get_matches_from(flags);
        let options = Options::from_arg_matches(&matches).unwrap();

        let facts = node_facts(&topology, &options, |index| (index == 2).then_some(alias));
        assert_eq!(
            lines(&facts.reserved),
            [
                "0.0.0.0/0 Route, a route of eth0",
                "192.0.2.254/32 Vital, a router that this node uses",
                "192.0.2.0/24 OnLink, a route of eth0",
                "10.99.0.0/16 Route, a route of this node",
                "192.0.2.1/32 Vital, an address of eth0",
            ]
        );
        let device = &facts.devices[&vpn];
        assert_eq!(
            lines(&device.reserved),
            [
                "172.16.0.0/24 Network, a route of Wireguard team/vpn",
                "250.0.0.1/32 Network, an address of Wireguard team/vpn",
            ]
        );
        assert_eq!((&device.ranges[..], device.alias), (&[alias.range][..], Some(alias)));
        assert_eq!(device.routes, ["172.16.0.0/24".parse().unwrap()].into());
        assert!(device.is_ours && !facts.devices[&unmarked].is_ours);
        assert_eq!(facts.bounds.namespaces, ["team"]);
        assert_eq!(facts.alias_range.to_string(), "240.0.0.0/8");
    }
}
