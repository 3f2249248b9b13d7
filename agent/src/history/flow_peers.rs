//! Who the peer behind a logged flow is. The programs know it only by its id.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use wgnode_api::ObjectId;
use wgnode_core::policy::Services;

use super::record::{Event, Record, in_milliseconds};
use super::tracker::session_record;

/// A clone is a cheap snapshot. It has only the peers of networks with `flowLog`.
#[derive(Clone, Default)]
pub struct FlowPeers {
    gateway: String,
    peers: Arc<HashMap<u64, FlowPeer>>,
    services: Arc<Services>,
    by_address: Arc<HashMap<IpAddr, ObjectId>>,
}

#[derive(Clone)]
pub struct FlowPeer {
    /// False once its flows must be ended. It is forgotten after that.
    pub is_served: bool,
    record: Arc<Record>,
}

impl FlowPeers {
    pub(super) fn new(gateway: &str) -> Self {
        Self { gateway: gateway.to_owned(), ..Self::default() }
    }

    pub fn get(&self, id: u64) -> Option<&FlowPeer> {
        self.peers.get(&id)
    }

    pub fn service_at(&self, address: IpAddr) -> Option<&ObjectId> {
        self.by_address.get(&address)
    }

    /// A record with the fields that name the peer.
    pub fn record(&self, id: u64, event: Event, time: Timestamp) -> Record {
        let time = in_milliseconds(time);
        match self.get(id) {
            Some(peer) => session_record(&peer.record, event, time),
            None => Record { time, event, gateway: self.gateway.clone(), ..Record::default() },
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    /// `grant` is the peer's, with its endpoint.
    pub(super) fn set(&mut self, id: u64, grant: &Record) {
        let record = Arc::new(session_record(grant, Event::Flow, grant.time));
        Arc::make_mut(&mut self.peers).insert(id, FlowPeer { is_served: true, record });
    }

    /// Marks the served peers that `has_ended` selects, by their id and their record.
    pub(super) fn end(&mut self, has_ended: impl Fn(u64, &Record) -> bool) {
        let ended =
            self.peers.iter().filter(|(id, peer)| peer.is_served && has_ended(**id, &peer.record));
        for id in ended.map(|(id, _)| *id).collect::<Vec<_>>() {
            Arc::make_mut(&mut self.peers).entry(id).and_modify(|peer| peer.is_served = false);
        }
    }

    /// Forgets the peers that had ended in `scanned`, and have not come back.
    pub(super) fn forget_ended(&mut self, scanned: &Self) {
        for (id, _) in scanned.peers.iter().filter(|(_, peer)| !peer.is_served) {
            if self.get(*id).is_some_and(|peer| !peer.is_served) {
                Arc::make_mut(&mut self.peers).remove(id);
            }
        }
    }

    pub(super) fn set_services(&mut self, services: &Arc<Services>) {
        if !Arc::ptr_eq(&self.services, services) {
            let all = services
                .iter()
                .flat_map(|(id, all)| all.iter().map(|address| (*address, id.clone())));
            (self.services, self.by_address) = (Arc::clone(services), Arc::new(all.collect()));
        }
    }
}
