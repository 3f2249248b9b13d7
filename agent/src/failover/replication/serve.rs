//! The holder's end of replication.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::broadcast::Receiver;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::task::{JoinSet, block_in_place, yield_now};
use tokio::time::{Instant, sleep, timeout};
use wgnode_api::ObjectId;

use super::replica::{Directory, Replica};
use crate::failover::wire::{ENTRIES_AT_ONCE, NAMES_AT_ONCE, PATIENCE, Stream, Update};

/// A snapshot renews the standby's flows before they expire, and removes those whose end it has missed.
const SNAPSHOT_EVERY: Duration = Duration::from_secs(60);
/// The same after changes have been lost.
const SNAPSHOT_AFTER_LOSS: Duration = Duration::from_secs(2);
/// The most connections that have yet to authenticate, and how long each may take.
const MOST_STRANGERS: usize = 256;
const AUTHENTICATION: Duration = Duration::from_secs(2);

pub async fn serve(listener: TcpListener, directory: Arc<Directory>) {
    let (mut strangers, mut standbys) = (JoinSet::new(), JoinSet::new());
    loop {
        tokio::select! {
            accepted = listener.accept(), if strangers.len() < MOST_STRANGERS => match accepted {
                Ok((socket, _)) => {
                    strangers.spawn(timeout(AUTHENTICATION, authenticate(socket, Arc::clone(&directory))));
                }
                Err(_) => sleep(AUTHENTICATION).await,
            },
            Some(result) = strangers.join_next() => match result {
                Ok(Ok(Ok((stream, replica)))) => _ = standbys.spawn(send(stream, replica, Arc::clone(&directory))),
                Ok(Ok(Err(error))) => directory.drops.note(&error),
                _ => {}
            },
            Some(_) = standbys.join_next() => {}
        }
    }
}

async fn authenticate(
    socket: TcpStream,
    directory: Arc<Directory>,
) -> Result<(Stream<TcpStream>, Arc<Replica>)> {
    socket.set_nodelay(true)?;
    let mut stream =
        Stream::accept(socket, |key| directory.pairings.lock().get(&key).cloned()).await?;
    let network: ObjectId = stream.receive().await?;
    let replica = directory.replicas.lock().get(&network).cloned();
    Ok((stream, replica.context("the network is not served")?))
}

/// Ends when the standby is gone or too far behind, or the network's device has changed.
async fn send(
    mut stream: Stream<TcpStream>,
    replica: Arc<Replica>,
    directory: Arc<Directory>,
) -> Result<()> {
    let mut updates = replica.updates.subscribe();
    loop {
        let lost = directory.maps.lost_changes();
        send_snapshot(&mut stream, &replica, &directory, &mut updates).await?;
        let sent_at = Instant::now();
        let pause = || {
            if directory.maps.lost_changes() == lost { SNAPSHOT_EVERY } else { SNAPSHOT_AFTER_LOSS }
        };
        while sent_at.elapsed() < pause() {
            match timeout(PATIENCE / 5, updates.recv()).await {
                Ok(update) => stream.send(&*update?).await?,
                Err(_) => stream.send(&Update::Keepalive).await?,
            }
            let current = directory.replicas.lock().get(&replica.network).cloned();
            ensure!(
                current.is_some_and(|current| Arc::ptr_eq(&current, &replica)),
                "it has changed"
            );
        }
    }
}

/// Only the flows' keys are held in memory, and changes go on being sent in between.
async fn send_snapshot(
    stream: &mut Stream<TcpStream>,
    replica: &Replica,
    directory: &Directory,
    updates: &mut Receiver<Arc<Update>>,
) -> Result<()> {
    stream.send(&Update::SnapshotBegins).await?;
    let sessions = replica.sessions.lock().all();
    for some in sessions.chunks(ENTRIES_AT_ONCE) {
        stream.send(&Update::Sessions(some.into())).await?;
    }
    let mut openings = directory.maps.opened.on_device(replica.device.index).peekable();
    while openings.peek().is_some() {
        stream.send(&Update::Openings(openings.by_ref().take(NAMES_AT_ONCE).collect())).await?;
        yield_now().await;
    }
    let (mappings, mut keys) = (&directory.maps.mappings, Vec::new());
    block_in_place(|| mappings.for_each(&replica.device, |key| keys.push(key)))?;
    for keys in keys.chunks(ENTRIES_AT_ONCE) {
        loop {
            match updates.try_recv() {
                Err(TryRecvError::Empty) => break,
                update => stream.send(&*update?).await?,
            }
        }
        let flows = keys.iter().filter_map(|key| mappings.read(&replica.device, *key));
        stream.send(&Update::Flows(flows.collect())).await?;
        yield_now().await;
    }
    stream.send(&Update::SnapshotEnds).await
}
