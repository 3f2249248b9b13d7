//! The route agent's loop.

use std::time::Duration;

use anyhow::Result;
use futures::stream::{BoxStream, select_all};
use futures::{FutureExt, StreamExt};
use kube::{Api, Client};
use tokio::time::timeout;

use super::cache::{Change, RouteCache};
use crate::kube::client::{self, Requests};
use crate::kube::names::{self, NETWORK_ROLE};
use crate::kube::watch::{Selection, watch};
use crate::node::topology::{self, Topology};
use crate::node::transit::{self, Transit, TransitReport};
use crate::node::{self, ClusterRouteOptions, DriftWatch};
use crate::signals::Stop;
use crate::telemetry::{self, Watchdog};

/// How long a stopping agent waits for news of its DaemonSet's deletion.
const LAST_NEWS: Duration = Duration::from_secs(1);
/// The most watch events that are handled in one pass.
const BATCH: usize = 1000;

pub struct Options {
    pub node: String,
    /// The namespace that wgnode is installed in.
    pub namespace: String,
    pub daemon_set: Option<String>,
    pub routes: ClusterRouteOptions,
}

pub async fn run(options: Options) -> Result<()> {
    let mut stop = Stop::listen()?;
    node::require_privileges()?;
    let config = client::config().await?;
    let api_server = client::api_server_address(&config);
    let mut changes = changes(&Requests(Client::try_from(config)?), &options);
    let (handle, mut drift) = (topology::connect()?, DriftWatch::new()?);
    let mut transit = Transit::new(handle.clone(), options.routes.clone(), None);
    let (mut cache, watchdog) = (RouteCache::default(), Watchdog::for_passes());
    let (mut applied, mut report) = (None, None::<TransitReport>);
    loop {
        let change = tokio::select! {
            () = stop.requested() => break,
            () = drift.wait() => None,
            change = changes.next() => change,
        };
        let may_have_drifted = change.is_none();
        drift.is_read_back_due();
        let waiting = std::iter::from_fn(|| changes.next().now_or_never().flatten());
        change.into_iter().chain(waiting.take(BATCH)).for_each(|change| cache.apply(change));
        // A Node's status changes often, but seldom in its addresses.
        let routes = cache.routes(&options.node);
        let is_due = may_have_drifted || routes != applied;
        applied = routes;
        let Some(routes) = applied.as_ref().filter(|_| is_due) else { continue };

        watchdog.start();
        let Ok(topology) = Topology::read().inspect_err(|error| tracing::error!("{error:#}"))
        else {
            continue;
        };
        let found = transit.apply(&topology, (routes, cache.reserved(api_server)), &[]).await;
        watchdog.finish(true);
        let before = report.replace(found.clone());
        for (id, cause) in &found {
            if before.as_ref().and_then(|before| before.get(id)) != Some(cause) {
                tracing::error!("Wireguard {id}: spec.clusterRoutes: {cause}");
            }
        }
        if before.is_none() {
            tracing::info!("ready: this node is programmed");
            telemetry::set_ready();
        }
    }

    let last_news = async {
        while let Some(change) = changes.next().await {
            cache.apply(change);
        }
    };
    timeout(LAST_NEWS, last_news).await.ok();
    if cache.has_lost_daemon_set() {
        transit::remove(&handle, &Topology::read()?).await?;
        tracing::info!("its DaemonSet is deleted: the cluster routes are removed");
    }
    Ok(())
}

fn changes(requests: &Requests, options: &Options) -> BoxStream<'static, Change> {
    let (client, namespace) = (&requests.0, &options.namespace);
    let leases = Selection::labelled(&names::role_selector(NETWORK_ROLE)).urgent();
    let always = [
        watch(Api::all(client.clone()), Selection::all())
            .map(Box::new)
            .map(Change::Wireguard)
            .boxed(),
        watch(Api::all(client.clone()), Selection::all()).map(Box::new).map(Change::Node).boxed(),
        watch(requests.api(namespace), leases).map(Box::new).map(Change::Lease).boxed(),
    ];
    let own = options.daemon_set.iter().map(|name| {
        let events = watch(requests.api(namespace), Selection::named(name).optional());
        events.map(Box::new).map(Change::DaemonSet).boxed()
    });
    select_all(always.into_iter().chain(own)).boxed()
}
