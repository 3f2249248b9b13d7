//! Answers the troubleshooting commands, in the process that serves the node.
//!
//! A question and its answer are one JSON value each, over a socket in the state folder. No answer
//! has a place for a private or a preshared key.

mod doctor;
mod drops;
mod flows;
mod metrics;
pub mod model;
mod names;
mod outline;
mod socket;
mod status;
mod system;
mod trace;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use prometheus::Registry;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::JoinSet;

pub use self::doctor::{Checks, before_install};
pub use self::names::PeerName;
pub use self::outline::{Change, Outline};
pub use self::socket::Socket;
pub use self::system::describe as describe_system;
pub use self::trace::Transport;
use crate::node::topology::{self, Topology};
use crate::node::{NodeSnapshot, SnapshotHandle, node_facts};
use crate::telemetry::{self, Listen};

/// Where an instance keeps things and is reached.
pub struct Paths {
    pub state_dir: PathBuf,
    pub bpf_dir: PathBuf,
    pub metrics: Listen,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", tag = "ask")]
pub enum Question {
    Status {
        peer: Option<PeerName>,
    },
    Doctor {
        peer: Option<PeerName>,
    },
    Trace {
        peer: PeerName,
        to: IpAddr,
        port: u16,
        transport: Transport,
    },
    Flows {
        peer: Option<PeerName>,
    },
    Drops {
        peer: Option<PeerName>,
    },
    Outline,
    /// The node's addresses, routes and install settings, against which `plan` checks manifests.
    NodeFacts,
    /// Files for a bug report, by name.
    System,
}

#[derive(Clone)]
pub struct Inspector {
    window: SnapshotHandle,
    node: String,
}

/// What an answer starts from.
struct Inspection {
    node: String,
    snapshot: NodeSnapshot,
    handle: rtnetlink::Handle,
    topology: Topology,
}

/// Answers questions and scrapes until the result is dropped.
pub fn serve(places: &Paths, window: SnapshotHandle, node: &str) -> JoinSet<()> {
    let (inspector, mut tasks) = (Inspector { window, node: node.to_owned() }, JoinSet::new());
    match socket::Listener::open(&places.state_dir) {
        Ok(listener) => _ = tasks.spawn(listener.serve(inspector.clone())),
        Err(error) => {
            tracing::warn!("{error:#}; the troubleshooting commands will not reach this process")
        }
    }
    let collect = move || inspector.clone().metrics().boxed();
    tasks.spawn(telemetry::serve(places.metrics, Some(Arc::new(collect))));
    tasks
}

impl Inspector {
    async fn metrics(self) -> Result<Registry> {
        self.with_inspection(async |inspection| {
            let registry = Registry::new();
            metrics::register(&registry, &status::status(&inspection, None).await?)?;
            Ok(registry)
        })
        .await
    }

    async fn answer(&self, question: Question) -> Result<Value> {
        self.with_inspection(async move |inspection| {
            Ok(match question {
                Question::Status { peer } => {
                    json!(status::status(&inspection, peer.as_ref()).await?)
                }
                Question::Doctor { peer } => {
                    json!(doctor::examine(&inspection, peer.as_ref()).await?)
                }
                Question::Trace { peer, to, port, transport } => {
                    json!(
                        trace::trace(&inspection, inspection.find(&peer)?, to, port, transport)
                            .await?
                    )
                }
                Question::Flows { peer } => json!(flows::flows(&inspection, peer.as_ref())?),
                Question::Drops { peer } => json!(drops::drops(&inspection, peer.as_ref())?),
                Question::Outline => json!(Outline::of(inspection.desired()?)),
                Question::NodeFacts => {
                    let NodeSnapshot { options, maps, .. } = &inspection.snapshot;
                    json!(node_facts(&inspection.topology, options, |device| maps.alias_on(device)))
                }
                Question::System => {
                    json!(system::describe(&inspection.topology, Some(telemetry::recent_log())))
                }
            })
        })
        .await
    }

    /// On a thread of its own, since reading WireGuard and the maps blocks.
    async fn with_inspection<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Inspection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (node, snapshot, handle) =
            (self.node.clone(), self.window.take().await?, topology::connect()?);
        let inspection =
            Inspection { node, snapshot, topology: Topology::read(&handle).await?, handle };
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || runtime.block_on(work(inspection))).await?
    }
}
