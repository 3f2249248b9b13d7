//! `wgnode agent`: programs this node from what the controller has accepted.

mod cache;
mod lease;
mod planner;
mod shutdown;

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use kube::Client;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::cache::{AgentCache, Change, Work};
use self::lease::Heartbeat;
use self::planner::NodePlanner;
use self::shutdown::ShutdownReason;
use crate::inspect::Paths;
use crate::kube::client::{self, Requests};
use crate::kube::report::GatewayReport;
use crate::node::{self, Gateway};
use crate::signals::Stop;
use crate::telemetry::{self, Pass};

/// How long each of the last words to the API server may take. The kubelet waits 30 s.
const LAST_WORD: Duration = Duration::from_secs(5);
/// How long a node that is no longer a gateway waits for the controller to send its clients
/// elsewhere, and then for kube-proxy to follow.
const HANDOVER: Duration = Duration::from_secs(10);
const PROXY_LAG: Duration = Duration::from_secs(2);
/// The most changes that share one pass.
const BATCH: usize = 1000;

pub struct Options {
    pub node: String,
    pub namespace: String,
    /// The DaemonSet that runs this agent, if one does.
    pub daemon_set: Option<String>,
    pub pod: Option<String>,
    pub gateway: node::Options,
}

pub async fn run(options: Options, places: &Paths) -> Result<()> {
    let mut stop = Stop::listen()?;
    node::require_privileges()?;
    let config = client::config().await?;
    let api_server =
        config.cluster_url.host().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
    let requests = Requests(Client::try_from(config)?);
    let gateway = Gateway::open(&places.bpf_dir, options.gateway.clone())?;
    let _inspector = crate::inspect::serve(places, gateway.snapshots(), &options.node);

    let (reports, to_publish) = watch::channel(None);
    let heartbeat = Heartbeat::new(requests.clone(), &options);
    // A task of its own, so that it does not wait while this one talks to the kernel.
    let beating = tokio::spawn(heartbeat.clone().run(to_publish));
    let (changes, view) = (cache::changes(&requests, &options), AgentCache::new(&options));
    let mut agent = Agent {
        requests,
        options,
        api_server,
        heartbeat,
        changes,
        view,
        gateway,
        reports,
        duty: None,
    };

    let is_stopping = tokio::select! {
        () = stop.asked() => true,
        () = agent.serve_until(AgentCache::has_lost_label) => false,
    };
    beating.abort();
    let farewell = match is_stopping {
        true => {
            (timeout(LAST_WORD, ShutdownReason::ask(&agent.requests, &agent.options, &agent.view))
                .await)
                .unwrap_or(ShutdownReason::as_last_seen(&agent.view))
        }
        false => ShutdownReason::Unlabelled,
    };
    let (mut changes, mut view) = agent.leave(farewell).await?;
    // The kubelet would start an agent that has ended again.
    while !is_stopping && view.has_lost_label() {
        tokio::select! {
            () = stop.asked() => break,
            Some(change) = changes.next() => view.apply(change),
        }
    }
    Ok(())
}

struct Agent {
    requests: Requests,
    options: Options,
    api_server: Option<IpAddr>,
    heartbeat: Heartbeat,
    changes: BoxStream<'static, Change>,
    view: AgentCache,
    gateway: Gateway,
    reports: watch::Sender<Option<GatewayReport>>,
    /// From the first complete listing on. Nothing is touched before then.
    duty: Option<NodePlanner>,
}

