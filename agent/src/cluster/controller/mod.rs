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
use futures::{FutureExt, StreamExt};

use self::leader::Election;
use self::queue::Queue;
use self::world::World;
use super::client::{self, Requests};
use crate::signals::Stop;

/// The most changes taken in between two reconciles, so that a flood of them starves none.
const CHANGES_AT_ONCE: usize = 20_000;

pub async fn run(namespace: String) -> Result<()> {
    let mut stop = Stop::listen()?;
    let requests = Requests(client::connect().await?);
    let mut election = Election::new(requests.clone(), &namespace)?;
    let campaign = async {
        loop {
            election.win().await;
            tracing::info!("leading");
            // The work is a task of its own, so that a long computation cannot delay the renewals.
            let mut work = tokio::task::JoinSet::new();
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
    let mut changes = world::changes(&requests, &namespace);
    let mut world = World::new(requests, namespace);
    let mut queue = Queue::default();
    let mut has_started = false;
    loop {
        let due = async {
            if world.is_whole() { queue.due().await } else { std::future::pending().await }
        };
        tokio::select! {
            Some(change) = changes.next() => world.apply(change, &mut queue),
            () = due => {}
        }
        for change in
            std::iter::from_fn(|| changes.next().now_or_never().flatten()).take(CHANGES_AT_ONCE)
        {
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
