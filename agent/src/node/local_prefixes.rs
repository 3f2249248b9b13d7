//! Every destination for which the kernel would deliver a peer's packet to this node itself.
//!
//! The kernel decides that by routes, not by addresses. Each address, of any scope, has a route of
//! type `local`, and so do prefixes that no device has.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use ipnetwork::IpNetwork;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::rule::{RuleAttribute, RuleFlags, RuleMessage};
use rtnetlink::{Handle, IpVersion};
use wgnode_core::desired::DEVICE_PREFIX;
use wgnode_core::pool::{covers, overlaps};

use super::topology::Topology;

/// A routing table's number, and a prefix.
type InTable = (u32, IpNetwork);

pub async fn read(handle: &Handle, topology: &Topology) -> Result<Vec<IpNetwork>> {
    let routes = handle.route().get(RouteMessage::default()).execute();
    let routes = routes.try_filter_map(async |route| Ok(local_route(&route)));
    let routes: Vec<InTable> = routes.try_collect().await.context("listing routes")?;

    let ours = topology.links.iter().filter(|link| link.is_ours());
    let peers: Vec<IpNetwork> = ours
        .flat_map(|link| topology.routes_on(link.index))
        .map(|route| route.destination)
        .collect();
    let mut lookups = Vec::new();
    for version in [IpVersion::V4, IpVersion::V6] {
        let rules: Result<Vec<_>, _> = handle.rule().get(version).execute().try_collect().await;
        let rules = rules.context("listing routing rules")?;
        lookups.extend(rules.iter().filter_map(|rule| lookup(rule, &peers)));
    }
    // An address that is still tentative has no route yet.
    let addresses = topology.addresses.iter().map(|address| address.subnet.ip().into());
    Ok(reachable(&routes, &lookups).chain(addresses).collect())
}

/// The parts of the local `routes` for which some rule looks into their table. The tables `local`
/// and `main` always count, since a kernel without policy routing lists no rules.
fn reachable(routes: &[InTable], lookups: &[InTable]) -> impl Iterator<Item = IpNetwork> {
    routes.iter().flat_map(move |&(table, route)| {
        let is_standard =
            [libc::RT_TABLE_LOCAL, libc::RT_TABLE_MAIN].map(u32::from).contains(&table);
        let matching =
            lookups.iter().filter(move |(other, to)| *other == table && overlaps(route, *to));
        let parts = matching.map(move |(_, to)| if covers(*to, route) { route } else { *to });
        parts.filter(move |_| !is_standard).chain(is_standard.then_some(route))
    })
}

fn local_route(RouteMessage { header, attributes, .. }: &RouteMessage) -> Option<InTable> {
    if !matches!(header.kind, RouteType::Local | RouteType::Broadcast | RouteType::Anycast) {
        return None;
    }
    let (mut table, mut base) = (header.table.into(), unspecified(header.address_family)?);
    for attribute in attributes {
        match attribute {
            RouteAttribute::Table(number) => table = *number,
            RouteAttribute::Destination(RouteAddress::Inet(address)) => base = (*address).into(),
            RouteAttribute::Destination(RouteAddress::Inet6(address)) => base = (*address).into(),
            _ => {}
        }
    }
    Some((table, IpNetwork::new(base, header.destination_prefix_length).ok()?))
}

/// The table that a rule selects and the destinations for which it does, unless it cannot match a
/// packet from `peers`. A rule for a mark is left out: transparent proxies send marked packets to a
/// table with `local default`, and closing that would close everything.
fn lookup(
    RuleMessage { header, attributes, .. }: &RuleMessage,
    peers: &[IpNetwork],
) -> Option<InTable> {
    let anywhere = IpNetwork::new(unspecified(header.family)?, 0).ok()?;
    let (mut table, mut to, mut is_for_others, mut is_for_a_mark) =
        (header.table.into(), anywhere, false, false);
    for attribute in attributes {
        match attribute {
            RuleAttribute::Table(number) => table = *number,
            RuleAttribute::Destination(base) => to = IpNetwork::new(*base, header.dst_len).ok()?,
            RuleAttribute::Source(base) => {
                let from = IpNetwork::new(*base, header.src_len).ok()?;
                is_for_others |= !peers.iter().any(|prefix| overlaps(*prefix, from));
            }
            RuleAttribute::Iifname(name) => is_for_others |= !name.starts_with(DEVICE_PREFIX),
            RuleAttribute::Oifname(_) => is_for_others = true,
            RuleAttribute::FwMark(mark) => is_for_a_mark = *mark != 0,
            _ => {}
        }
    }
    match header.flags.contains(RuleFlags::Invert) {
        true => Some((table, anywhere)),
        false => (!is_for_others && !is_for_a_mark).then_some((table, to)),
    }
}

fn unspecified(family: AddressFamily) -> Option<IpAddr> {
    match family {
        AddressFamily::Inet => Some(Ipv4Addr::UNSPECIFIED.into()),
        AddressFamily::Inet6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{ip, prefix};

    #[test]
    fn a_local_default_in_another_table_closes_only_what_a_rule_sends_there_for_peers() {
        let routes = [(255, prefix("192.0.2.1")), (100, prefix("0.0.0.0/0"))];
        let (source, to) = (RuleAttribute::Source, RuleAttribute::Destination(ip("203.0.113.0")));
        for (selectors, closed) in [
            (vec![], Some("0.0.0.0/0")),
            (vec![to.clone()], Some("203.0.113.0/24")),
            (vec![to, source(ip("10.8.0.0"))], Some("203.0.113.0/24")),
            (vec![source(ip("10.9.0.0"))], None),
            (vec![RuleAttribute::FwMark(0x200)], None),
            (vec![RuleAttribute::Iifname("lo".to_owned())], None),
        ] {
            let mut rule = RuleMessage::default();
            (rule.header.family, rule.header.table) = (AddressFamily::Inet, 100);
            (rule.header.src_len, rule.header.dst_len, rule.attributes) = (24, 24, selectors);
            let lookups = Vec::from_iter(lookup(&rule, &[prefix("10.8.0.0/24")]));
            let expected: Vec<_> = ["192.0.2.1"].into_iter().chain(closed).map(prefix).collect();
            assert_eq!(reachable(&routes, &lookups).collect::<Vec<_>>(), expected, "{rule:?}");
        }
    }
}
