//! Keeps replies to peers in the tunnel on a node with policy routing.
//!
//! A rule such as the AWS VPC CNI's `from POD lookup 2` sends a pod's packets to a table that lacks
//! the pools. On such a node, and no other, wgnode copies its routes into a table of its own, and adds
//! one rule for that table just before the first rule that would take the replies elsewhere.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{RouteMessage, RouteScope};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{Handle, RouteMessageBuilder};
use wgnode_core::pool::{Family, covers, overlaps};

use super::topology::{DEFAULT_TABLE, LOCAL_TABLE, MAIN_TABLE, Rule, Topology};

/// "wgn" in ASCII.
const TABLE: u32 = 0x77_676e;

/// A device's index, and a prefix that is routed to it.
type OwnRoute = (u32, IpNetwork);

/// With no routes, this removes the rules. A deleted device takes its routes with it.
pub async fn apply(handle: &Handle, topology: &Topology, routes: &[OwnRoute]) -> Result<()> {
    for family in Family::ALL {
        let of_family = |(_, prefix): &OwnRoute| Family::of(prefix.ip()) == family;
        let routed = routes.iter().copied();
        let priority = priority(topology, family, routed.clone().map(|(_, prefix)| prefix));
        let wanted: BTreeSet<_> =
            routed.filter(|own| priority.is_some() && of_family(own)).collect();
        let in_table = topology.routes.iter().filter(|route| route.table == TABLE);
        let present: BTreeSet<_> = in_table
            .filter_map(|route| Some((route.link?, route.destination)))
            .filter(of_family)
            .collect();
        for own in wanted.difference(&present) {
            let added = handle.route().add(route(*own)?).replace().execute().await;
            added.with_context(|| format!("adding the route to {} to table {TABLE}", own.1))?;
        }
        for own in present.difference(&wanted) {
            // It may have gone with its device since it was listed.
            handle.route().del(route(*own)?).execute().await.ok();
        }

        let ours =
            || topology.rules.iter().filter(|rule| rule.table == TABLE && rule.family() == family);
        if let Some(priority) =
            priority.filter(|wanted| ours().all(|rule| rule.priority != *wanted))
        {
            let mut request = handle.rule().add();
            *request.message_mut() = lookup_rule(family, priority, TABLE);
            request.execute().await.context("adding the routing rule for replies to peers")?;
        }
        for stale in ours().filter(|rule| Some(rule.priority) != priority) {
            let removed =
                handle.rule().del(lookup_rule(family, stale.priority, TABLE)).execute().await;
            removed.context("removing the routing rule for replies to peers")?;
        }
    }
    Ok(())
}

/// The priority that our rule needs, if the node needs one. It stays behind the rule for the node's
/// own addresses, and behind any that an administrator has put first to forbid traffic.
fn priority(
    topology: &Topology,
    family: Family,
    ours: impl Iterator<Item = IpNetwork> + Clone,
) -> Option<u32> {
    let rules = topology.rules.iter().filter(|rule| rule.family() == family);
    let is_for_all = |rule: &Rule| {
        *rule == Rule { priority: rule.priority, ..Rule::to_table(MAIN_TABLE, rule.to) }
            && rule.to.prefix() == 0
    };
    let captures = |rule: &&Rule| {
        let routes = topology.routes.iter().filter(|route| route.table == rule.table);
        ![TABLE, DEFAULT_TABLE, MAIN_TABLE, LOCAL_TABLE].contains(&rule.table)
            && routes.map(|route| route.destination).any(|to| {
                ours.clone()
                    .any(|own| covers(to, own) && (rule.is_inverted || overlaps(rule.to, own)))
            })
    };
    let after_local = rules.skip_while(|rule| rule.table != LOCAL_TABLE);
    after_local.take_while(|rule| !is_for_all(rule)).find(captures)?.priority.checked_sub(1)
}

fn route((link, prefix): OwnRoute) -> Result<RouteMessage> {
    let builder =
        RouteMessageBuilder::<IpAddr>::new().destination_prefix(prefix.ip(), prefix.prefix())?;
    Ok(builder.output_interface(link).scope(RouteScope::Link).table_id(TABLE).build())
}

/// `from all lookup TABLE`.
pub(super) fn lookup_rule(family: Family, priority: u32, table: u32) -> RuleMessage {
    let mut message = RuleMessage::default();
    message.header.family =
        if family == Family::V4 { AddressFamily::Inet } else { AddressFamily::Inet6 };
    message.header.action = RuleAction::ToTable;
    message.attributes = vec![RuleAttribute::Priority(priority), RuleAttribute::Table(table)];
    message
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{self, prefix};
    use crate::node::topology::Route;

    #[test]
    fn the_rule_comes_just_before_the_first_that_would_take_a_reply_elsewhere() {
        let rule =
            |priority, table| Rule { priority, ..Rule::to_table(table, prefix("0.0.0.0/0")) };
        let in_table = |table, to| Route { table, ..testing::route(2, to) };
        let routes = vec![in_table(2, "0.0.0.0/0"), in_table(3, "172.16.0.0/12")];
        let elsewhere = Rule { to: prefix("192.0.2.0/24"), ..rule(600, 2) };
        let some_to_main = Rule { to: prefix("192.0.2.0/24"), ..rule(512, MAIN_TABLE) };
        for (mut rules, expected) in [
            (vec![], None),
            (vec![rule(500, 3), elsewhere, rule(40_000, 2)], None),
            (vec![some_to_main, rule(1535, TABLE), rule(1536, 2), rule(1600, 2)], Some(1535)),
            (vec![rule(9, 2)], None),
        ] {
            rules.extend([rule(100, LOCAL_TABLE), rule(32_766, MAIN_TABLE)]);
            rules.sort_by_key(|rule| rule.priority);
            let topology = Topology { routes: routes.clone(), rules, ..Topology::default() };
            assert_eq!(
                priority(&topology, Family::V4, [prefix("10.8.0.0/24")].into_iter()),
                expected
            );
        }
    }
}
