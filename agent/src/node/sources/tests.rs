//! The parity tier compares these choices with the kernel's own, on generated nodes.

use super::*;
use crate::node::testing::{address, ip, link, prefix, route};
use crate::node::topology::Rule;

fn node(addresses: &[&str], routes: Vec<Route>) -> Topology {
    let addresses = addresses.iter().map(|text| address(2, text)).collect();
    Topology { links: vec![link(2, None)], addresses, routes, ..Topology::default() }
}

fn via(router: &str, destination: &str) -> Route {
    Route { router: Some(ip(router)), ..route(2, destination) }
}

/// The source that the programs would find for a peer of 10.8.0.0/24.
fn source(topology: &Topology, to: &str) -> String {
    let usual = topology.source_on(2, Family::of(ip(to))).unwrap();
    let all = exceptions(topology, ("wgn0", &[prefix("10.8.0.0/24")]), &topology.links[0], usual);
    let longest = all
        .iter()
        .filter(|(prefix, _)| prefix.contains(ip(to)))
        .max_by_key(|(prefix, _)| prefix.prefix());
    longest.map_or(usual, |(_, source)| *source).to_string()
}

#[test]
fn a_route_has_its_own_source_or_else_the_address_beside_its_router() {
    let named = Route { source: Some(ip("192.0.2.50")), ..via("192.0.2.254", "10.1.1.0/24") };
    let routes = vec![via("192.0.2.254", "0.0.0.0/0"), via("203.0.113.254", "10.0.0.0/8"), named];
    let topology = node(&["192.0.2.1/24", "203.0.113.1/24", "192.0.2.50/32"], routes);
    assert_eq!(
        ["8.8.8.8", "10.2.0.1", "10.1.1.1"].map(|to| source(&topology, to)),
        ["192.0.2.1", "203.0.113.1", "192.0.2.50"]
    );
}

#[test]
fn the_first_table_that_peers_look_into_decides_even_with_a_shorter_prefix() {
    let other = Route { table: 9, ..via("203.0.113.254", "10.0.0.0/8") };
    let mut topology =
        node(&["192.0.2.1/24", "203.0.113.1/24"], vec![via("192.0.2.254", "10.1.0.0/16"), other]);
    let all = Rule::to_table(9, prefix("0.0.0.0/0"));
    for (rule, expected) in [
        (Rule { from: prefix("10.8.0.0/16"), ..all.clone() }, ["203.0.113.1"; 2]),
        (Rule { to: prefix("10.1.2.0/24"), ..all.clone() }, ["192.0.2.1", "203.0.113.1"]),
        (Rule { from: prefix("10.9.0.0/16"), ..all.clone() }, ["192.0.2.1"; 2]),
        (Rule { from: prefix("10.8.0.5/32"), ..all.clone() }, ["192.0.2.1"; 2]),
        (Rule { from: prefix("10.8.0.0/24"), is_inverted: true, ..all.clone() }, ["192.0.2.1"; 2]),
        (Rule { needs_mark: true, is_inverted: true, ..all.clone() }, ["203.0.113.1"; 2]),
        (Rule { suppresses_up_to: Some(8), ..all.clone() }, ["192.0.2.1"; 2]),
        (Rule { input: Some("wgn1".to_owned()), ..all.clone() }, ["192.0.2.1"; 2]),
    ] {
        topology.rules = vec![rule];
        assert_eq!(["10.1.1.1", "10.1.2.1"].map(|to| source(&topology, to)), expected);
        assert_eq!(source(&topology, "10.2.0.1"), "203.0.113.1", "only table 9 leads there");
    }
}

#[test]
fn an_ipv6_source_has_the_destinations_label_and_the_longest_common_prefix() {
    let topology =
        node(&["fd00::1/64", "2001:db8:1::1/64", "2001:db8:8000::1/64"], vec![route(2, "::/0")]);
    assert_eq!(
        ["fd99::9", "2001:db8:2::9", "2001:db8:9000::9", "2a00::9"].map(|to| source(&topology, to)),
        ["fd00::1", "2001:db8:1::1", "2001:db8:8000::1", "2001:db8:1::1"]
    );
}

#[test]
fn with_cilium_the_nodes_own_pods_see_the_peer_and_other_nodes_pods_the_node() {
    let mut topology = node(
        &["10.0.1.7/32"],
        vec![via("10.0.1.7", "10.0.1.0/24"), via("10.0.1.7", "10.0.2.0/24")],
    );
    topology.links[0].name = "cilium_host".to_owned();
    assert_eq!(["10.0.1.9", "10.0.2.9"].map(|to| source(&topology, to)), ["0.0.0.0", "10.0.1.7"]);
}
