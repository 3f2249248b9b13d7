//! Serves the control socket, the metrics port and the portal's, and dispatches each request.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::access::Access;
use super::inspection::Inspection;
use super::outline::Outline;
use super::portal_endpoint::Endpoint;
use super::question::{PeerName, Question};
use super::socket::{Answer, Listener};
use super::trace::{self, Packet};
use super::{doctor, drops, flows, history, metrics, status, system};
use crate::failover::status::FailoverStatus;
use crate::kube::client::Requests;
use crate::node::{SnapshotHandle, node_facts};
use crate::telemetry::{self, Listen, Metrics};

pub const DEFAULT_STATE_DIR: &str = "/var/lib/wgnode";

/// The folders and the metrics address of one running gateway.
pub struct Paths {
    pub state_dir: PathBuf,
    pub bpf_dir: PathBuf,
    pub metrics: Listen,
}

/// Answers questions and scrapes until the returned tasks are dropped.
pub fn serve(
    paths: &Paths,
    snapshots: SnapshotHandle,
    node: &str,
    cluster: Option<(Requests, watch::Receiver<FailoverStatus>)>,
    portal: Option<Endpoint>,
) -> JoinSet<()> {
    let (requests, failover) = cluster.unzip();
    let (inspector, mut tasks) =
        (Inspector { snapshots, node: node.to_owned(), requests, failover }, JoinSet::new());
    match Listener::open(&paths.state_dir) {
        Ok(listener) => {
            let inspector = inspector.clone();
            tasks.spawn(listener.serve(move |question| inspector.clone().answer(question)));
        }
        Err(error) => {
            tracing::warn!("{error:#}; the troubleshooting commands will not reach this process")
        }
    }
    if let Some(portal) = portal {
        let inspector = inspector.clone();
        tasks.spawn(portal.serve(move |question| inspector.clone().answer(question)));
    }
    let collect = move || inspector.clone().metrics().boxed();
    tasks.spawn(telemetry::serve(paths.metrics, Some(Arc::new(collect))));
    tasks
}

#[derive(Clone)]
struct Inspector {
    snapshots: SnapshotHandle,
    node: String,
    requests: Option<Requests>,
    failover: Option<watch::Receiver<FailoverStatus>>,
}

impl Inspector {
    async fn metrics(self) -> Result<Metrics> {
        self.run(async |inspection| Ok(metrics::of(status::without_drift(&inspection).await?)?))
            .await
    }

    async fn answer(self, question: Question) -> Result<Answer> {
        self.run(async move |inspection| dispatch(&inspection, question).await).await
    }

    /// Runs `work` on a blocking thread. Reading WireGuard devices and eBPF maps blocks, and must not
    /// delay the tasks that program the node.
    async fn run<T: Send + 'static>(
        self,
        work: impl AsyncFnOnce(Inspection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut inspection = Inspection::begin(self.node, &self.snapshots, self.requests).await?;
        inspection.failover = self.failover.map(|status| status.borrow().clone());
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || runtime.block_on(work(inspection))).await?
    }
}

async fn dispatch(inspection: &Inspection, question: Question) -> Result<Answer> {
    let view = &inspection.view;
    let find = |peer: Option<PeerName>| peer.map(|name| view.find(&name)).transpose();
    match question {
        Question::Status { peer } => Answer::of(&status::read(inspection, find(peer)?).await?),
        Question::Doctor { peer } => {
            // No peer can be found before the first listing, and the node's findings say why.
            let peer = find(peer.filter(|_| view.desired.is_some()))?;
            Answer::of(&doctor::check_running(inspection, peer).await?)
        }
        Question::Trace { peer, to, port, transport, host } => {
            let packet = Packet::new(to, port, transport);
            Answer::of(&trace::run(inspection, view.find(&peer)?, packet, host.as_deref()).await)
        }
        Question::Resolve { peer, host } => {
            Answer::of(&trace::resolve(inspection, find(peer)?, &host).await)
        }
        Question::Flows { peer } => Answer::of(&flows::read(inspection, find(peer)?)?),
        Question::Drops { peer } => Answer::of(&drops::read(inspection, find(peer)?)?),
        Question::History { query } => Answer::of(&history::read(inspection, query).await?),
        Question::WhoCan { to, port, transport, host } => Answer::of(&trace::who_can(
            inspection,
            Packet::new(to, port, transport),
            host.as_deref(),
        )?),
        Question::Sessions => Answer::of(&status::sessions(inspection).await?),
        Question::Reach { peer } => {
            let peer = view.find(&peer)?;
            Answer::of(&Access::of(view.desired()?).reach(&peer.network.id.sibling(peer.name)))
        }
        Question::Access => Answer::of(&Access::of(view.desired()?)),
        Question::Outline => Answer::of(&Outline::of(view.desired()?)),
        Question::NodeFacts => {
            let Inspection { options, maps, .. } = inspection;
            Answer::of(&node_facts(&view.topology, options, |device| maps.alias_on(device)))
        }
        Question::System => {
            Answer::of(&system::describe(&view.topology, Some(telemetry::recent_log())))
        }
    }
}
