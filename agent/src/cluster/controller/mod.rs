//! `wgnode controller`: gives out keys, addresses, configs and Services, and writes status.
//!
//! One task reconciles one network at a time, from copies of the objects that its own writes update
//! at once. So it never races itself, and each write is conditional on what it saw.

pub(super) mod conditions;
pub(super) mod configs;
pub(super) mod endpoint;
mod events;
mod gateways;
pub(super) mod keys;
mod leader;
mod network;
mod network_status;
mod peer_status;
mod peers;
mod queue;
pub(super) mod secrets;
pub(super) mod service;
pub(super) mod slices;
mod world;

use anyhow::Result;
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::leader::Election;
use self::queue::Queue;
use self::world::World;
use super::client::{self, Requests};
use crate::signals::Stop;

/// The most changes that wait for a pass to end. No more are taken in between two passes, so that a
/// flood of them starves none.
const BACKLOG: usize = 10_000;

pub async fn run(namespace: String) -> Result<()> {
    let mut stop = Stop::listen()?;
    let requests = Requests(client::connect().await?);
    let mut election = Election::new(requests.clone(), &namespace)?;
    let campaign = async {
        loop {
            election.win().await;
            tracing::info!("leading");
            // The work is a task of its own, so that a long computation cannot delay the renewals.
            let mut work = JoinSet::new();
            work.spawn(lead(requests.clone(), namespace.clone()));
            tokio::select! {
                () = election.hold() => tracing::warn!("no longer leading"),
                ended = work.join_next() => return anyhow::anyhow!("the controller stopped: {ended:?}"),
            }
        }
    };
    let failure = tokio::select! {
        () = stop.asked() => None,
        failure = campaign => Some(failure),
    };
    election.resign().await;
    failure.map_or(Ok(()), Err)
}

async fn lead(requests: Requests, namespace: String) {
    // A watch reads ahead only while it is polled. Without a task of its own, each pass would learn
    // of a change or two, and lose its writes to all the rest.
    let (sender, mut changes) = mpsc::channel(BACKLOG);
    let (mut watches, mut reader) = (world::changes(&requests, &namespace), JoinSet::new());
    reader.spawn(async move {
        while let Some(change) = watches.next().await
            && sender.send(change).await.is_ok()
        {}
    });
    let mut world = World::new(requests, namespace);
    let mut queue = Queue::default();
    let mut has_started = false;
    loop {
        let due = async {
            if world.is_whole() { queue.due().await } else { std::future::pending().await }
        };
        tokio::select! {
            change = changes.recv() => match change {
                Some(change) => world.apply(change, &mut queue),
                None => return,
            },
            () = due => {}
        }
        for change in std::iter::from_fn(|| changes.try_recv().ok()).take(BACKLOG) {
            world.apply(change, &mut queue);
        }
        if !world.is_whole() {
            continue;
        }
        if !std::mem::replace(&mut has_started, true) {
            tracing::info!("ready: every resource is listed");
        }
        if let Some(id) = queue.take() {
            let result = network::reconcile(&mut world, &id).await;
            queue.done(id, result);
        }
    }
}
