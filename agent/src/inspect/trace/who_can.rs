//! `who-can`: the peers that are permitted to reach a destination, whether or not it would answer.

use anyhow::Result;
use wgnode_abi::{V4, V6};
use wgnode_core::desired::Member;

use super::hosts::leading_to;
use super::judge::{Packet, closed, kept_apart, source_address};
use super::lookups::permissions;
use crate::inspect::inspection::Inspection;
use crate::inspect::model::Permitted;
use crate::inspect::view::Peer;
use crate::node::datapath::HasMaps;

/// As with `trace`, the verdict is that of the maps, and the specs only supply the name of the rule.
pub(in crate::inspect) fn who_can(
    inspection: &Inspection,
    packet: Packet,
    host: Option<&str>,
) -> Result<Vec<Permitted>> {
    inspection.view.desired()?;
    let (to, mut permitted) = (packet.to.ip(), Vec::new());
    let is_permitted = if to.is_ipv4() { is_permitted::<V4> } else { is_permitted::<V6> };
    for (network, bound) in inspection.view.networks() {
        let evaluator = network.evaluator();
        for (name, entry) in &network.peers {
            let (Ok(member), peer) = (entry, Peer { name, entry, network, bound }) else {
                continue;
            };
            let Some(address) = source_address(member, to) else { continue };
            let Some(by_address) = is_permitted(inspection, peer, member, packet) else { continue };
            let hosts = leading_to(inspection, (peer, member), to, host);
            if !by_address && hosts.is_empty() {
                continue;
            }
            let (profile, protocol) =
                (evaluator.profile(member.subject()), packet.transport.protocol());
            let decision =
                evaluator.decide_by_name(&profile, (to, &hosts), Some(protocol), packet.to.port());
            if by_address || decision.accepts && decision.host.is_some() {
                permitted.push(Permitted {
                    peer: peer.id(),
                    network: network.id.clone(),
                    owner: (!member.owner.is_empty()).then(|| member.owner.to_string()),
                    address,
                    rule: decision.rule,
                    policy: decision.policy,
                    host: decision.host,
                });
            }
        }
    }
    Ok(permitted)
}

/// `None` if something other than policy stops the packet, and else whether the compiled policy accepts it.
fn is_permitted<A: HasMaps>(
    inspection: &Inspection,
    peer: Peer<'_>,
    member: &Member,
    packet: Packet,
) -> Option<bool> {
    let found = permissions::<A>(inspection, peer, packet).filter(|found| {
        let reaches =
            |receiver: &_| kept_apart(&found.sender, receiver, found.receiver_may_answer).is_none();
        found.sender.id == peer.network.id_of(member)
            && found.source != found.routed_to
            && closed(peer, packet, &found.sender, found.closed_range).is_none()
            && found.receiver.as_ref().is_none_or(reaches)
    });
    found.map(|found| found.policy_accepts)
}
