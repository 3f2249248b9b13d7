//! The history as the rest of the process sees it. No method but the queries and `write_flows` waits
//! for a disk.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use jiff::Timestamp;
use parking_lot::Mutex;
use wgnode_api::ObjectId;
use wgnode_core::desired::Network;
use wgnode_core::keys::PublicKey;

use super::flow_peers::FlowPeers;
use super::query::Selection;
use super::record::Record;
use super::tracker::{Seen, Sink, Tracker};
use super::writer::Writer;

const FOLDER: &str = "history";
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// A new peer is served only after the controller's write, so its maker is remembered for a while.
const ACTOR_LIFETIME: Duration = Duration::from_secs(10);
const MOST_ACTORS: usize = 1000;

#[derive(Clone)]
pub struct History(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    writer: Writer,
}

struct State {
    tracker: Tracker,
    flow_peers: FlowPeers,
    /// Who has just changed a peer (false) or a policy (true).
    actors: HashMap<(bool, ObjectId), (String, Instant)>,
    /// Whether the gateway has made a pass.
    has_begun: bool,
}

impl History {
    /// Replays what an earlier process has left, and starts the thread that writes.
    pub fn open(state_dir: &Path, gateway: &str, mib: u32) -> Result<Self> {
        let writer = Writer::new(state_dir.join(FOLDER), u64::from(mib) << 20);
        let mut tracker = Tracker::new(gateway);
        if let Err(error) = writer.replay(|record| tracker.apply(record)) {
            tracing::warn!("cannot read the history, so its peers count as new: {error}");
        }
        let state = State {
            tracker,
            flow_peers: FlowPeers::new(gateway),
            actors: HashMap::new(),
            has_begun: false,
        };
        let shared = Arc::new(Shared { state: Mutex::new(state), writer });
        let own = Arc::clone(&shared);
        let state = move |shared: &Shared| {
            let mut lines = Vec::new();
            shared.state.lock().tracker.state().for_each(|record| record.append_to(&mut lines));
            lines
        };
        let thread = std::thread::Builder::new().name("history".to_owned());
        thread
            .spawn(move || own.writer.run(|| state(&own)))
            .context("starting the history's thread")?;
        Ok(Self(shared))
    }

    /// Names who has just changed a peer or a policy. `None` if that is not known.
    pub fn note_actor(&self, is_policy: bool, object: ObjectId, actor: Option<String>) {
        let actors = &mut self.0.state.lock().actors;
        if actors.len() >= MOST_ACTORS {
            actors.retain(|_, (_, at)| at.elapsed() < ACTOR_LIFETIME);
        }
        match actor.filter(|_| actors.len() < MOST_ACTORS) {
            Some(actor) => actors.insert((is_policy, object), (actor, Instant::now())),
            None => actors.remove(&(is_policy, object)),
        };
    }

    /// Stores a `changed` record, which no pass would find.
    pub fn note_change(&self, record: Record) {
        let gateway = self.0.state.lock().tracker.gateway.clone();
        self.0.writer.push(&Record { gateway, ..record });
    }

    /// After a full pass. `refused` has the peers that the node could not program.
    pub fn note_network(&self, network: &Network, refused: &BTreeMap<String, String>) {
        self.update(Some(network), true, |tracker, sink| {
            tracker.compare_all(network, refused, Timestamp::now(), sink)
        });
    }

    /// After a pass that has changed only these peers.
    pub fn note_peers(&self, network: &Network, names: &[String]) {
        self.update(Some(network), false, |tracker, sink| {
            names
                .iter()
                .for_each(|name| tracker.compare(network, name, None, Timestamp::now(), sink));
        });
    }

    pub fn note_sessions(
        &self,
        network: &Network,
        read_at: SystemTime,
        seen: impl Fn(&PublicKey) -> Option<Seen>,
    ) {
        self.update(Some(network), false, |tracker, sink| {
            tracker.compare_sessions(network, read_at, seen, sink)
        });
    }

    /// Ends a full pass: every other network is no longer served.
    pub fn keep_only(&self, is_served: impl Fn(&ObjectId) -> bool) {
        self.update(None, false, |tracker, sink| {
            tracker.keep_only(&is_served, Timestamp::now(), sink)
        });
        let mut state = self.0.state.lock();
        state.flow_peers.end(|_, peer| !peer.network.as_ref().is_some_and(&is_served));
        state.has_begun = true;
    }

