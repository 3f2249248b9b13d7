//! `doctor`: each check either passes, or gives a cause and its fix.
//!
//! [`gather`] reads the [`facts`]. The checks in the other files are pure functions over them.

mod checks;
mod cni;
mod facts;
mod failover;
mod gateway;
mod gather;
mod machine;
mod peer;
mod policies;
mod preinstall;
mod sites;

use anyhow::{Context, Result};
use wgnode_core::settings::DEFAULT_POOL;

pub use self::checks::Checks;
use self::facts::{GatewayFacts, MachineFacts, PeerFacts};
use super::inspection::Inspection;
use super::model::{Finding, Level};
use super::view::{NodeView, Peer};
use crate::node::topology::Topology;

/// Checks whether this machine could be a gateway. It needs no running wgnode.
pub fn check_before_install(checks: &mut Checks) -> Result<()> {
    let topology = Topology::read()?;
    checks.about("this machine".to_owned());
    preinstall::check(&topology, &gather::preinstall(), checks);
    let facts = gather::machine(&topology);
    machine::check(&topology, &facts, checks);
    cni::check(&topology, &facts, &[DEFAULT_POOL.parse()?], checks);
    Ok(())
}

/// Checks a running gateway, and one of its peers if that is given.
pub(super) async fn check_running(
    inspection: &Inspection,
    peer: Option<Peer<'_>>,
) -> Result<Vec<Finding>> {
    let machine = gather::machine(&inspection.view.topology);
    let gateway = gather::gateway(inspection, peer).await?;
    let peer = match peer {
        Some(peer) => Some((peer, gather::peer(inspection, peer).await?)),
        None => None,
    };
    judge(&inspection.view, &machine, &gateway, peer)
}

fn judge(
    view: &NodeView,
    machine: &MachineFacts,
    gateway: &GatewayFacts,
    peer: Option<(Peer<'_>, PeerFacts)>,
) -> Result<Vec<Finding>> {
    let mut checks = Checks::default();
    machine::check(&view.topology, machine, checks.about(format!("node {}", view.node)));
    let ranges = view.bound.values().flat_map(|bound| &bound.admitted.ranges);
    let pools: Vec<_> = ranges.map(|range| range.prefix()).collect();
    cni::check(&view.topology, machine, &pools, &mut checks);
    gateway.status.failover.iter().for_each(|status| failover::check(status, &mut checks));
    gateway::check(view, gateway, &mut checks);
    if let Some((peer, facts)) = peer {
        // The user asked about a peer, so the node's passed checks would only be noise.
        checks.findings.retain(|finding| finding.level != Level::Ok);
        let status = gateway.status.networks.iter().flat_map(|network| &network.peers).next();
        let status = status.context("the peer is missing from the gateway's status")?;
        checks.about(format!("WireguardPeer {} on {}", peer.id(), view.node));
        peer::check(view, peer, status, &gateway.drops, &facts, &mut checks);
        sites::of_peer(view, peer, status, &mut checks);
    }
    Ok(checks.findings)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use wgnode_core::pool::Family;

    use super::*;
    use crate::inspect::fixtures::{self, alice};

    fn report(view: &NodeView, peer: Option<Peer<'_>>) -> Vec<String> {
        let peer = peer.map(|peer| (peer, PeerFacts::healthy()));
        let findings = judge(view, &MachineFacts::healthy(), &GatewayFacts::healthy(view), peer);
        let line = |found: &Finding| format!("{} {:?} {}", found.subject, found.level, found.check);
        findings.unwrap().iter().map(line).collect()
    }

    #[test]
    fn a_healthy_gateway_lists_every_check_of_the_node_and_then_of_each_network() {
        let node = ["kernel", "rp-filter", "nat-ports", "cni", "programs", "firewall", "nat-table"]
            .map(|check| format!("node node-1 Ok {check}"));
        let network = ["wireguard", "listen-port", "mtu", "forwarding", "routes"]
            .map(|check| format!("Wireguard default/vpn on node-1 Ok {check}"));
        let view = fixtures::view(json!({}), json!({}));
        assert_eq!(report(&view, None), [&node[..], &network].concat());
    }

    #[test]
    fn a_peers_report_has_only_the_failed_checks_of_its_node() {
        let mut view = fixtures::view(json!({}), json!({}));
        view.blockers.push(fixtures::blocker(Family::V4, "FORWARD"));
        let peer = ["handshake", "policy", "replies", "dns"]
            .map(|check| format!("WireguardPeer default/alice on node-1 Ok {check}"));
        let lines = report(&view, Some(alice(&view)));
        assert_eq!((lines[0].as_str(), &lines[1..]), ("node node-1 Broken firewall", &peer[..]));
    }
}
