//! Checks of a running gateway and of each of its networks.

use std::collections::{BTreeSet, HashSet};

use wgnode_abi::Counter;
use wgnode_api::ObjectId;
use wgnode_core::desired::Network;
use wgnode_core::pool::Family;

use super::checks::Checks;
use super::facts::{GatewayFacts, RECENT_SECONDS};
use super::{machine, policies, sites};
use crate::inspect::model::{NetworkStatus, PeerState};
use crate::inspect::view::NodeView;
use crate::node::datapath::HookState;
use crate::node::firewall::Blocker;
use crate::node::topology::Topology;
use crate::node::{BoundNetwork, forwarding, uplinks};

/// How many peers, overlaps or differences a check names at most.
const MAX_NAMED: usize = 3;

pub fn check(view: &NodeView, facts: &GatewayFacts, checks: &mut Checks) {
    if !facts.status.listed {
        checks.broken(
            "api-server",
            "the agent has not listed the resources, so the kernel serves what it had",
            "see the agent's log, and that this node reaches the API server",
        );
    }
    programs(view, facts, checks);

    let affects_a_pool = |blocker: &&Blocker| {
        let mut pools = view.networks().flat_map(|(network, _)| &network.settings.pools);
        pools.any(|pool| blocker.covers(pool.family()))
    };
    machine::forwarding_chains(view.blockers.iter().filter(affects_a_pool), checks);
    checks.otherwise_ok("firewall", "nothing drops peers' packets by default");
    nat_table(view.max_flows, facts, checks);
    policies::of_node(view, facts.status.history, checks);

    for (network, bound) in view.networks() {
        let Some(status) = facts.status.networks.iter().find(|status| status.name == network.id)
        else {
            continue;
        };
        checks.about(format!("Wireguard {} on {}", network.id, view.node));
        if let Some(error) = &status.error {
            network_error(error, checks);
        }
        policies::of_network(network, checks);
        sites::of_network(view, network, facts.dns.get(&network.id), checks);
        device(&view.topology, network, status, facts, checks);
        if let Some(bound) = bound {
            routing(&view.topology, bound, facts, checks);
        }
    }
}

/// One connected peer proves that the listen port is reachable, whatever the firewall looks like.
pub fn has_no_client(network: &NetworkStatus) -> bool {
    network.peers.iter().all(|peer| peer.state != PeerState::Connected)
}

fn programs(view: &NodeView, facts: &GatewayFacts, checks: &mut Checks) {
    for ((device, program), state) in &view.hooks {
        let Some(link) = view.topology.link(*device) else { continue };
        let (program, link) = (program.name(), &link.name);
        match state {
            HookState::First => {}
            HookState::Failed(error) => {
                let fix = format!("remove what is in the way; see `tc qdisc show dev {link}`");
                checks.broken("programs", error, fix);
            }
            HookState::Behind => {
                let cause = format!("another program keeps getting before {program} on {link}");
                checks.broken(
                    "programs",
                    cause,
                    "find the tool that does that, and keep it off this device",
                );
            }
            HookState::Repaired(time) => {
                let ago = facts.now.saturating_duration_since(*time).as_secs();
                if ago < RECENT_SECONDS {
                    let cause = format!(
                        "{program} on {link} was removed or displaced {ago} s ago, and was without \
                         effect until it was put back"
                    );
                    let fix = "find the tool that does that, and keep it off this device";
                    checks.warning("programs", cause, fix);
                }
            }
        }
    }
    checks.otherwise_ok("programs", format!("{} hooks have their eBPF program", view.hooks.len()));
}

fn nat_table(max_flows: u32, facts: &GatewayFacts, checks: &mut Checks) {
    let fix = format!("raise --max-flows from {max_flows}, or find the peer with `wgnode flows`");
    let was_full = (facts.drops.iter()).any(|drops| {
        drops.reason == Counter::TableFull.name() && drops.seconds_ago < RECENT_SECONDS
    });
    let tables = &facts.status.nat;
    if was_full {
        let cause = "the NAT's table has been full, and new flows were dropped";
        checks.broken("nat-table", cause, fix);
    } else if let Some(table) = tables.iter().find(|table| table.flows >= table.capacity / 5 * 4) {
        let cause = format!("the NAT's table holds {} of {} flows", table.flows, table.capacity);
        checks.warning("nat-table", cause, fix);
    } else {
        let flows: u32 = tables.iter().map(|table| table.flows).sum();
        checks.ok("nat-table", format!("{flows} flows, with room for {max_flows} of each family"));
    }
}

