//! Copies into the history what `wgnode peer` and the portal have noted on a peer.

use jiff::{SignedDuration, Timestamp};
use kube::runtime::watcher::Event;
use quick_cache::unsync::Cache;
use wgnode_api::{ObjectId, WireguardPeer};

use super::cache::Change;
use crate::history::{self, History, Record, in_milliseconds};
use crate::kube::people::marks::LastChange;

/// A note stays on its peer. An older one was recorded before, or made while no agent ran here.
const RECENT: SignedDuration = SignedDuration::from_mins(5);
const MOST_REMEMBERED: usize = 4096;

/// Remembers the notes that are recorded, since every later write to a peer shows its note again.
pub struct ChangeNotes(Cache<(ObjectId, Timestamp), ()>);

impl ChangeNotes {
    pub fn new() -> Self {
        Self(Cache::new(MOST_REMEMBERED))
    }

    pub fn record(&mut self, change: &Change, history: &History) {
        let Change::Peer(event) = change else { return };
        let Some(record) = self.new_record(event, Timestamp::now()) else { return };
        if let Event::Delete(peer) = &**event {
            history.note_actor(false, peer.id(), record.actor.clone());
        }
        history.note_change(record);
    }

    fn new_record(&mut self, event: &Event<WireguardPeer>, now: Timestamp) -> Option<Record> {
        let (peer, is_deleted) = match event {
            Event::Apply(peer) | Event::InitApply(peer) => (peer, false),
            Event::Delete(peer) => (peer, true),
            Event::Init | Event::InitDone => return None,
        };
        let LastChange { what, by, at, deletes } = LastChange::of(&peer.metadata)?;
        let key = (peer.id(), at);
        if deletes != is_deleted
            || now.duration_since(at).abs() > RECENT
            || self.0.contains_key(&key)
        {
            return None;
        }
        self.0.insert(key, ());
        Some(Record {
            time: in_milliseconds(at),
            event: history::Event::Changed,
            network: Some(peer.network()),
            peer: Some(peer.name().to_owned()),
            owner: Some(peer.spec.owner.clone()).filter(|owner| !owner.is_empty()),
            address: peer.spec.address.parse().ok(),
            actor: Some(by),
            reason: Some(what),
            ..Record::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kube::people::marks::LAST_CHANGE;

    #[test]
    fn a_note_is_recorded_once_while_it_is_recent_and_a_removal_only_when_it_has_happened() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let peer = |second, deletes| {
            let note = json!({"what": "renamed", "by": "portal:ada", "at": at(second), "deletes": deletes});
            let metadata =
                json!({"name": "laptop", "annotations": {LAST_CHANGE: note.to_string()}});
            serde_json::from_value(json!({"metadata": metadata})).unwrap()
        };
        let mut notes = ChangeNotes::new();
        let mut actor = |event| notes.new_record(&event, at(1000)).and_then(|record| record.actor);
        assert_eq!(actor(Event::InitApply(peer(600, false))), None);
        assert_eq!(actor(Event::Apply(peer(990, false))).unwrap(), "portal:ada");
        assert_eq!(actor(Event::Apply(peer(990, false))), None);
        assert_eq!(actor(Event::Delete(peer(991, false))), None);
        assert_eq!(actor(Event::Apply(peer(992, true))), None);
        assert_eq!(actor(Event::Delete(peer(992, true))).unwrap(), "portal:ada");
    }
}
