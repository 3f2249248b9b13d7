//! The source address that the kernel would give the node's own packet on each route, which is the
//! one that a peer's flow on that route is masqueraded to.
//!
//! The programs know a packet's network, uplink and destination, but not its route. So the tables
//! that the network's packets look into are merged, for each uplink, into one set of prefixes.

mod select;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use wgnode_core::pool::{Family, canonical, covers, overlaps};

use self::select::Selector;
use super::topology::{Link, MAIN_TABLE, Route, Topology};

/// One look into a routing table.
#[derive(Clone, Copy, PartialEq)]
struct Lookup {
    table: u32,
    to: Option<IpNetwork>,
    suppresses_up_to: Option<u8>,
}

/// The prefixes for which the source on `uplink` differs from that of the next shorter prefix, or
/// else from `usual`. The packets come from `sources`, through the device `tunnel`. The unspecified
/// address means that they keep their own.
pub fn exceptions(
    topology: &Topology,
    (tunnel, sources): (&str, &[IpNetwork]),
    uplink: &Link,
    usual: IpAddr,
) -> HashMap<IpNetwork, IpAddr> {
    let family = Family::of(usual);
    let mut routes: HashMap<(u32, IpNetwork), &Route> = HashMap::new();
    for route in topology
        .routes_on(uplink.index)
        .filter(|route| Family::of(route.destination.ip()) == family)
    {
        let best = routes.entry((route.table, route.destination)).or_insert(route);
        if route.metric < best.metric {
            *best = route;
        }
    }
    let tables = routes.keys().map(|(table, _)| *table).collect();
    let mut lookups = lookups(topology, family, tunnel, sources, tables);
    // A node may have a rule and an uplink for each pod, and each rule concerns only one of them.
    lookups.retain(|Lookup { table, to, .. }| {
        routes.keys().any(|route| route.0 == *table && to.is_none_or(|to| overlaps(to, route.1)))
    });
    let selector = Selector::new(topology, uplink, family);

    // Between these prefixes, neither the route nor the choice among its addresses changes.
    let boundaries: BTreeSet<(u8, IpNetwork)> = (routes.keys().map(|(_, prefix)| *prefix))
        .chain(lookups.iter().filter_map(|lookup| lookup.to))
        .chain(selector.boundaries())
        .map(|prefix| (prefix.prefix(), prefix))
        .collect();
    let lengths: BTreeSet<u8> = boundaries.iter().map(|(length, _)| *length).collect();
    let covering = |prefix: IpNetwork| {
        let shorter = lengths.range(..=prefix.prefix()).rev();
        shorter.filter_map(move |length| IpNetwork::new(prefix.ip(), *length).ok().map(canonical))
    };
    let mut found = HashMap::new();
    for (_, prefix) in &boundaries {
        let mut applying =
            lookups.iter().filter(|lookup| lookup.to.is_none_or(|to| covers(to, *prefix)));
        let route = applying.find_map(|lookup| {
            let route = covering(*prefix).find_map(|other| routes.get(&(lookup.table, other)))?;
            Some(route).filter(|route| Some(route.destination.prefix()) > lookup.suppresses_up_to)
        });
        let inherited = covering(*prefix).find_map(|other| found.get(&other)).unwrap_or(&usual);
        let source = route.and_then(|route| selector.select(route, *prefix));
        found.extend(source.filter(|source| source != inherited).map(|source| (*prefix, source)));
    }
    found
}

/// The lookups of the rules that such packets are sure to match, in order. The other `tables` follow,
/// since a packet that has left by one of their routes must have matched some other rule.
fn lookups(
    topology: &Topology,
    family: Family,
    tunnel: &str,
    sources: &[IpNetwork],
    tables: BTreeSet<u32>,
) -> Vec<Lookup> {
    let pool = sources.iter().find(|pool| Family::of(pool.ip()) == family);
    let matched = topology.rules.iter().filter(|rule| rule.family() == family).filter_map(|rule| {
        let to = rule.sure_destinations(*pool?, tunnel)?;
        Some(Lookup { table: rule.table, to: Some(to), suppresses_up_to: rule.suppresses_up_to })
    });
    let others = [MAIN_TABLE].into_iter().chain(tables);
    matched.chain(others.map(|table| Lookup { table, to: None, suppresses_up_to: None })).collect()
}

#[cfg(test)]
mod tests;
