//! `wgnode controller`: gives out keys, addresses, configs and Services, and writes status.
//!
//! One task reconciles one network at a time, from copies of the objects that its own writes update
//! at once. So it never races itself, and each write is conditional on what it saw.

mod cache;
mod configs;
mod events;
mod gateways;
mod keys;
mod leader;
mod network;
mod network_status;
mod peer_status;
mod peers;
mod queue;
mod routing;
mod secrets;
mod service;
mod slices;
mod websocket;

use std::time::Instant;

use anyhow::Result;
use futures::StreamExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use wgnode_api::Wireguard;
use wgnode_core::bounds::Bounds;

use self::cache::ControllerCache;
use self::leader::Election;
use self::queue::Queue;
use crate::kube::client::{self, Requests};
use crate::signals::Stop;
use crate::telemetry::{self, Pass};

/// The most changes that wait for a pass to end. No more are taken in between two passes, so that a
/// flood of them starves none.
const BACKLOG: usize = 10_000;

#[derive(Clone)]
pub struct Options {
    /// The namespace that wgnode is installed in.
    pub namespace: String,
    /// wgnode's own image, for the relay beside wstunnel. Without it there are no tunnels.
    pub image: Option<String>,
    pub bounds: Bounds,
}

pub async fn run(options: Options) -> Result<()> {
    let mut stop = Stop::listen()?;
    let requests = Requests(client::connect().await?);
    let mut election = Election::new(requests.clone(), &options.namespace)?;
    telemetry::set_ready();
    let campaign = async {
        loop {
            election.win().await;
            tracing::info!("leading");
            // The work is a task of its own, so that a long computation cannot delay the renewals.
            let mut work = JoinSet::new();
            work.spawn(lead(requests.clone(), options.clone()));
            tokio::select! {
                () = election.hold() => tracing::warn!("no longer leading"),
                ended = work.join_next() => return anyhow::anyhow!("the controller stopped: {ended:?}"),
            }
            work.shutdown().await;
            telemetry::note_networks(Vec::new());
        }
    };
    let failure = tokio::select! {
        () = stop.asked() => None,
        failure = campaign => Some(failure),
    };
    election.resign().await;
    failure.map_or(Ok(()), Err)
}

async fn lead(requests: Requests, options: Options) {
    // A watch reads ahead only while it is polled. Without a task of its own, each pass would learn
    // of a change or two, and lose its writes to all the rest.
    let (sender, mut changes) = mpsc::channel(BACKLOG);
    let (mut watches, mut reader) = (cache::changes(&requests, &options.namespace), JoinSet::new());
    reader.spawn(async move {
        while let Some(change) = watches.next().await
            && sender.send(change).await.is_ok()
        {}
    });
    let mut world = ControllerCache::new(requests, options);
    let mut queue = Queue::default();
    let mut has_started = false;
    loop {
        let due = async {
            if world.has_synced() { queue.due().await } else { std::future::pending().await }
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
        if !world.has_synced() {
            continue;
        }
        if !std::mem::replace(&mut has_started, true) {
            tracing::info!("ready: every resource is listed");
        }
        if let Some(id) = queue.take() {
            let started = Instant::now();
            let result = network::reconcile(&mut world, &id).await;
            telemetry::note_pass(
                Pass::Network,
                started,
                result.as_ref().err().is_none_or(client::is_conflict),
            );
            queue.done(id, result);
            let networks = world.wireguards.iter();
            let is_ready = |wireguard: &Wireguard| wireguard.status.status == "ready";
            telemetry::note_networks(
                networks.map(|(id, n)| (id.to_string(), is_ready(n))).collect(),
            );
        }
    }
}
