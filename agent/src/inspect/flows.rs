//! `flows`: the NAT's table, and the flows that go direct without being in it.

use std::collections::HashMap;

use anyhow::Result;
use wgnode_abi::flow::Tuple;
use wgnode_abi::{SECOND, V4, V6};

use super::model::{Flow, FlowState};
use super::names::{Found, ends, protocol_name};
use super::{Inspection, PeerName};
use crate::node::datapath::{HasMaps, Maps, now};

pub(super) fn flows(inspection: &Inspection, peer: Option<&PeerName>) -> Result<Vec<Flow>> {
    let (maps, peers) = (&inspection.snapshot.maps, inspection.by_id(peer)?);
    let mut flows = [of_family::<V4>(maps, &peers)?, of_family::<V6>(maps, &peers)?].concat();
    flows.sort_by(|a, b| {
        (&a.peer, a.destination, a.source).cmp(&(&b.peer, b.destination, b.source))
    });
    Ok(flows)
}

fn of_family<A: HasMaps>(maps: &Maps, peers: &HashMap<u64, Found<'_>>) -> Result<Vec<Flow>> {
    // Each lease as the peer would send its flow, and as that leaves.
    let mut direct = HashMap::new();
    for (key, lease) in maps.offloads::<A>()? {
        let Some(peer) = peers.get(&maps.limits(lease.slot).id) else { continue };
        let is_outbound = key.protocol > 0xff;
        let (sent, left) = if is_outbound {
            (key, lease.leaves_as)
        } else {
            (lease.leaves_as.reversed(), key.reversed())
        };
        direct.insert(left, (Tuple { protocol: left.protocol, ..sent }, peer));
    }
    let row = |sent: &Tuple<A>, left: &Tuple<A>, peer: &Found<'_>, state, idle_seconds, direct| {
        let (source, destination) = ends(sent, peer.bound);
        let (protocol, translated) = (protocol_name(sent.protocol), ends(left, None).0);
        Flow {
            peer: peer.id(),
            protocol,
            source,
            destination,
            translated,
            state,
            idle_seconds,
            direct,
        }
    };

    let (mut rows, time) = (Vec::new(), now());
    A::maps(maps).for_each_flow(|key, flow| {
        let Some(peer) = peers.get(&flow.peer) else { return };
        let state = match flow.is_answered() {
            _ if flow.is_closed() => FlowState::Closed,
            true => FlowState::Open,
            false => FlowState::Unanswered,
        };
        let left = key.reply_to(flow.address, flow.port).reversed();
        let lease = direct.remove(&left);
        let sent = lease.map_or(key, |(sent, _)| sent);
        rows.push(row(
            &sent,
            &left,
            peer,
            state,
            time.saturating_sub(flow.last_seen()) / SECOND,
            lease.is_some(),
        ));
    })?;
    rows.extend(
        direct.iter().map(|(left, (sent, peer))| row(sent, left, peer, FlowState::Open, 0, true)),
    );
    Ok(rows)
}
