//! `drops`: for each peer and reason, how many packets were dropped and which was the last.

use anyhow::Result;
use wgnode_abi::{Counter, SECOND};

use super::inspection::Inspection;
use super::model::Drops;
use super::tuples::endpoints;
use super::view::Peer;
use crate::node::datapath::now;
use crate::text::protocol_name;

/// The peer id under which the programs count drops that they cannot attribute to a peer.
const NO_PEER: u64 = 0;

pub(super) fn read(inspection: &Inspection, only: Option<Peer<'_>>) -> Result<Vec<Drops>> {
    let (peers, mut all) = (inspection.view.by_id(only), Vec::new());
    for (key, record) in inspection.maps.drops()? {
        let Some(reason) = Counter::ALL.get(key.reason as usize) else { continue };
        let peer = peers.get(&key.peer);
        let is_wanted = peer.is_some() || (key.peer == NO_PEER && only.is_none());
        if !is_wanted {
            continue;
        }
        let (source, destination) = endpoints(&record.last, peer.and_then(|peer| peer.bound));
        all.push(Drops {
            node: inspection.view.node.clone(),
            peer: peer.map(Peer::id),
            reason: reason.name().to_owned(),
            meaning: reason.meaning().to_owned(),
            count: record.count,
            seconds_ago: now().saturating_sub(record.last_at) / SECOND,
            protocol: protocol_name(record.last.protocol),
            source,
            destination,
        });
    }
    all.sort_by(|a, b| (&a.peer, &a.reason).cmp(&(&b.peer, &b.reason)));
    Ok(all)
}
