//! The standby's end of replication.

use std::collections::HashSet;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpStream;
use tokio::task::{block_in_place, yield_now};
use tokio::time::{sleep, timeout};
use wgnode_core::keys::PublicKey;

use super::replica::{Directory, Replica};
use crate::failover::wire::{Pairing, Stream, Update};
use crate::node::datapath::FlowKey;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(200);

/// What the snapshot under way has named so far. It holds only flows that are in the maps.
#[derive(Default)]
struct Named {
    peers: HashSet<PublicKey>,
    flows: HashSet<FlowKey>,
    error: Option<String>,
}

/// Once this node is the holder itself, it goes on until the stream ends, for the last changes.
pub async fn follow(
    holder: SocketAddr,
    pairing: Pairing,
    replica: Arc<Replica>,
    directory: Arc<Directory>,
) {
    while !replica.is_holder.load(Relaxed) {
        let Err(error) = receive(holder, &pairing, &replica, &directory).await;
        directory.drops.note(&error);
        {
            let mut progress = replica.progress.lock();
            progress.is_complete = false;
            progress.error = Some(format!("no state comes from {holder}: {error:#}"));
        }
        sleep(RETRY).await;
    }
}

async fn receive(
    holder: SocketAddr,
    pairing: &Pairing,
    replica: &Replica,
    directory: &Directory,
) -> Result<Infallible> {
    let connect = async { Stream::connect(TcpStream::connect(holder).await?, pairing).await };
    let mut stream = timeout(CONNECT_TIMEOUT, connect).await.context("it does not answer")??;
    stream.send(&replica.network).await?;
    let (mappings, mut snapshot) = (&directory.maps.mappings, None::<Named>);
    loop {
        match stream.receive().await? {
            Update::SnapshotBegins => {
                replica.progress.lock().has_connected = true;
                snapshot = Some(Named::default());
            }
            Update::Sessions(sessions) if !replica.is_holder.load(Relaxed) => {
                let mut table = replica.sessions.lock();
                let handshakes = sessions.iter().filter(|session| table.merge(**session)).count();
                replica.progress.lock().handshakes += handshakes as u64;
                let keys = sessions.iter().map(|session| PublicKey(session.public_key));
                if let Some(named) = &mut snapshot {
                    named.peers.extend(keys.filter(|key| table.get(key).is_some()));
                }
            }
            Update::Flows(flows) => {
                for written in flows.iter().map(|flow| mappings.write(&replica.device, flow)) {
                    let error =
                        written.as_ref().err().map(|error| format!("flows are missing: {error:#}"));
                    match &mut snapshot {
                        Some(named) if error.is_none() => named.flows.extend(written?),
                        Some(named) => named.error = error,
                        None if error.is_some() => replica.progress.lock().error = error,
                        None => {}
                    }
                }
                yield_now().await;
            }
            Update::Openings(openings) => {
                let copy = |one| directory.maps.opened.replicate(replica.device.index, one);
                if let Err(error) = openings.into_iter().try_for_each(copy) {
                    replica.progress.lock().error = Some(format!("hosts are missing: {error:#}"));
                }
                yield_now().await;
            }
            Update::SnapshotEnds if let Some(named) = snapshot.take() => {
                block_in_place(|| finish(named, replica, directory))?;
            }
            Update::SnapshotEnds | Update::Sessions(_) | Update::Keepalive => {}
        }
    }
}

/// Removes what the snapshot has not named, unless this node has become the holder and has its own.
fn finish(named: Named, replica: &Replica, directory: &Directory) -> Result<()> {
    let (mappings, is_standby) = (&directory.maps.mappings, || !replica.is_holder.load(Relaxed));
    if is_standby() {
        replica.sessions.lock().retain(|key| named.peers.contains(key));
    }
    mappings.for_each(&replica.device, |key| {
        if !named.flows.contains(&key) && is_standby() {
            mappings.remove(key);
        }
    })?;
    let mut progress = replica.progress.lock();
    (progress.is_complete, progress.error) = (true, named.error);
    Ok(())
}
