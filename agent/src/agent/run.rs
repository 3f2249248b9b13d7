//! The agent's loop: reads watch events, programs the node and publishes the result.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::stream::{BoxStream, select};
use futures::{FutureExt, StreamExt};
use kube::Client;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};
use wgnode_api::ObjectId;
use wgnode_core::assemble::LastGood;

use super::cache::{AgentCache, Change, Work};
use super::change_notes::ChangeNotes;
use super::lease::{GatewayLease, RESTART};
use super::options::Options;
use super::planner::{NodePlanner, Plan, partial_inputs};
use super::shutdown::{LeaseAction, ShutdownReason};
use super::{actors, watches};
use crate::failover::{Failover, Local, LocalNetwork};
use crate::history::History;
use crate::inspect::portal_endpoint::Endpoint;
use crate::inspect::{self, Paths};
use crate::kube::client::{self, Requests};
use crate::kube::cluster_addresses::service_ranges;
use crate::kube::report::{GatewayReport, PortalContact};
use crate::node::{self, Gateway, LAST_GOOD_FILE};
use crate::signals::Stop;
use crate::stored_file::Remembered;
use crate::telemetry::{self, Pass, Watchdog};

/// The limit for each exchange with the API server during shutdown. The kubelet allows 30 s in all.
const SHUTDOWN_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a node that has lost the gateway label waits for the controller to choose another gateway.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long it then keeps serving, so that kube-proxy can apply the new EndpointSlice.
const KUBE_PROXY_DELAY: Duration = Duration::from_secs(2);
/// While the peers are listed and another kind is not yet, access is taken away this often.
const REVOKE_EVERY: Duration = Duration::from_secs(5);
/// The most watch events that are handled in one pass.
const BATCH: usize = 1000;

pub async fn run(options: Options, paths: &Paths) -> Result<()> {
    let mut stop = Stop::listen()?;
    node::require_privileges()?;
    let config = client::config().await?;
    let api_server = client::api_server_address(&config);
    let requests = Requests(Client::try_from(config)?);
    let history = History::open(&paths.state_dir, &options.node, options.gateway.history_mib)?;
    history.start_printing();
    let mut gateway = Gateway::open(&paths.bpf_dir, options.gateway.clone(), history)?;
    let last_good: Remembered<LastGood> = Remembered::open(paths.state_dir.join(LAST_GOOD_FILE));
    let (names, remembered) = ((&*options.node, &*options.namespace), last_good.value.networks());
    let failover =
        Failover::start(names, options.failover, requests.clone(), &mut gateway, remembered)?;
    let cluster = Some((requests.clone(), failover.status()));
    let endpoint = Endpoint::open(&options.portal, &requests).await;
    let portal = endpoint.as_ref().map(|endpoint| endpoint.contact.clone());
    let _inspector = inspect::serve(paths, gateway.snapshots(), &options.node, cluster, endpoint);

    let (reports, to_publish) = watch::channel(None);
    let lease = GatewayLease::new(requests.clone(), &options);
    // The Lease is renewed on its own task, because programming the kernel blocks this one.
    let renewals = tokio::spawn(lease.clone().run(to_publish));
    let changes =
        select(watches::changes(&requests, &options), failover.outcomes().map(Change::Failover))
            .boxed();
    let cache = AgentCache::new(&options.node, options.daemon_set.is_some());
    let mut agent = Agent {
        requests,
        options,
        api_server,
        lease,
        changes,
        cache,
        gateway,
        failover,
        last_good,
        reports,
        portal,
        change_notes: ChangeNotes::new(),
        planner: None,
        demoted: Vec::new(),
    };

    let is_stopping = tokio::select! {
        () = stop.requested() => true,
        () = agent.serve_until(AgentCache::has_lost_label) => false,
    };
    renewals.abort();
    let reason = if is_stopping {
        let asked = ShutdownReason::ask(&agent.requests, &agent.options, &agent.cache);
        let answer = timeout(SHUTDOWN_REQUEST_TIMEOUT, asked).await;
        answer.unwrap_or(ShutdownReason::as_last_seen(&agent.cache))
    } else {
        ShutdownReason::Unlabelled
    };
    let (mut changes, mut cache) = agent.shut_down(reason).await?;
    // If the agent exited now, the kubelet would restart it. So wait until the pod is stopped or
    // the label returns.
    while !is_stopping && cache.has_lost_label() {
        tokio::select! {
            () = stop.requested() => break,
            Some(change) = changes.next() => cache.apply(change),
        }
    }
    Ok(())
}

