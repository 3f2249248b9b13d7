//! Every destination for which the kernel would deliver a peer's packet to this node itself.
//!
//! The kernel decides that by routes, not by addresses. Each address, of any scope, has a route of
//! type `local`, and so do prefixes that no device has.

use ipnetwork::IpNetwork;
use wgnode_core::desired::DEVICE_PREFIX;
use wgnode_core::pool::{covers, overlaps};

use super::topology::{LOCAL_TABLE, MAIN_TABLE, Rule, Topology};

/// A routing table's number, and a prefix.
type InTable = (u32, IpNetwork);

/// A rule for a mark is left out: transparent proxies send marked packets to a table with
/// `local default`, and closing that would close everything.
pub fn of(topology: &Topology) -> Vec<IpNetwork> {
    let ours = topology.links.iter().filter(|link| link.is_ours());
    let peers: Vec<IpNetwork> = ours
        .flat_map(|link| topology.routes_on(link.index))
        .map(|route| route.destination)
        .collect();
    let lookup = |rule: &Rule| {
        Some((rule.table, rule.destinations(&peers, |name| name.starts_with(DEVICE_PREFIX))?))
    };
    let lookups: Vec<_> = topology.rules.iter().filter_map(lookup).collect();
    // An address that is still tentative has no route yet.
    let addresses = topology.addresses.iter().map(|address| address.subnet.ip().into());
    reachable(&topology.local_routes, &lookups).chain(addresses).collect()
}

/// The parts of the local `routes` for which some rule looks into their table. The tables `local`
/// and `main` always count, since a kernel without policy routing lists no rules.
fn reachable(routes: &[InTable], lookups: &[InTable]) -> impl Iterator<Item = IpNetwork> {
    routes.iter().flat_map(move |&(table, route)| {
        let is_standard = [LOCAL_TABLE, MAIN_TABLE].contains(&table);
        let matching =
            lookups.iter().filter(move |(other, to)| *other == table && overlaps(route, *to));
        let parts = matching.map(move |(_, to)| if covers(*to, route) { route } else { *to });
        parts.filter(move |_| !is_standard).chain(is_standard.then_some(route))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{prefix, route, tunnel};

    #[test]
    fn a_local_default_in_another_table_closes_only_what_a_rule_sends_there_for_peers() {
        let (all, to) = (Rule::to_table(100, prefix("0.0.0.0/0")), prefix("203.0.113.0/24"));
        for (rule, closed) in [
            (all.clone(), Some("0.0.0.0/0")),
            (Rule { to, ..all.clone() }, Some("203.0.113.0/24")),
            (Rule { to, from: prefix("10.8.0.0/24"), ..all.clone() }, Some("203.0.113.0/24")),
            (Rule { from: prefix("10.9.0.0/24"), ..all.clone() }, None),
            (Rule { needs_mark: true, ..all.clone() }, None),
            (Rule { input: Some("lo".to_owned()), ..all.clone() }, None),
        ] {
            let topology = Topology {
                links: vec![tunnel(3)],
                routes: vec![route(3, "10.8.0.0/24")],
                local_routes: vec![(255, prefix("192.0.2.1")), (100, prefix("0.0.0.0/0"))],
                rules: vec![rule.clone()],
                ..Topology::default()
            };
            let expected: Vec<_> = ["192.0.2.1"].into_iter().chain(closed).map(prefix).collect();
            assert_eq!(of(&topology), expected, "{rule:?}");
        }
    }
}
