//! Selects the records that answer a question, on one gateway and then over all.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::record::{Event, Record};

/// How far the clock of a server's log may be from a gateway's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(5);
/// Two gateways' records of one change are at most this far apart.
const SAME_CHANGE: SignedDuration = SignedDuration::from_secs(60);
/// Two records of one flow give its start with this much error, since it is converted from another clock.
const SAME_START: SignedDuration = SignedDuration::from_millis(50);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Query {
    pub namespace: Option<String>,
    pub peer: Option<String>,
    /// With none, all.
    pub events: Vec<Event>,
    pub since: Timestamp,
    /// Asks who had this address, or this address and port as the source of a flow.
    pub source: Option<(IpAddr, Option<u16>)>,
    pub at: Option<Timestamp>,
    /// Only the newest records are given, this many.
    pub limit: usize,
}

pub struct Selection {
    query: Query,
    /// Text that every wanted line has. Most lines are then skipped without parsing.
    needle: Option<String>,
    /// By time, and then in the order of arrival.
    kept: BTreeMap<(Timestamp, u64), Record>,
    offered: u64,
}

impl Selection {
    pub fn new(query: Query) -> Self {
        let needle = query.peer.as_ref().map(|name| format!("\"peer\":\"{name}\""));
        Self { query, needle, kept: BTreeMap::new(), offered: 0 }
    }

    pub fn wants_flows(&self) -> bool {
        self.query.events.is_empty()
            || self.query.events.iter().any(|event| event.is_about_a_flow())
    }

    pub fn wants_holders(&self) -> bool {
        self.query.source.is_some()
    }

    /// No record that was written before this time is wanted.
    pub fn earliest(&self) -> Timestamp {
        self.query.at.map_or(self.query.since, |at| at.checked_sub(CLOCK_SKEW).unwrap_or(at))
    }

    pub fn offer_line(&mut self, line: &str) {
        if self.needle.as_ref().is_none_or(|needle| line.contains(needle))
            && let Ok(record) = serde_json::from_str(line)
        {
            self.offer(record);
        }
    }

    pub fn offer(&mut self, record: Record) {
        let end = record.time;
        let is_wanted = match self.query.source {
            None => record.time >= self.query.since,
            Some((address, port)) if record.event == Event::Flow => {
                let mut sources = record.translated.iter().chain(&record.source);
                sources.any(|one| one.ip() == address && port.is_none_or(|port| port == one.port()))
                    && self.overlaps(record.since, end, CLOCK_SKEW)
            }
            // A revocation tells the whole time for which the address was held.
            Some((address, _)) => {
                record.event == Event::Revoked
                    && record.policy.is_none()
                    && record.has_address(address)
                    && self.overlaps(record.since, end, SignedDuration::ZERO)
            }
        };
        if is_wanted {
            self.keep(record);
        }
    }

    /// `record` is of a peer that has access now.
    pub fn offer_current(&mut self, record: Record) {
        if record.event == Event::Granted
            && self.query.source.is_some_and(|(address, _)| record.has_address(address))
            && self.overlaps(Some(record.time), Timestamp::MAX, SignedDuration::ZERO)
        {
            self.keep(record);
        }
    }

    fn overlaps(&self, start: Option<Timestamp>, end: Timestamp, margin: SignedDuration) -> bool {
        match self.query.at {
            Some(at) => {
                start.is_none_or(|start| start.duration_since(at) <= margin)
                    && at.duration_since(end) <= margin
            }
            None => end >= self.query.since,
        }
    }

    fn keep(&mut self, record: Record) {
        let Query { namespace, peer, events, limit, .. } = &self.query;
        if (peer.is_none() || record.peer == *peer)
            && (namespace.is_none()
                || record.network.as_ref().map(|id| &id.namespace) == namespace.as_ref())
            && (events.is_empty() || events.contains(&record.event))
        {
            self.offered += 1;
            self.kept.insert((record.time, self.offered), record);
            if self.kept.len() > *limit {
                self.kept.pop_first();
            }
        }
    }

    /// The records, oldest first, and whether older ones were left out for the limit.
    pub fn finish(self) -> (Vec<Record>, bool) {
        let is_cut = self.offered > self.kept.len() as u64;
        (self.kept.into_values().collect(), is_cut)
    }
}

/// Orders the records of all gateways. A change that several have recorded is given once, and a flow
/// by its last record.
pub fn merge(mut records: Vec<Record>) -> Vec<Record> {
    records.sort_by_key(|record| (record.time, !record.open));
    let mut merged: Vec<Option<Record>> = Vec::new();
    // For each change or flow: its place in `merged`, and the gateways that have recorded it.
    let mut earlier: HashMap<Record, Vec<(usize, Vec<String>)>> = HashMap::new();
    // A person's change carries its own time, so all records of it have the same.
    let mut changes = HashSet::new();
    records.retain(|one| {
        one.event != Event::Changed
            || changes.insert((one.time, one.network.clone(), one.peer.clone(), one.reason.clone()))
    });
    for record in records {
        let Record {
            event,
            network,
            peer,
            address,
            policy,
            protocol,
            source,
            destination,
            key_digest,
            ..
        } = record.clone();
        let subject = Record {
            event,
            network,
            peer,
            address,
            policy,
            protocol,
            source,
            destination,
            key_digest,
            ..Record::default()
        };
        let candidates = earlier.entry(subject).or_default();
        let same = candidates.iter_mut().find(|(place, gateways)| {
            merged[*place].as_ref().is_some_and(|other| match record.since.zip(other.since) {
                Some((own, others)) if event.is_about_a_flow() => {
                    other.gateway == record.gateway
                        && own.duration_since(others).abs() <= SAME_START
                }
                _ => {
                    event.is_about_access()
                        && !gateways.contains(&record.gateway)
                        && record.time.duration_since(other.time) <= SAME_CHANGE
                }
            })
        });
        match same {
            Some((_, gateways)) if event.is_about_access() => {
                gateways.push(record.gateway);
                continue;
            }
            Some((place, _)) => {
                merged[*place] = None;
                *place = merged.len();
            }
            None => candidates.push((merged.len(), vec![record.gateway.clone()])),
        }
        merged.push(Some(record));
    }
    merged.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests;
