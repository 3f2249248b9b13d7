//! `flows`: the entries of the NAT table, and the offloaded flows that need no entry there.

use std::collections::HashMap;

use anyhow::Result;
use wgnode_abi::flow::Tuple;
use wgnode_abi::offload::{Offload, age, ticks};
use wgnode_abi::{SECOND, V4, V6};

use super::inspection::Inspection;
use super::model::{Flow, FlowState};
use super::tuples::endpoints;
use super::view::Peer;
use crate::node::datapath::{HasMaps, Maps, now};
use crate::text::protocol_name;

pub(super) fn read(inspection: &Inspection, only: Option<Peer<'_>>) -> Result<Vec<Flow>> {
    let (maps, peers) = (&inspection.maps, inspection.view.by_id(only));
    let mut flows = [of_family::<V4>(maps, &peers)?, of_family::<V6>(maps, &peers)?].concat();
    flows.sort_by(|a, b| {
        (&a.peer, a.destination, a.source).cmp(&(&b.peer, b.destination, b.source))
    });
    Ok(flows)
}

/// A flow has two tuples here: `sent`, as the peer sends it, and `egress`, as it leaves the node.
fn of_family<A: HasMaps>(maps: &Maps, peers: &HashMap<u64, Peer<'_>>) -> Result<Vec<Flow>> {
    // Each direction has its own offload entry. Keying by the egress tuple merges the two.
    let mut offloaded = HashMap::new();
    let time = now();
    for Offload { key, route, used_at, .. } in maps.active_offloads::<A>()? {
        let Some(peer) = peers.get(&maps.limits(route.slot.into()).id) else { continue };
        let (arrives, leaves) = (key.without_device(), route.leaves_as.without_device());
        let (sent, egress) = match key.device() {
            0 => (leaves.reversed(), arrives.reversed()),
            _ => (arrives, leaves),
        };
        let idle = u64::from(age(used_at, time) / ticks(SECOND));
        let (_, _, least) = offloaded.entry(egress).or_insert((sent, peer, idle));
        *least = idle.min(*least);
    }
    let row = |sent: &Tuple<A>, egress: &Tuple<A>, peer: &Peer<'_>, state, idle_seconds, direct| {
        let (source, destination) = endpoints(sent, peer.bound);
        Flow {
            peer: peer.id(),
            protocol: protocol_name(sent.protocol),
            source,
            destination,
            translated: endpoints(egress, None).0,
            state,
            idle_seconds,
            direct,
        }
    };

    let mut rows = Vec::new();
    A::maps(maps).for_each_flow(|key, flow| {
        let Some(peer) = peers.get(&flow.peer) else { return };
        let state = match flow.is_answered() {
            _ if flow.is_closed() => FlowState::Closed,
            true => FlowState::Open,
            false => FlowState::Unanswered,
        };
        let egress = key.reply_to(flow.address, flow.port).reversed();
        let offload = offloaded.remove(&egress);
        let idle = time.saturating_sub(flow.last_seen()) / SECOND;
        let (sent, idle_seconds) =
            offload.map_or((key, idle), |(sent, _, own)| (sent, own.min(idle)));
        rows.push(row(&sent, &egress, peer, state, idle_seconds, offload.is_some()));
    })?;
    // The remaining offloads have no NAT entry.
    for (egress, (sent, peer, idle_seconds)) in &offloaded {
        rows.push(row(sent, egress, peer, FlowState::Open, *idle_seconds, true));
    }
    Ok(rows)
}
