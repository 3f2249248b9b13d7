//! `who-can`: the peers that are permitted to reach a destination, whether or not it would answer.

use anyhow::Result;
use wgnode_abi::{V4, V6};
use wgnode_core::desired::Member;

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
            if is_permitted(inspection, peer, member, packet) {
                let (profile, protocol) =
                    (evaluator.profile(member.subject()), packet.transport.protocol());
                let decision = evaluator.decide(&profile, to, Some(protocol), packet.to.port());
                permitted.push(Permitted {
                    peer: peer.id(),
                    network: network.id.clone(),
                    owner: (!member.owner.is_empty()).then(|| member.owner.to_string()),
                    address,
                    rule: decision.rule,
                    policy: decision.policy,
                });
            }
        }
    }
    Ok(permitted)
}

fn is_permitted<A: HasMaps>(
    inspection: &Inspection,
    peer: Peer<'_>,
    member: &Member,
    packet: Packet,
) -> bool {
    permissions::<A>(inspection, peer, packet).is_some_and(|found| {
        let reaches =
            |receiver: &_| kept_apart(&found.sender, receiver, found.receiver_may_answer).is_none();
        found.sender.id == peer.network.id_of(member)
            && found.source != found.routed_to
            && found.policy_accepts
            && closed(peer, packet, &found.sender, found.closed_range).is_none()
            && found.receiver.as_ref().is_none_or(reaches)
    })
}
