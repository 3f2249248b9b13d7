//! One network on this gateway: holds its addresses, and runs the tasks of a holder or a standby.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::Instant;
use wgnode_api::ObjectId;
use wgnode_core::keys::PublicKey;

use super::election::{Election, LIFETIME};
use super::local::LocalNetwork;
use super::members::Link;
use super::replication::{self, Directory, Progress, Replica};
use super::wake::wake;
use super::wire::{Notice, network_number};
use crate::node::floating::{self, HeldAddresses, Placed};

const RENEW_EVERY: Duration = Duration::from_secs(1);
/// An announcement may be lost, or be followed by an old holder's answer. So it is repeated for this long.
const ANNOUNCE_FOR: Duration = Duration::from_secs(10);
/// How long a new holder still takes the last one's changes.
const LAST_CHANGES: Duration = Duration::from_secs(1);

pub struct Network {
    pub number: u64,
    pub election: Election,
    pub replica: Option<Arc<Replica>>,
    /// Why the addresses could not be held.
    pub error: Option<String>,
    /// The holder's key and the task that follows it.
    following: Option<(PublicKey, JoinSet<()>)>,
    /// Since when this node has served the network, and a holder's tasks.
    serving: Option<(Instant, JoinSet<()>)>,
    /// Whether the clients' sessions are with another gateway.
    has_clients_elsewhere: bool,
    announce_until: Option<Instant>,
}

impl Network {
    pub fn new(id: &ObjectId) -> Self {
        Self {
            number: network_number(id),
            election: Election::default(),
            replica: None,
            error: None,
            following: None,
            serving: None,
            has_clients_elsewhere: false,
            announce_until: None,
        }
    }

    /// Starts anew, with the sessions that are known, if the network's device has changed.
    pub fn follow_device(&mut self, id: &ObjectId, local: &LocalNetwork, directory: &Directory) {
        if self.replica.as_ref().map(|replica| &replica.device)
            == local.device.as_ref().map(|(device, _)| device)
        {
            return;
        }
        let sessions = self.replica.take().map(|old| std::mem::take(&mut *old.sessions.lock()));
        self.replica = local
            .device
            .clone()
            .map(|device| Arc::new(Replica::new(id.clone(), device, sessions.unwrap_or_default())));
        (self.following, self.serving) = (None, None);
        let mut replicas = directory.replicas.lock();
        replicas.remove(id);
        replicas.extend(self.replica.clone().map(|replica| (id.clone(), replica)));
    }

    pub fn progress(&self) -> Progress {
        let replica =
            self.replica.as_ref().filter(|_| self.following.is_some() && self.serving.is_none());
        replica.map(|replica| replica.progress.lock().clone()).unwrap_or_default()
    }

    /// `holder` is the way to the holder, if it exchanges heartbeats.
    pub fn stand_by(&mut self, holder: Option<&Link>, directory: &Arc<Directory>) {
        self.has_clients_elsewhere = true;
        let Some(replica) = &self.replica else { return };
        replica.is_holder.store(false, Relaxed);
        let was_serving = self.serving.take().is_some();
        if was_serving
            || self.following.as_ref().map(|(key, _)| *key) != holder.map(|link| link.pairing.other)
        {
            *replica.progress.lock() = Progress::default();
            self.following = holder.map(|Link { address, pairing, .. }| {
                let mut task = JoinSet::new();
                task.spawn(replication::follow(
                    *address,
                    pairing.clone(),
                    Arc::clone(replica),
                    Arc::clone(directory),
                ));
                (pairing.other, task)
            });
        }
    }

    pub fn serve(&mut self, directory: &Arc<Directory>, now: Instant) {
        let Some(replica) = &self.replica else { return };
        let (since, _) = self.serving.get_or_insert_with(|| {
            replica.is_holder.store(true, Relaxed);
            let mut tasks = JoinSet::new();
            if std::mem::take(&mut self.has_clients_elsewhere) {
                tasks.spawn(wake(Arc::clone(replica), Arc::clone(directory)));
            }
            tasks.spawn(replication::track(Arc::clone(replica)));
            (now, tasks)
        });
        self.following.take_if(|_| now >= *since + LAST_CHANGES);
    }

    /// Announces the addresses with the next renewals, since another gateway may have answered for them.
    pub fn defend(&mut self, now: Instant) {
        self.announce_until = Some(now + ANNOUNCE_FOR);
    }

    /// Adds or renews the addresses that need it, and with `may_take` also those that have lapsed.
    pub async fn hold(
        &mut self,
        placed: &[Placed],
        may_take: bool,
        held: &mut HeldAddresses,
        now: Instant,
    ) -> Result<()> {
        for one in placed {
            let is_new = !is_held(held, one, now);
            let is_due = held.renewed_at(one).is_none_or(|at| now >= at + RENEW_EVERY);
            if !is_due || is_new && !may_take {
                continue;
            }
            held.hold(*one, Some(LIFETIME)).await?;
            if is_new {
                tracing::info!("took the address {}", one.address);
                self.defend(now);
            }
            // Both fail without CAP_NET_RAW, which `doctor` reports.
            if self.announce_until.is_some_and(|until| now < until) {
                floating::announce(*one).ok();
            }
            if let Some(term) = self.election.term() {
                let notice = Notice { address: one.address, term: term.number };
                floating::broadcast(one.link, Notice::ETHER_TYPE, &notice.encode()).ok();
            }
        }
        Ok(())
    }
}

/// Whether the address has been renewed so lately that no standby can have waited it out.
pub fn is_held(held: &HeldAddresses, placed: &Placed, now: Instant) -> bool {
    held.renewed_at(placed).is_some_and(|at| now + 2 * RENEW_EVERY < at + LIFETIME)
}
