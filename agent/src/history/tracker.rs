//! Compares what a gateway serves with what the history says, and gives the records that are missing.
//!
//! Its state changes only by [`Tracker::apply`]. So a new process gets it back by replaying the files,
//! and then records just what has changed while none ran.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use wgnode_api::ObjectId;
use wgnode_core::desired::{Member, Network};
use wgnode_core::keys::{GatewayKeys, PublicKey, fingerprint};
use wgnode_core::policy::{Policies, Policy};

use super::record::{Event, Record, in_milliseconds};

const LONGEST_READING: Duration = Duration::from_secs(30);

/// A peer's session, as its device shows it.
#[derive(Clone, Copy)]
pub struct Seen {
    pub endpoint: SocketAddr,
    pub handshake: SystemTime,
    /// When it is over, unless another handshake comes.
    pub ends: SystemTime,
}

#[derive(Default)]
pub struct Tracker {
    pub gateway: String,
    networks: BTreeMap<ObjectId, Tracked>,
}

#[derive(Default)]
struct Tracked {
    peers: BTreeMap<Box<str>, Held>,
    /// What the peers were last compared under.
    keys: Option<Arc<GatewayKeys>>,
    policies: Arc<Policies>,
    sessions_read_at: Option<SystemTime>,
    /// The members of a team share one copy of their policies' names.
    policy_names: HashSet<Arc<[Vec<String>; 2]>>,
}

/// A peer that has access. It is kept small, since there may be 10,000.
#[derive(Default)]
struct Held {
    since_millisecond: i64,
    address: Option<IpAddr>,
    /// Zeros while the keys are unknown.
    key_digest: [u8; 12],
    details: Option<Box<Details>>,
    session: Option<Box<(Timestamp, SocketAddr)>>,
    /// The member that it was last found equal to.
    compared: Weak<Member>,
}

#[derive(Default, PartialEq)]
struct Details {
    owner: Option<String>,
    prefixes: Vec<IpNetwork>,
    /// The accepting ones, and the rejecting ones.
    policies: Arc<[Vec<String>; 2]>,
}

/// Takes each new record.
pub type Sink<'a> = &'a mut dyn FnMut(Record);

impl Tracker {
    pub fn new(gateway: &str) -> Self {
        Self { gateway: gateway.to_owned(), networks: BTreeMap::new() }
    }

    pub fn apply(&mut self, record: &Record) {
        let (Some(network), Some(name)) = (&record.network, record.peer.as_deref()) else { return };
        if record.event == Event::Changed {
            return;
        }
        let Tracked { peers, policy_names, .. } = self.networks.entry(network.clone()).or_default();
        if record.event == Event::Revoked && record.policy.is_none() {
            peers.remove(name);
            return;
        }
        let held = match record.event.is_about_access() {
            true => Some(peers.entry(name.into()).or_default()),
            false => peers.get_mut(name),
        };
        let Some(held) = held else { return };
        let connected_at = held.session.take().map_or(record.time, |session| session.0);
        let endpoint = record.endpoint.filter(|_| record.event != Event::Disconnected);
        held.session = endpoint.map(|endpoint| Box::new((connected_at, endpoint)));
        if record.event.is_about_access() {
            let Record { owner, prefixes, accepting_policies, rejecting_policies, .. } =
                record.clone();
            let names = [accepting_policies, rejecting_policies];
            let policies = policy_names.get(&names).cloned().unwrap_or_else(|| Arc::new(names));
            policy_names.insert(Arc::clone(&policies));
            let details = Details { owner, prefixes, policies };
            held.details = (details != Details::default()).then(|| Box::new(details));
            held.since_millisecond = record.since.unwrap_or(record.time).as_millisecond();
            held.address = record.address;
            let digest =
                record.key_digest.as_ref().and_then(|text| text.as_bytes().try_into().ok());
            held.key_digest = digest.unwrap_or_default();
        }
    }

    /// Records that lead an empty tracker to this state: each peer's grant, and its connection.
    pub fn state(&self) -> impl Iterator<Item = Record> {
        self.networks.iter().flat_map(move |(network, tracked)| {
            tracked.peers.iter().flat_map(move |(name, held)| {
                let granted = self.describe(network, name, held);
                let connected = held
                    .session
                    .as_ref()
                    .map(|session| session_record(&granted, Event::Connected, session.0));
                [Record { since: None, endpoint: None, ..granted }].into_iter().chain(connected)
            })
        })
    }

