//! Passes what the programs report on to the networks that it concerns.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aya::maps::{MapData, RingBuf};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::yield_now;
use tokio::time::sleep;

use super::replica::{Directory, Replica};
use crate::failover::wire::{ENTRIES_AT_ONCE, NAMES_AT_ONCE, Update};
use crate::node::datapath::FailoverEvents;

/// The pause in which records collect. A program reports a change just before it makes it.
const PAUSE: Duration = Duration::from_millis(5);
/// More than a ring holds. A round must end even if the programs fill it as fast as it is read.
const RECORDS_PER_ROUND: usize = 4096;

pub async fn feed(events: FailoverEvents, directory: Arc<Directory>) -> io::Result<()> {
    let both = (handshakes(events.handshakes, &directory), flows(events.changed_flows, &directory));
    tokio::try_join!(both.0, both.1, openings(&directory)).map(drop)
}

fn register(ring: RingBuf<MapData>) -> io::Result<AsyncFd<RingBuf<MapData>>> {
    // SAFETY: the ring owns its descriptor, and is never replaced.
    Ok(unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }?)
}

async fn handshakes(ring: RingBuf<MapData>, directory: &Directory) -> io::Result<()> {
    let mut ring = register(ring)?;
    loop {
        let (records, replicas) =
            (drain(&mut ring, FailoverEvents::handshake).await?, replicas(directory));
        for sent in records {
            // kube-proxy on this node may have changed the port, and then it may be any network's.
            let has_port =
                |replica: &&Arc<Replica>| replica.device.listen_port.to_be() == sent.from.port;
            let is_known = replicas.iter().any(|replica| has_port(&replica));
            let concerned = replicas.iter().filter(|replica| !is_known || has_port(replica));
            concerned
                .filter(|one| one.is_holder.load(Relaxed))
                .for_each(|one| one.note_handshake(sent));
        }
    }
}

async fn flows(ring: RingBuf<MapData>, directory: &Directory) -> io::Result<()> {
    let mut ring = register(ring)?;
    loop {
        let keys = drain(&mut ring, FailoverEvents::changed_flow).await?;
        sleep(PAUSE).await;
        for replica in replicas(directory) {
            if !replica.has_standbys() || replica.device.floating.masquerade.is_empty() {
                continue;
            }
            for keys in keys.chunks(ENTRIES_AT_ONCE) {
                let read = |key: &_| directory.maps.mappings.read(&replica.device, *key);
                replica.publish(Update::Flows(keys.iter().filter_map(read).collect()));
                yield_now().await;
            }
        }
    }
}

async fn openings(directory: &Directory) -> io::Result<()> {
    let mut changes = directory.maps.opened.subscribe();
    loop {
        let Ok(first) = changes.recv().await else { continue };
        sleep(PAUSE).await;
        let waiting = std::iter::from_fn(|| changes.try_recv().ok()).take(RECORDS_PER_ROUND);
        let all: Vec<_> = [first].into_iter().chain(waiting).collect();
        for replica in replicas(directory).iter().filter(|replica| replica.has_standbys()) {
            let own = all.iter().filter(|(device, _)| *device == replica.device.index);
            let own: Vec<_> = own.map(|(_, opening)| opening.clone()).collect();
            own.chunks(NAMES_AT_ONCE)
                .for_each(|some| replica.publish(Update::Openings(some.into())));
        }
    }
}

fn replicas(directory: &Directory) -> Vec<Arc<Replica>> {
    directory.replicas.lock().values().cloned().collect()
}

async fn drain<T>(
    ring: &mut AsyncFd<RingBuf<MapData>>,
    parse: fn(&[u8]) -> Option<T>,
) -> io::Result<Vec<T>> {
    let mut ready = ring.readable_mut().await?;
    let records = std::iter::from_fn(|| ready.get_inner_mut().next().map(|record| parse(&record)));
    let records: Vec<_> = records.take(RECORDS_PER_ROUND).collect();
    if records.len() < RECORDS_PER_ROUND {
        ready.clear_ready();
    }
    Ok(records.into_iter().flatten().collect())
}
