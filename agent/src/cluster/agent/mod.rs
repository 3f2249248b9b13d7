//! `wgnode agent`: programs this node from what the controller has accepted.

mod lease;
mod view;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use tokio::sync::watch;
use wgnode_api::ObjectId;

use self::lease::Heartbeat;
use self::view::Snapshot;
use super::client::{self, Requests, status_code};
use super::names::GATEWAY_LABEL;
use super::report::{GatewayReport, MOST_NAMED, ServedNetwork};
use crate::kernel::{self, Gateway, Report};
use crate::signals::Stop;

/// How long the last words to the API server may take. The kubelet waits 30 s.
const FAREWELL: Duration = Duration::from_secs(5);

pub struct Options {
    pub node: String,
    pub namespace: String,
    /// The DaemonSet that runs this agent, if one does.
    pub daemon_set: Option<String>,
}

pub async fn run(options: Options, bpf_dir: &Path) -> Result<()> {
    let mut stop = Stop::listen()?;
    kernel::require_privileges()?;
    let config = client::config().await?;
    let api_server =
        config.cluster_url.host().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
    let requests = Requests(Client::try_from(config)?);
    let mut gateway = Gateway::open(bpf_dir)?;

    let (snapshots, mut latest) = watch::channel(None);
    let (reports, to_publish) = watch::channel(None);
    let heartbeat = Heartbeat::new(requests.clone(), &options);
    // Tasks of their own, so that neither waits while this one talks to the kernel.
    tokio::spawn(view::follow(
        requests.clone(),
        options.node.clone(),
        options.namespace.clone(),
        api_server,
        snapshots,
    ));
    let beating = tokio::spawn(heartbeat.clone().run(to_publish));

    tokio::select! {
        () = stop.asked() => {}
        () = serve(&mut gateway, &mut latest, &reports) => {}
    }
    beating.abort();
    let was_labelled = latest.borrow().as_ref().is_some_and(|snapshot| snapshot.was_labelled);
    let dismissal =
        tokio::time::timeout(FAREWELL, dismissal(&requests, &options, was_labelled)).await;
    if let Ok(Some(reason)) = dismissal {
        // With no agent to follow revocations, the node would serve revoked peers for ever.
        tracing::info!("{reason}: removing the tunnels from this node");
        tokio::time::timeout(FAREWELL, heartbeat.resign()).await.ok();
        return gateway.down().await;
    }
    if reports.borrow().is_some() {
        tokio::time::timeout(FAREWELL, heartbeat.pause()).await.ok();
    }
    gateway.close().await;
    Ok(())
}

/// Nothing is touched before the first complete listing.
async fn serve(
    gateway: &mut Gateway,
    latest: &mut watch::Receiver<Option<Arc<Snapshot>>>,
    reports: &watch::Sender<Option<GatewayReport>>,
) {
    let mut last_error = String::new();
    latest.wait_for(Option::is_some).await.ok();
    loop {
        let Some(snapshot) = latest.borrow_and_update().clone() else { return };
        match gateway.apply(&snapshot.desired).await {
            Ok(report) => {
                let report = Some(describe(&snapshot, report, gateway));
                if reports.borrow().is_none() {
                    tracing::info!("ready: this node is programmed");
                }
                reports.send_if_modified(|last| std::mem::replace(last, report) != *last);
                last_error.clear();
            }
            Err(error) if last_error != error.to_string() => {
                tracing::error!("{error:#}");
                last_error = error.to_string();
            }
            Err(_) => {}
        }
        tokio::select! {
            () = gateway.disturbed() => {}
            Ok(()) = latest.changed() => {}
        }
    }
}

fn describe(snapshot: &Snapshot, report: Report, gateway: &Gateway) -> GatewayReport {
    let (mut refusals_left, mut connections_left) = (MOST_NAMED, MOST_NAMED);
    let networks = report.into_iter().filter_map(|(id, applied)| {
        let source = snapshot.sources.get(&id)?;
        let connected = (source.outdated.iter()).filter_map(|peer| {
            Some((peer.name.clone(), gateway.keys_in_use(&id, peer.public_key)?))
        });
        let served = ServedNetwork {
            record: source.record.clone(),
            keys_version: source.keys_version,
            implementation: applied.implementation,
            error: applied.error,
            refused_more: applied.refused.len() > refusals_left,
            refused: applied.refused.into_iter().take(refusals_left).collect(),
            connected: connected.take(connections_left).collect(),
        };
        refusals_left -= served.refused.len();
        connections_left -= served.connected.len();
        Some((id, served))
    });
    GatewayReport {
        networks: networks.collect(),
        addresses: snapshot.addresses.clone(),
        peers_version: snapshot.peers_version,
    }
}

/// Why no agent will follow this one, if none will. When in doubt, one will.
async fn dismissal(
    requests: &Requests,
    options: &Options,
    was_labelled: bool,
) -> Option<&'static str> {
    if was_labelled
        && let Ok(node) = Api::<Node>::all(requests.0.clone()).get_opt(&options.node).await
    {
        let labels = node.and_then(|node| node.metadata.labels).unwrap_or_default();
        if labels.get(GATEWAY_LABEL).is_none_or(|value| value != "true") {
            return Some("this node is no longer a gateway");
        }
    }
    let id = ObjectId::new(&options.namespace, options.daemon_set.as_ref()?);
    let is_gone = match requests.get::<DaemonSet>(&id).await {
        Ok(found) => found.is_none_or(|found| found.metadata.deletion_timestamp.is_some()),
        // Our role has gone before us.
        Err(error) => status_code(&error) == Some(403),
    };
    is_gone.then_some("wgnode is being uninstalled")
}