impl Agent {
    async fn serve_until(&mut self, is_over: impl Fn(&AgentCache) -> bool) {
        let (mut last_error, mut has_waited) = (None, false);
        while !is_over(&self.view) {
            let change = tokio::select! {
                () = self.gateway.needs_resync() => None,
                change = self.changes.next() => change,
            };
            let (started, is_disturbed) = (Instant::now(), change.is_none());
            let waiting = std::iter::from_fn(|| self.changes.next().now_or_never().flatten());
            change
                .into_iter()
                .chain(waiting.take(BATCH))
                .for_each(|change| self.view.apply(change));
            if self.view.has_synced()
                && self.view.node.is_none()
                && !std::mem::replace(&mut has_waited, true)
            {
                tracing::warn!(
                    "waiting for the Node {} to exist; is --node-name right?",
                    self.options.node
                );
            }
            // A node without the label gets nothing that it does not have yet.
            let may_begin = self.duty.is_some() || !self.view.has_lost_label();
            let is_known = self.view.has_synced() && self.view.node.is_some() && may_begin;

            let work = if is_known { self.view.take_work() } else { None };
            let outcome = match work {
                Some(Work::Everything) => Some((Pass::Full, self.program().await)),
                Some(Work::Peers(changes)) => {
                    Some((Pass::Peers, self.gateway.change(changes).await))
                }
                None if is_disturbed => Some((Pass::Check, self.gateway.apply().await)),
                None => None,
            };
            if let Some((pass, result)) = outcome {
                telemetry::note_pass(pass, started, result.is_ok());
                let error = result.err().map(|error| format!("{error:#}"));
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    tracing::error!("{error}");
                }
                last_error = error;
            }
            if is_known && last_error.is_none() {
                self.publish();
            }
        }
    }

    async fn program(&mut self) -> Result<()> {
        let duty = match self.duty.take() {
            Some(duty) => duty,
            None => NodePlanner::begin(&self.options, &self.heartbeat, self.api_server).await,
        };
        let (duty, node) = (self.duty.insert(duty), self.view.node.clone().unwrap_or_default());
        duty.learn_service_ranges(&self.requests).await;
        let desired = duty.desired(&self.view, &node);
        let demoted = duty.take_demotions(&self.view, &desired);
        self.gateway.set(desired);
        self.gateway.apply().await?;
        for network in &demoted {
            tracing::info!(
                "Wireguard {network} has moved to another gateway: ending its sessions here"
            );
            self.gateway.end_sessions(network).await?;
        }
        if demoted.is_empty() { Ok(()) } else { self.gateway.apply().await }
    }

    fn publish(&self) {
        let Some(duty) = &self.duty else { return };
        if self.reports.borrow().is_none() {
            tracing::info!("ready: this node is programmed");
            telemetry::set_ready();
        }
        let report = Some(duty.report(&self.view, &self.gateway));
        self.reports.send_if_modified(|last| std::mem::replace(last, report) != *last);
    }

    /// Returns the watches, which go on.
    async fn leave(
        mut self,
        farewell: ShutdownReason,
    ) -> Result<(BoxStream<'static, Change>, AgentCache)> {
        let has_served = self.duty.is_some();
        match farewell {
            ShutdownReason::Restart if has_served => {
                _ = timeout(LAST_WORD, self.heartbeat.pause()).await
            }
            ShutdownReason::Restart | ShutdownReason::Unexplained => {}
            _ => _ = timeout(LAST_WORD, self.heartbeat.resign()).await,
        }
        if farewell == ShutdownReason::Unlabelled && has_served {
            let node = self.options.node.clone();
            let is_handed_over = |view: &AgentCache| {
                view.wireguards.values().all(|network| network.status.gateway != node)
            };
            timeout(HANDOVER, self.serve_until(is_handed_over)).await.ok();
            sleep(PROXY_LAG).await;
        }
        // With no agent to follow revocations, the node would serve revoked peers for ever.
        let reason = match farewell {
            ShutdownReason::Unlabelled => "this node is no longer a gateway",
            ShutdownReason::Uninstalled => "wgnode is being uninstalled",
            ShutdownReason::Restart | ShutdownReason::Unexplained | ShutdownReason::Shutdown => {
                self.gateway.close().await;
                return Ok((self.changes, self.view));
            }
        };
        self.gateway.down().await?;
        tracing::info!("{reason}: its tunnels are removed");
        Ok((self.changes, self.view))
    }
}