/// The node reports a network's error as text, so its wording decides which check it belongs to.
/// The errors of the three known kinds end in their fix, after a semicolon or a colon.
fn network_error(error: &str, checks: &mut Checks) {
    if ["spec.floatingAddress", "spec.masquerade.address"]
        .iter()
        .any(|field| error.starts_with(field))
    {
        return checks.broken("floating", error, "choose a free address on the gateways' link");
    }
    let kinds = [("UDP port", "listen-port"), ("overlaps", "routes"), ("forwarding", "forwarding")];
    let check = kinds.into_iter().find(|(words, _)| error.contains(words)).map(|(_, check)| check);
    let split = check.and(error.rsplit_once("; ").or(error.rsplit_once(": ")));
    let (cause, fix) = split.unwrap_or((error, "see the log"));
    checks.broken(check.unwrap_or("wireguard"), cause, fix);
}

/// The network's WireGuard device and its peers. Skipped if there is no device.
fn device(
    topology: &Topology,
    network: &Network,
    status: &NetworkStatus,
    facts: &GatewayFacts,
    checks: &mut Checks,
) {
    let (Some(implementation), port) = (status.implementation, status.listen_port) else { return };
    checks.otherwise_ok("wireguard", format!("{implementation} WireGuard on {}", status.device));
    checks.otherwise_ok("listen-port", format!("UDP port {port}"));
    if network.settings.serves_udp()
        && has_no_client(status)
        && let Some(blockers) = facts.port_blockers.get(&port)
    {
        machine::input_chains(port, blockers, checks);
    }
    machine::mtu(network.settings.mtu, topology, checks);

    if !status.drift.is_empty() {
        let shown = status.drift[..MAX_NAMED.min(status.drift.len())].join("; ");
        checks.broken(
            "drift",
            format!("the kernel differs from the resources: {shown}"),
            "it is put right within 5 s; if that comes back, find what else writes the device",
        );
    }
    for service in missing_services(network).iter().take(MAX_NAMED) {
        let cause = format!("a rule names Service {service}, which does not exist or is headless");
        checks.warning("services", cause, "correct its name or its namespace");
    }
    let refused: Vec<_> =
        status.peers.iter().filter(|peer| peer.state == PeerState::Refused).collect();
    for peer in refused.iter().take(MAX_NAMED) {
        let (total, message) = (refused.len(), peer.message.as_deref().unwrap_or_default());
        let cause = format!("{} is not served ({total} such in all): {message}", peer.name);
        checks.warning("peers", cause, "change its spec");
    }
}

fn missing_services(network: &Network) -> BTreeSet<ObjectId> {
    let evaluator = network.evaluator();
    let profiles: HashSet<_> =
        network.members().map(|one| evaluator.profile(one.subject())).collect();
    let named = profiles.iter().flat_map(|profile| evaluator.named_services(profile));
    let named = named.map(|(service, _)| service);
    named.filter(|service| network.services.get(service).is_none_or(Vec::is_empty)).collect()
}

/// Whether the node forwards the network's packets, and has a source address and routes for them.
fn routing(topology: &Topology, bound: &BoundNetwork, facts: &GatewayFacts, checks: &mut Checks) {
    for family in bound.admitted.ranges.iter().map(|range| range.family()) {
        if !facts.forwarding.contains(&family) {
            let fix = format!("echo 1 > {}", forwarding::switch(family).display());
            checks.broken("forwarding", format!("{family} forwarding is off"), fix);
        } else if family == Family::V4 {
            // IPv4 forwarding is decided by the sysctl of the device on which a packet arrives.
            let links = topology.link(bound.device).into_iter().chain(uplinks::uplinks(topology));
            for link in links.filter(|link| facts.links_not_forwarding.contains(&link.index)) {
                checks.broken(
                    "forwarding",
                    format!("IPv4 forwarding is off on {}", link.name),
                    format!("echo 1 > /proc/sys/net/ipv4/conf/{}/forwarding", link.name),
                );
            }
        }
        if bound.admitted.network.settings.masquerade && topology.main_address(family).is_none() {
            checks.broken(
                "routes",
                format!("the node has no {family} address to translate peers' packets to"),
                format!("give it one, or remove {}", family.pool_field()),
            );
        }
    }
    if bound.admitted.ranges.len() < bound.admitted.network.settings.pools.len() {
        let fix = "sysctl -w net.ipv6.conf.all.disable_ipv6=0, or remove spec.peerCIDRv6";
        checks.warning("forwarding", "IPv6 is disabled on this node, so only IPv4 is served", fix);
    }
    checks.otherwise_ok("forwarding", "on");

    // Admission refuses a new pool that overlaps, but a pool that is served stays when someone adds
    // an overlapping route later. Only this check reports that.
    for overlap in machine::overlaps(bound.routed_prefixes(), topology).take(MAX_NAMED) {
        checks.broken(
            "routes",
            format!("{overlap}, so some packets go the wrong way"),
            "remove that route or address, or move the pool",
        );
    }
    checks.otherwise_ok("routes", "nothing overlaps its pools and routes");
}

#[cfg(test)]
mod tests;