struct Agent {
    requests: Requests,
    options: Options,
    api_server: Option<IpAddr>,
    lease: GatewayLease,
    changes: BoxStream<'static, Change>,
    cache: AgentCache,
    gateway: Gateway,
    failover: Failover,
    last_good: Remembered<LastGood>,
    reports: watch::Sender<Option<GatewayReport>>,
    portal: Option<PortalContact>,
    change_notes: ChangeNotes,
    /// `None` until the first full pass. Before then, access is only taken away.
    planner: Option<NodePlanner>,
    /// The networks whose sessions on this node are yet to be ended.
    demoted: Vec<ObjectId>,
}

impl Agent {
    async fn serve_until(&mut self, is_done: impl Fn(&AgentCache) -> bool) {
        let (mut last_error, mut has_warned) = (None, false);
        let (watchdog, mut revoke_at) = (Watchdog::for_passes(), Instant::now() + REVOKE_EVERY);
        while !is_done(&self.cache) {
            watchdog.finish(last_error.is_none());
            let change = tokio::select! {
                () = self.gateway.needs_resync() => None,
                change = self.changes.next() => change,
                () = sleep_until(revoke_at.into()), if self.planner.is_none() => None,
            };
            watchdog.start();
            let (started, needs_resync) = (Instant::now(), change.is_none());
            let waiting = std::iter::from_fn(|| self.changes.next().now_or_never().flatten());
            if !self.cache.peers.has_listed() {
                revoke_at = started + REVOKE_EVERY;
            }
            for change in change.into_iter().chain(waiting.take(BATCH)) {
                actors::note(&change, self.gateway.history());
                self.change_notes.record(&change, self.gateway.history());
                self.cache.apply(change);
            }
            if self.cache.has_listed()
                && self.cache.node.is_none()
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!(
                    "waiting for the Node {} to exist; is --node-name right?",
                    self.options.node
                );
            }
            let may_program = self.cache.may_program(self.planner.is_some());

            let work = if may_program { self.cache.take_work() } else { None };
            let outcome = match work {
                Some(Work::Everything) => Some((Pass::Full, self.program().await)),
                Some(Work::Peers(changes)) => {
                    Some((Pass::Peers, self.gateway.change(changes).await))
                }
                None if self.planner.is_none() && started >= revoke_at => {
                    revoke_at = started + REVOKE_EVERY;
                    Some((Pass::Check, self.revoke_while_unlisted().await))
                }
                None if needs_resync => Some((Pass::Check, self.apply().await)),
                None => None,
            };
            if let Some((pass, result)) = outcome {
                telemetry::note_pass(pass, started, result.is_ok());
                let error = result.err().map(|error| format!("{error:#}"));
                if let Some(error) = error.as_ref().filter(|_| error != last_error) {
                    tracing::error!("{error}");
                }
                last_error = error;
                // A first pass that has failed does not show which addresses are still wanted.
                if last_error.is_none() || self.reports.borrow().is_some() {
                    self.describe_to_failover();
                }
            }
            if may_program && last_error.is_none() {
                self.publish();
            }
            if self.planner.is_some() {
                self.last_good.store();
            }
        }
    }

    async fn program(&mut self) -> Result<()> {
        let planner = match self.planner.take() {
            Some(planner) => planner,
            None => {
                let last_report = self.lease.last_report().await;
                let mut planner = NodePlanner::new(&self.options.namespace, last_report);
                planner.api_server = self.api_server;
                planner.main_address = node::main_address().ok().flatten();
                planner
            }
        };
        let planner = self.planner.insert(planner);
        if planner.service_ranges.is_none() {
            planner.service_ranges = service_ranges(&self.requests).await;
        }
        let Plan { inputs, demoted } = planner.plan(&self.cache, &mut self.last_good.value);
        self.demoted = demoted;
        self.gateway.set(inputs);
        self.apply().await
    }

    async fn apply(&mut self) -> Result<()> {
        self.gateway.apply().await?;
        while let Some(network) = self.demoted.last() {
            tracing::info!(
                "Wireguard {network} has moved to another gateway: ending its sessions here"
            );
            self.gateway.end_sessions(network).await?;
            self.planner.iter_mut().for_each(|planner| planner.note_sessions_ended(network));
            self.demoted.pop();
            self.gateway.apply().await?;
        }
        Ok(())
    }

    /// The kernel may still serve the previous agent's peers. Revoking them must not wait for a kind
    /// that cannot be listed, or for this node's own object.
    async fn revoke_while_unlisted(&mut self) -> Result<()> {
        let inputs = partial_inputs(&self.cache, &self.last_good.value);
        // Without the list of networks, one that is not remembered may still exist.
        let knows_all = self.cache.wireguards.has_listed();
        let is_known = |network: &ObjectId| {
            knows_all || inputs.networks.iter().any(|input| input.wireguard.id() == *network)
        };
        let is_spared = |network: &ObjectId, key| {
            !is_known(network)
                && self
                    .cache
                    .peers_of(network)
                    .values()
                    .flatten()
                    .any(|peer| peer.public_key == key)
        };
        self.gateway.revoke_only(&inputs, is_spared).await
    }

    fn describe_to_failover(&self) {
        let (Some(planner), report) = (&self.planner, self.gateway.report()) else { return };
        let networks = self.gateway.served().map(|(id, device, handle)| {
            let network = LocalNetwork {
                placed: device.placed.clone(),
                device: Some((device.clone(), handle)),
                is_fit: planner.can_enforce(id)
                    && report.get(id).is_some_and(|network| network.can_float != Some(false)),
                has_clients: planner.has_clients(id),
            };
            (id.clone(), network)
        });
        self.failover.describe(Local {
            is_programmed: true,
            address: planner.address(),
            is_cordoned: self.cache.node.as_ref().is_some_and(|node| node.is_cordoned),
            is_leaving: false,
            networks: networks.collect(),
        });
    }

    fn publish(&mut self) {
        let Some(planner) = &self.planner else { return };
        if self.reports.borrow().is_none() {
            tracing::info!("ready: this node is programmed");
            telemetry::set_ready();
        }
        let keys_in_use = |network: &_, peer| self.gateway.keys_in_use(network, peer);
        let mut report = planner.report(&self.cache, self.gateway.report(), keys_in_use);
        report.portal.clone_from(&self.portal);
        // Keys or a rule's Service may have changed unseen, so no network is known to be enforced.
        if let Some(stale) = telemetry::stale_watch() {
            report
                .networks
                .values_mut()
                .for_each(|served| _ = served.error.get_or_insert(stale.clone()));
        }
        // A newer version of the peers that nobody waits for goes out with the next renewal.
        let is_awaited = self.cache.take_report_awaited();
        self.reports.send_if_modified(|last| {
            if let Some(last) = last.as_mut().filter(|_| !is_awaited) {
                last.peers_version = report.peers_version;
            }
            last.replace(report) != *last
        });
    }

    /// Returns the watches and the cache, which keep working after the gateway has stopped.
    async fn shut_down(
        mut self,
        reason: ShutdownReason,
    ) -> Result<(BoxStream<'static, Change>, AgentCache)> {
        let has_programmed = self.planner.is_some();
        let mut is_extended = false;
        match reason.lease_action(has_programmed) {
            LeaseAction::Extend => {
                is_extended =
                    timeout(SHUTDOWN_REQUEST_TIMEOUT, self.lease.extend()).await == Ok(true)
            }
            LeaseAction::Delete => {
                if reason != ShutdownReason::Uninstalled {
                    self.failover.leave().await;
                }
                _ = timeout(SHUTDOWN_REQUEST_TIMEOUT, self.lease.delete()).await
            }
            LeaseAction::LetExpire => {}
        }
        if reason == ShutdownReason::Unlabelled && has_programmed {
            timeout(HANDOVER_TIMEOUT, self.serve_until(AgentCache::has_handed_over)).await.ok();
            sleep(KUBE_PROXY_DELAY).await;
        }
        // The addresses may outlast the agent only for as long as the standbys wait for it.
        self.failover.stop(is_extended.then_some(RESTART)).await;
        match reason.cleanup_cause() {
            Some(cause) => {
                self.gateway.down().await?;
                tracing::info!("{cause}: its tunnels are removed");
            }
            None => self.gateway.close().await,
        }
        Ok((self.changes, self.cache))
    }
}
