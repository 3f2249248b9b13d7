//! Checks of a running gateway and its networks.

use wgnode_abi::Counter;
use wgnode_core::desired::Network;
use wgnode_core::guard::{ReservedKind, ReservedPrefix, conflict};
use wgnode_core::pool::Family;

use super::{Checks, RECENT_SECONDS, machine};
use crate::inspect::Inspection;
use crate::inspect::model::{Drops, GatewayStatus, NetworkStatus, PeerState};
use crate::inspect::system::sysctl;
use crate::node::datapath::HookState;
use crate::node::topology::Topology;
use crate::node::{BoundNetwork, forwarding, uplinks};

/// The most peers or differences that a finding names.
const NAMED: usize = 3;

pub(super) fn check(
    inspection: &Inspection,
    status: &GatewayStatus,
    dropped: &[Drops],
    checks: &mut Checks,
) {
    if !status.listed {
        let fix = "see the agent's log, and that this node reaches the API server";
        checks.broken(
            "api-server",
            "the agent has not listed the resources, so the kernel serves what it had",
            fix,
        );
    }
    programs(inspection, checks);
    for blocker in &inspection.snapshot.blockers {
        if inspection
            .networks()
            .flat_map(|(network, _)| &network.settings.pools)
            .any(|pool| blocker.covers(pool.family()))
        {
            checks.broken("firewall", blocker.forwarding_cause(), blocker.forwarding_fix());
        }
    }
    checks.or_ok("firewall", "nothing drops peers' packets by default");

    let more = format!(
        "raise --max-flows from {}, or find the peer with `wgnode flows`",
        inspection.snapshot.options.max_flows
    );
    if dropped.iter().any(|drops| drops.reason == Counter::TableFull.name()) {
        checks.broken(
            "nat-table",
            "the NAT's table has been full, and new flows were dropped",
            &more,
        );
    } else if let Some(table) =
        status.nat.iter().find(|table| table.flows >= table.capacity / 5 * 4)
    {
        checks.warning(
            "nat-table",
            format!("the NAT's table holds {} of {} flows", table.flows, table.capacity),
            &more,
        );
    }
    let flows: u32 = status.nat.iter().map(|table| table.flows).sum();
    checks.or_ok(
        "nat-table",
        format!(
            "{flows} flows, with room for {} of each family",
            inspection.snapshot.options.max_flows
        ),
    );

    for (network, bound) in inspection.networks() {
        if let Some(status) = status.networks.iter().find(|status| status.name == network.id) {
            let checks = checks.about(format!("Wireguard {} on {}", network.id, inspection.node));
            check_network(inspection, network, status, checks);
            bound.into_iter().for_each(|bound| check_bound(inspection, bound, checks));
        }
    }
}

fn programs(inspection: &Inspection, checks: &mut Checks) {
    for ((device, program), state) in &inspection.snapshot.hooks {
        let Some(link) = inspection.topology.link(*device) else { continue };
        let (what, show) = (
            format!("{} on {}", program.name(), link.name),
            format!("`tc filter show dev {} ...`", link.name),
        );
        match state {
            HookState::Failed(error) => checks.broken("programs", error, format!("remove what is in the way; see `tc qdisc show dev {}`", link.name)),
            HookState::Behind => checks.warning("programs", format!("another filter runs before {what}, and may keep packets from it"), format!("give it a priority above 1; see {show}")),
            HookState::Repaired(time) if time.elapsed().as_secs() < RECENT_SECONDS => checks.warning(
                "programs",
                format!("{what} was removed or displaced {} s ago, and was without effect until it was put back", time.elapsed().as_secs()),
                "find the tool that does that, and keep it off this device",
            ),
            _ => {}
        }
    }
    checks.or_ok(
        "programs",
        format!("{} hooks have their eBPF program", inspection.snapshot.hooks.len()),
    );
}

