//! Carries out the schedule on a network's device.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::stream::{StreamExt, pending, select_all, unfold};
use tokio::time::{Instant, timeout_at};
use wgnode_abi::protocol::UDP;
use wgnode_core::pool::Family;

use super::dead_data::Listener;
use super::schedule::{Call, CallKind, Round, Schedule};
use crate::failover::replication::{Directory, Replica};
use crate::node::datapath::{Conntrack, FailoverMaps};
use crate::node::wireguard::{DeviceHandle, SESSION_LIFETIME, Wake};

/// The least time between two rounds, each of which reads the device.
const PAUSE: Duration = Duration::from_millis(5);

/// Never returns, since a peer that got only its endpoint needs its source for as long as this
/// gateway is the holder.
pub async fn wake(replica: Arc<Replica>, directory: Arc<Directory>) {
    let mut entries = Entries {
        maps: &directory.maps,
        port: replica.device.listen_port,
        indices: HashSet::new(),
        clients: HashSet::new(),
    };
    if let Err(error) = run(&replica, &mut entries).await {
        tracing::warn!(
            "Wireguard {}: {error:#}; its clients reconnect by themselves",
            replica.network
        );
    }
    entries.indices.drain().for_each(|index| directory.maps.set_dead(index, false));
    std::future::pending().await
}

async fn run(replica: &Replica, entries: &mut Entries<'_>) -> Result<()> {
    let (sessions, is_embedded) =
        (replica.sessions.lock().all(), matches!(replica.handle, DeviceHandle::Userspace(_)));
    let mut schedule = Schedule::new(sessions, &replica.device.floating.clients, is_embedded);
    entries.indices.extend(schedule.dead_indices());
    entries.indices.iter().for_each(|index| entries.maps.set_dead(*index, true));
    // Without CAP_NET_RAW there is no listener, and `doctor` says so.
    let listeners =
        Family::ALL.into_iter().filter_map(|family| Listener::open(family, entries.maps).ok());
    let streams = listeners
        .map(|listener| unfold(listener, async |one| Some((one.next().await, one))).boxed());
    let mut dead_data = pin!(select_all(streams).chain(pending()));

    let (end, mut earliest) = (Instant::now() + SESSION_LIFETIME, Instant::now());
    while Instant::now() < end {
        let mut due = schedule.next_round(Instant::now()).unwrap_or(end).max(earliest);
        if due == end && entries.indices.is_empty() {
            break;
        }
        while Instant::now() < due
            && let Ok(Some(data)) = timeout_at(due, dead_data.next()).await
        {
            if data.gateway.port() == entries.port {
                schedule.note_data(data.index, data.client, data.gateway.ip(), Instant::now());
                due = due.min(earliest);
            }
        }
        let started = Instant::now();
        let (_, sessions) = replica.handle.read().await?;
        earliest = Instant::now() + PAUSE.max(started.elapsed());
        let has_session =
            |peer: &_| sessions.get(peer).is_some_and(|found| found.handshake.is_some());
        let round = schedule.round(has_session, Instant::now());
        entries.apply(&round);
        replica.handle.reset(&round.resets).await?;
        let wake = |call: &Call| Wake {
            peer: call.peer,
            endpoint: call.client,
            initiates: call.kind != CallKind::EndpointOnly,
        };
        replica.handle.wake(&round.calls.iter().map(wake).collect::<Vec<_>>()).await?;
    }
    Ok(())
}

/// What this task has put into the maps. Dropping it takes that out.
struct Entries<'a> {
    maps: &'a FailoverMaps,
    port: u16,
    indices: HashSet<u32>,
    clients: HashSet<SocketAddr>,
}

impl Entries<'_> {
    fn apply(&mut self, round: &Round) {
        for index in round.spent_indices.iter().filter(|index| self.indices.remove(index)) {
            self.maps.set_dead(*index, false);
        }
        for call in round.ended_calls.iter().filter(|call| self.clients.remove(&call.client)) {
            self.maps.set_wake_source(self.port, call.client, None);
        }
        let mut conntrack = Conntrack::default();
        for Call { client, gateway, kind, .. } in &round.calls {
            // With kube-proxy on this very node, the client knows another address and port.
            let own = SocketAddr::new(*gateway, self.port);
            let addressed =
                (*kind == CallKind::ByIndex).then(|| conntrack.addressed(UDP, *client, own));
            self.maps.set_wake_source(self.port, *client, addressed.flatten().or(Some(own)));
            self.clients.insert(*client);
        }
    }
}

impl Drop for Entries<'_> {
    fn drop(&mut self) {
        self.indices.iter().for_each(|index| self.maps.set_dead(*index, false));
        self.clients.iter().for_each(|client| self.maps.set_wake_source(self.port, *client, None));
    }
}