    /// Compares all peers of the network. `refused` has those that the node could not program.
    pub fn compare_all(
        &mut self,
        network: &Network,
        refused: &BTreeMap<String, String>,
        now: Timestamp,
        sink: Sink<'_>,
    ) {
        let tracked = self.networks.entry(network.id.clone()).or_default();
        // An edit of a rule changes no record, and must not cost a comparison of every peer.
        let essence = |policy: &'_ Policy| {
            (
                policy.name.clone(),
                policy.selector.clone(),
                [true, false].map(|accept| has_action(policy, accept)),
            )
        };
        let is_same = tracked.keys == network.keys
            && tracked.policies.all().iter().map(essence).eq(network
                .settings
                .policies
                .all()
                .iter()
                .map(essence));
        (tracked.keys, tracked.policies) =
            (network.keys.clone(), Arc::clone(&network.settings.policies));
        tracked.policy_names.retain(|names| Arc::strong_count(names) > 1);
        let gone = tracked.peers.keys().filter(|name| !network.peers.contains_key(&***name));
        let gone: Vec<Box<str>> = gone.cloned().collect();
        let changed = network.peers.iter().filter(|(name, entry)| {
            match (
                tracked.peers.get(name.as_str()),
                entry.as_ref().ok().filter(|_| !refused.contains_key(*name)),
            ) {
                (Some(held), Some(member)) => {
                    !is_same || held.compared.as_ptr() != Arc::as_ptr(member)
                }
                (held, member) => held.is_some() || member.is_some(),
            }
        });
        let changed: Vec<&str> = changed.map(|(name, _)| name.as_str()).collect();
        for name in gone.iter().map(Box::as_ref).chain(changed) {
            self.compare(network, name, refused.get(name), now, sink);
        }
    }

    pub fn compare(
        &mut self,
        network: &Network,
        name: &str,
        refusal: Option<&String>,
        now: Timestamp,
        sink: Sink<'_>,
    ) {
        let member = match (network.peers.get(name), refusal) {
            (None, _) => return self.revoke(&network.id, name, "it was removed", now, sink),
            (Some(Err(absence)), _) => {
                return self.revoke(&network.id, name, &absence.to_string(), now, sink);
            }
            (_, Some(cause)) => return self.revoke(&network.id, name, cause, now, sink),
            (Some(Ok(member)), None) => member,
        };
        let before = self.held(&network.id, name);
        let mut wanted = Record { time: in_milliseconds(now), ..self.grant(network, member) };
        wanted.endpoint = before.as_ref().and_then(|before| before.endpoint);
        // While the keys have not reached this gateway, the device keeps those that it has.
        wanted.key_digest =
            wanted.key_digest.or(before.as_ref().and_then(|before| before.key_digest.clone()));
        let records = match before {
            Some(before) => changes(before, wanted),
            None => vec![wanted],
        };
        records.into_iter().for_each(|record| self.emit(record, sink));
        if let Some(held) =
            self.networks.get_mut(&network.id).and_then(|all| all.peers.get_mut(name))
        {
            held.compared = Arc::downgrade(member);
        }
    }

    /// Revokes the peers of every network that `is_served` does not select.
    pub fn keep_only(
        &mut self,
        is_served: impl Fn(&ObjectId) -> bool,
        now: Timestamp,
        sink: Sink<'_>,
    ) {
        let gone: Vec<_> = self.networks.keys().filter(|id| !is_served(id)).cloned().collect();
        for id in gone {
            for name in self.networks[&id].peers.keys().cloned().collect::<Vec<_>>() {
                self.revoke(&id, &name, "this gateway no longer serves its Wireguard", now, sink);
            }
            self.networks.remove(&id);
        }
    }

    /// `seen` gives a peer's session as of `read_at`. A reading that is older than the last is ignored.
    pub fn compare_sessions(
        &mut self,
        network: &Network,
        read_at: SystemTime,
        seen: impl Fn(&PublicKey) -> Option<Seen>,
        sink: Sink<'_>,
    ) {
        let Some(tracked) = self.networks.get_mut(&network.id) else { return };
        let read_before = tracked.sessions_read_at;
        // A reading that seems much older shows that the clock was set back.
        if read_before
            .and_then(|last| last.duration_since(read_at).ok())
            .is_some_and(|by| by < LONGEST_READING)
        {
            return;
        }
        tracked.sessions_read_at = Some(read_at);
        let changes = network.members().filter_map(|member| {
            let (held, seen) = (tracked.peers.get(member.name.as_str())?, seen(&member.public_key));
            let change = match (held.session.as_deref(), seen) {
                (None, Some(seen)) if seen.ends > read_at => (
                    Event::Connected,
                    seen.handshake.max(read_before.unwrap_or(seen.handshake)),
                    seen.endpoint,
                ),
                (Some((_, endpoint)), None) => (Event::Disconnected, read_at, *endpoint),
                (Some((_, endpoint)), Some(seen)) if seen.ends <= read_at => {
                    (Event::Disconnected, seen.ends, *endpoint)
                }
                (Some((_, endpoint)), Some(seen)) if seen.endpoint != *endpoint => {
                    (Event::Roamed, read_at, seen.endpoint)
                }
                _ => return None,
            };
            Some((&member.name, held.session.as_ref().map(|session| session.0), change))
        });
        for (name, since, (event, time, endpoint)) in changes.collect::<Vec<_>>() {
            let Some(held) = self.held(&network.id, name) else { continue };
            let time =
                Timestamp::try_from(time).unwrap_or_default().max(since.unwrap_or(held.time));
            let record = session_record(&held, event, in_milliseconds(time));
            self.emit(Record { since, endpoint: Some(endpoint), ..record }, sink);
        }
    }

    fn revoke(
        &mut self,
        network: &ObjectId,
        name: &str,
        reason: &str,
        now: Timestamp,
        sink: Sink<'_>,
    ) {
        let Some(held) = self.held(network, name) else { return };
        let (time, reason) = (in_milliseconds(now), Some(reason.to_owned()));
        let session = self.networks[network].peers[name].session.as_ref();
        let disconnected = session.map(|session| Record {
            since: Some(session.0),
            ..session_record(&held, Event::Disconnected, time)
        });
        let revoked = Record { event: Event::Revoked, time, reason, ..held };
        [revoked].into_iter().chain(disconnected).for_each(|record| self.emit(record, sink));
    }

    fn emit(&mut self, record: Record, sink: Sink<'_>) {
        self.apply(&record);
        sink(record);
    }

    /// The peer's grant as it stands, with its present endpoint.
    pub fn held(&self, network: &ObjectId, name: &str) -> Option<Record> {
        Some(self.describe(network, name, self.networks.get(network)?.peers.get(name)?))
    }

    fn describe(&self, network: &ObjectId, name: &str, held: &Held) -> Record {
        let (none, since) =
            (Details::default(), Timestamp::from_millisecond(held.since_millisecond).ok());
        let details = held.details.as_deref().unwrap_or(&none);
        Record {
            time: since.unwrap_or_default(),
            since,
            network: Some(network.clone()),
            peer: Some(name.to_owned()),
            owner: details.owner.clone(),
            address: held.address,
            endpoint: held.session.as_ref().map(|session| session.1),
            gateway: self.gateway.clone(),
            prefixes: details.prefixes.clone(),
            accepting_policies: details.policies[0].clone(),
            rejecting_policies: details.policies[1].clone(),
            key_digest: (held.key_digest != [0; 12])
                .then(|| String::from_utf8_lossy(&held.key_digest).into_owned()),
            ..Record::default()
        }
    }

    fn grant(&self, network: &Network, member: &Member) -> Record {
        let policies = &network.settings.policies;
        let selecting = policies.selecting(&member.labels);
        let names = |accept: bool| {
            let all = selecting.iter().map(|index| &policies.all()[*index]);
            let with_action = all.filter(|policy| has_action(policy, accept));
            with_action.map(|policy| policy.name.clone()).collect()
        };
        Record {
            network: Some(network.id.clone()),
            peer: Some(member.name.clone()),
            owner: (!member.owner.is_empty()).then(|| member.owner.to_string()),
            address: member.addresses.first().copied(),
            gateway: self.gateway.clone(),
            prefixes: member.prefixes().skip(1).collect(),
            accepting_policies: names(true),
            rejecting_policies: names(false),
            key_digest: network.keys.as_ref().map(|keys| {
                let preshared = keys.preshared_keys.get(&member.name);
                fingerprint(keys.private_key.public_key(), member.public_key, preshared)
            }),
            ..Record::default()
        }
    }
}

