//! `wgnode controller`: gives out keys, addresses, configs and Services, and chooses gateways.
//!
//! The leader runs two loops. Each keeps a cache, plans requests from it with a pure function, and
//! hands them to `write`:
//!
//! - `reconcile` gives networks and peers what they need, by `plan`.
//! - `failover` keeps each network's Lease and EndpointSlices on a live gateway. It has its own watches
//!   and reads no peer and no Secret, so nothing that holds up the first loop delays a failover.

mod cache;
mod election;
mod events;
mod failover;
mod leader;
mod options;
mod plan;
mod reconcile;
mod request;
#[cfg(test)]
mod simulation;
mod write;

use anyhow::Result;
use tokio::task::JoinSet;

use self::cache::{ControllerCache, watches};
use self::failover::Failover;
use self::leader::Leader;
pub use self::options::Options;
use crate::kube::client::{self, Requests};
use crate::signals::Stop;
use crate::telemetry;

pub async fn run(options: Options) -> Result<()> {
    let mut stop = Stop::listen()?;
    let requests = Requests(client::connect().await?);
    let mut leader = Leader::new(requests.clone(), &options)?;
    telemetry::set_ready();
    let campaign = async {
        loop {
            leader.acquire().await;
            tracing::info!("leading");
            let mut loops = start_loops(&requests, &options);
            tokio::select! {
                () = leader.hold() => tracing::warn!("no longer leading"),
                ended = loops.join_next() => return anyhow::anyhow!("the controller stopped: {ended:?}"),
            }
            loops.shutdown().await;
            telemetry::note_networks(Vec::new());
        }
    };
    let failure = tokio::select! {
        () = stop.requested() => None,
        failure = campaign => Some(failure),
    };
    leader.release().await;
    failure.map_or(Ok(()), Err)
}

/// Each loop is a task, so that planning a large network delays neither the other nor the Lease.
fn start_loops(requests: &Requests, options: &Options) -> JoinSet<()> {
    let mut loops = JoinSet::new();
    let changes = watches::everything(requests, &options.namespace);
    loops.spawn(write::run(ControllerCache::new(options.clone()), changes, requests.clone()));
    let changes = watches::networks(requests, &options.namespace);
    loops.spawn(write::run(Failover::new(&options.namespace), changes, requests.clone()));
    loops
}
