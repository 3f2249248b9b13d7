//! Splits lists of rules by destination, and then by protocol and port, into parts that each get one
//! verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use ipnetwork::IpNetwork;

use super::prefixes::{aggregate, subtract};
use super::rules::{Protocol, Rule};
use crate::pool::covers;

/// The addresses whose longest match among the rules' prefixes is `prefix`.
pub struct Destination {
    pub prefix: IpNetwork,
    /// The index of the next shorter prefix that covers this one.
    pub parent: Option<usize>,
    /// For each list, the rules that apply here, in order and without their prefixes.
    pub applying: Vec<Vec<Rule>>,
}

/// Both default routes and every prefix of a rule, each after those that cover it.
pub fn destinations(lists: &[&[Rule]]) -> Vec<Destination> {
    let key = |prefix: IpNetwork| (prefix.network(), prefix.prefix());
    let everything = [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()];
    let mut own: BTreeMap<_, Vec<(usize, usize)>> =
        everything.map(|address| ((address, 0), Vec::new())).into();
    for (list, rules) in lists.iter().enumerate() {
        for (place, rule) in rules.iter().enumerate() {
            let keys = rule.to.map_or(everything.map(|all| (all, 0)).to_vec(), |to| vec![key(to)]);
            keys.into_iter().for_each(|key| own.entry(key).or_default().push((list, place)));
        }
    }

    // Two prefixes either nest or are disjoint, so in this order those that cover one are a stack.
    let mut all: Vec<Destination> = Vec::new();
    let mut covering: Vec<(usize, Vec<(usize, usize)>)> = Vec::new();
    for ((address, length), mut places) in own {
        let Ok(prefix) = IpNetwork::new(address, length) else { continue };
        while covering.pop_if(|(index, _)| !covers(all[*index].prefix, prefix)).is_some() {}
        let parent = covering.last();
        places.extend(parent.into_iter().flat_map(|(_, inherited)| inherited));
        places.sort_unstable();
        let mut applying = vec![Vec::new(); lists.len()];
        for &(list, place) in &places {
            applying[list].push(Rule { to: None, ..lists[list][place].clone() });
        }
        all.push(Destination { prefix, parent: parent.map(|(index, _)| *index), applying });
        covering.push((all.len() - 1, places));
    }
    all
}

/// A protocol, or `None` for all others; and for TCP and UDP a range of ports.
pub type Class = (Option<Protocol>, Option<RangeInclusive<u16>>);

/// Classes of packets that no rule tells apart. Together they are all packets.
pub fn classes(lists: &[Vec<Rule>]) -> Vec<Class> {
    let mut edges = BTreeSet::from([0, 1 << 16]);
    for ports in lists.iter().flatten().filter_map(|rule| rule.ports.as_ref()) {
        edges.extend([u32::from(*ports.start()), u32::from(*ports.end()) + 1]);
    }
    let ranges = edges.iter().zip(edges.iter().skip(1));
    let with_ports = [Protocol::Tcp, Protocol::Udp].into_iter().flat_map(|protocol| {
        (ranges.clone())
            .map(move |(start, end)| (Some(protocol), Some(*start as u16..=(end - 1) as u16)))
    });
    [(None, None), (Some(Protocol::Icmp), None)].into_iter().chain(with_ports).collect()
}

/// Whether each of the lists, which all apply to the destination, accepts the class.
pub fn accepts(lists: &[Vec<Rule>], (protocol, ports): &Class) -> bool {
    let port = ports.as_ref().map(RangeInclusive::start);
    let matches = |rule: &&Rule| {
        (rule.protocol.is_none() || rule.protocol == *protocol)
            && rule.ports.as_ref().is_none_or(|ports| port.is_some_and(|port| ports.contains(port)))
    };
    lists.iter().all(|rules| rules.iter().find(matches).is_some_and(|rule| rule.accept))
}

/// The addresses at which each of the `lists` accepts some packet. A family whose default route is
/// among them is given whole.
pub fn accepted_prefixes(lists: &[Vec<Rule>]) -> Vec<IpNetwork> {
    let all = destinations(&lists.iter().map(Vec::as_slice).collect::<Vec<_>>());
    let mut inner = vec![Vec::new(); all.len()];
    for Destination { prefix, parent, .. } in &all {
        if let Some(parent) = parent.filter(|parent| all[*parent].prefix.prefix() > 0) {
            inner[parent].push(*prefix);
        }
    }
    let is_open = |lists| classes(lists).iter().any(|class| accepts(lists, class));
    let open = all.iter().zip(inner).filter(|(destination, _)| is_open(&destination.applying));
    aggregate(open.flat_map(|(destination, inner)| subtract(destination.prefix, &inner)))
}