    fn update(
        &self,
        network: Option<&Network>,
        is_full: bool,
        compare: impl FnOnce(&mut Tracker, Sink<'_>),
    ) {
        let State { tracker, flow_peers, actors, .. } = &mut *self.0.state.lock();
        let logged = network.filter(|network| network.settings.flow_log);
        let mut changed = HashSet::new();
        compare(tracker, &mut |mut record| {
            let actor = |is_policy, name: &Option<String>| {
                let (actor, at) =
                    actors.get(&(is_policy, record.network.as_ref()?.sibling(name.as_ref()?)))?;
                (at.elapsed() < ACTOR_LIFETIME && record.event.is_about_access())
                    .then_some((at, actor))
            };
            let latest = actor(true, &record.policy).max(actor(false, &record.peer));
            record.actor = latest.map(|(_, actor)| actor.clone());
            self.0.writer.push(&record);
            changed.extend(record.peer.filter(|_| logged.is_some()));
        });
        let Some(network) = network else { return };
        let is_own = |peer: &Record| peer.network.as_ref() == Some(&network.id);
        if logged.is_none() {
            return flow_peers.end(|_, peer| is_own(peer));
        }
        flow_peers.set_services(&network.services);
        let member = |name: &String| network.peers.get(name)?.as_ref().ok();
        if !changed.is_empty() {
            flow_peers.end(|id, peer| {
                let name =
                    peer.peer.as_ref().filter(|name| is_own(peer) && changed.contains(*name));
                name.is_some_and(|name| {
                    member(name).is_none_or(|member| network.id_of(member) != id)
                })
            });
        }
        let unknown = network.members().take_while(|_| is_full).filter(|member| {
            flow_peers.get(network.id_of(member)).is_none_or(|peer| !peer.is_served)
        });
        for member in unknown.chain(changed.iter().filter_map(member)).collect::<Vec<_>>() {
            let grant = tracker.held(&network.id, &member.name);
            grant.iter().for_each(|grant| flow_peers.set(network.id_of(member), grant));
        }
    }

    /// Whether some peer's flows are logged. `None` before the first pass.
    pub fn logs_flows(&self) -> Option<bool> {
        let state = self.0.state.lock();
        state.has_begun.then(|| !state.flow_peers.is_empty())
    }

    pub fn flow_peers(&self) -> FlowPeers {
        self.0.state.lock().flow_peers.clone()
    }

    /// Call it once the flows of the peers that had ended in `scanned` are written.
    pub fn forget_flow_peers(&self, scanned: &FlowPeers) {
        self.0.state.lock().flow_peers.forget_ended(scanned);
    }

    pub fn write_flows(&self, records: impl Iterator<Item = Record>) {
        let mut lines = Vec::new();
        records.for_each(|record| record.append_to(&mut lines));
        self.0.writer.write_flows(&lines);
    }

    /// Until this is called, records are only stored. The first line that `up` prints is its own.
    pub fn start_printing(&self) {
        self.0.writer.start_printing();
    }

    pub fn flush(&self) {
        self.0.writer.flush(FLUSH_TIMEOUT);
    }

    /// How many records could not be stored since this process started.
    pub fn dropped(&self) -> u64 {
        self.0.writer.dropped()
    }

    /// Offers the stored records to `selection`, and those of the peers that have access now.
    pub fn read(&self, selection: &mut Selection) -> Result<()> {
        self.flush();
        let Writer { events, flows, .. } = &self.0.writer;
        for files in [events].into_iter().chain(selection.wants_flows().then_some(flows)) {
            let since = selection.earliest().into();
            files.read(since, |line| selection.offer_line(line)).context("reading the history")?;
        }
        if selection.wants_holders() {
            self.0.state.lock().tracker.state().for_each(|record| selection.offer_current(record));
        }
        Ok(())
    }

    /// The time of the oldest record of events and of flows, where older ones have been removed.
    pub fn kept_since(&self) -> [Option<Timestamp>; 2] {
        [&self.0.writer.events, &self.0.writer.flows].map(|files| {
            Some(serde_json::from_str::<Record>(&files.first_after_a_gap()?).ok()?.time)
        })
    }
}