fn check_network(
    inspection: &Inspection,
    network: &Network,
    status: &NetworkStatus,
    checks: &mut Checks,
) {
    if let Some(error) = &status.error {
        let check = match error {
            _ if error.contains("UDP port") => "listen-port",
            _ if error.contains("overlaps") => "routes",
            _ if error.contains("forwarding") => "forwarding",
            _ => "wireguard",
        };
        // An error ends in its fix, where one is known.
        let (cause, fix) = error
            .rsplit_once("; ")
            .or(error.rsplit_once(": "))
            .filter(|_| check != "wireguard")
            .unwrap_or((error, "see the log"));
        checks.broken(check, cause, fix);
    }
    let Some(implementation) = status.implementation else { return };
    checks.or_ok("wireguard", format!("{implementation} WireGuard on {}", status.device));
    checks.or_ok("listen-port", format!("UDP port {}", status.listen_port));
    if network.settings.serves_udp()
        && status.peers.iter().all(|peer| peer.state != PeerState::Connected)
    {
        machine::port_in_firewall(status.listen_port, checks);
    }
    machine::mtu(network.settings.mtu, &inspection.topology, checks);
    if !status.drift.is_empty() {
        let shown = status.drift[..NAMED.min(status.drift.len())].join("; ");
        checks.broken(
            "drift",
            format!("the kernel differs from the resources: {shown}"),
            "it is put right within 5 s; if that comes back, find what else writes the device",
        );
    }
    let refused: Vec<_> =
        status.peers.iter().filter(|peer| peer.state == PeerState::Refused).collect();
    for peer in refused.iter().take(NAMED) {
        let cause = format!(
            "{} is not served ({} such in all): {}",
            peer.name,
            refused.len(),
            peer.message.as_deref().unwrap_or_default()
        );
        checks.warning("peers", cause, "change its spec");
    }
}

fn check_bound(inspection: &Inspection, bound: &BoundNetwork, checks: &mut Checks) {
    let (BoundNetwork { admitted, device, .. }, topology) = (bound, &inspection.topology);
    for range in &admitted.ranges {
        let (family, switch) = (range.family(), forwarding::switch(range.family()));
        if !forwarding::is_enabled(family).unwrap_or(false) {
            checks.broken(
                "forwarding",
                format!("{family} forwarding is off"),
                format!("echo 1 > {}", switch.display()),
            );
        } else if family == Family::V4 {
            let links = topology.link(*device).into_iter().chain(uplinks::uplinks(topology));
            for link in links.filter(|link| {
                sysctl(&format!("net/ipv4/conf/{}/forwarding", link.name))
                    .is_some_and(|on| on == "0")
            }) {
                checks.broken(
                    "forwarding",
                    format!("IPv4 forwarding is off on {}", link.name),
                    format!("echo 1 > /proc/sys/net/ipv4/conf/{}/forwarding", link.name),
                );
            }
        }
        if admitted.network.settings.masquerade && topology.main_address(family).is_none() {
            checks.broken(
                "routes",
                format!("the node has no {family} address to translate peers' packets to"),
                format!("give it one, or remove {}", family.pool_field()),
            );
        }
    }
    checks.or_ok("forwarding", "on");

    // They have come since the device got its routes, which it keeps.
    let others = others(topology);
    let prefixes =
        admitted.ranges.iter().map(|range| range.prefix()).chain(admitted.routes.iter().copied());
    for cause in prefixes.filter_map(|prefix| conflict(prefix, &others)).take(NAMED) {
        checks.broken(
            "routes",
            format!("{cause}, so some packets go the wrong way"),
            "remove that route or address, or move the pool",
        );
    }
    checks.or_ok("routes", "nothing overlaps its pools and routes");
}

/// What the node has that is no network's.
pub(super) fn others(topology: &Topology) -> Vec<ReservedPrefix> {
    topology
        .reserved(None)
        .into_iter()
        .filter(|landmark| landmark.kind != ReservedKind::Network)
        .collect()
}