fn has_action(policy: &Policy, accept: bool) -> bool {
    policy.rules.iter().any(|rule| rule.accepts() == accept)
}

/// The records that lead from one grant of a peer to the next.
fn changes(before: Record, after: Record) -> Vec<Record> {
    let time = after.time;
    if (&before.owner, before.address, &before.prefixes)
        != (&after.owner, after.address, &after.prefixes)
    {
        let reason = Some("its owner, addresses or routes have changed".to_owned());
        let revoked = Record { event: Event::Revoked, time, reason: reason.clone(), ..before };
        return vec![revoked, Record { reason, ..after }];
    }
    let after = Record { since: before.since, ..after };
    let mut records = Vec::new();
    if before.key_digest != after.key_digest {
        records.push(Record { event: Event::KeyChanged, ..after.clone() });
    }
    for (these, not_those, event, what) in [
        (
            &before.accepting_policies,
            &after.accepting_policies,
            Event::Revoked,
            "Accept rules no longer apply",
        ),
        (
            &after.rejecting_policies,
            &before.rejecting_policies,
            Event::Revoked,
            "Reject rules apply",
        ),
        (
            &after.accepting_policies,
            &before.accepting_policies,
            Event::Granted,
            "Accept rules apply",
        ),
        (
            &before.rejecting_policies,
            &after.rejecting_policies,
            Event::Granted,
            "Reject rules no longer apply",
        ),
    ] {
        records.extend(these.iter().filter(|name| !not_those.contains(name)).map(|name| Record {
            event,
            policy: Some(name.clone()),
            reason: Some(format!("WireguardPolicy {name}: its {what}")),
            ..after.clone()
        }));
    }
    records
}

/// The fields of `held` that every record has.
pub fn session_record(held: &Record, event: Event, time: Timestamp) -> Record {
    Record {
        time,
        event,
        network: held.network.clone(),
        peer: held.peer.clone(),
        owner: held.owner.clone(),
        address: held.address,
        endpoint: held.endpoint,
        gateway: held.gateway.clone(),
        ..Record::default()
    }
}

#[cfg(test)]
mod tests;
