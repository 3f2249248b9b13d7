//! `drops`: how many packets were dropped, by peer and reason, and the last of each kind.

use anyhow::Result;
use wgnode_abi::{Counter, SECOND};

use super::model::Drops;
use super::names::{ends, protocol_name};
use super::{Inspection, PeerName};
use crate::node::datapath::now;

pub(super) fn drops(inspection: &Inspection, peer: Option<&PeerName>) -> Result<Vec<Drops>> {
    let peers = inspection.by_id(peer)?;
    let mut all: Vec<Drops> = (inspection.snapshot.maps.drops()?.into_iter())
        .filter_map(|(key, record)| {
            let (reason, found) = (Counter::ALL.get(key.reason as usize)?, peers.get(&key.peer));
            (found.is_some() || key.peer == 0 && peer.is_none()).then_some(())?;
            let (source, destination) = ends(&record.last, found.and_then(|found| found.bound));
            Some(Drops {
                node: inspection.node.clone(),
                peer: found.map(|found| found.id()),
                reason: reason.name().to_owned(),
                meaning: reason.meaning().to_owned(),
                count: record.count,
                seconds_ago: now().saturating_sub(record.last_at) / SECOND,
                protocol: protocol_name(record.last.protocol),
                source,
                destination,
            })
        })
        .collect();
    all.sort_by(|a, b| (&a.peer, &a.reason).cmp(&(&b.peer, &b.reason)));
    Ok(all)
}
