//! Answers the troubleshooting commands, in the process that serves the node.
//!
//! A question and its answer are one JSON value each, over a socket in the state folder. No answer
//! has a place for a private or a preshared key.

mod doctor;
mod drops;
mod flows;
pub mod model;
mod names;
mod outline;
mod socket;
mod status;
mod system;
mod trace;

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::JoinSet;

pub use self::doctor::{Checks, before_install};
use self::model::GatewayStatus;
pub use self::names::PeerName;
pub use self::outline::{Change, Outline};
pub use self::socket::Socket;
pub use self::system::describe as describe_system;
pub use self::trace::Transport;
use crate::kernel::topology::{self, Topology};
use crate::kernel::{Inventory, Window};
use crate::telemetry::{self, Listen};

/// Where an instance keeps things and is reached.
pub struct Places {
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
    /// Files for a bug report, by name.
    System,
}

#[derive(Clone)]
pub struct Inspector {
    window: Window,
    node: String,
}

/// What an answer starts from.
struct Scene {
    node: String,
    inventory: Inventory,
    handle: rtnetlink::Handle,
    topology: Topology,
}

/// Answers questions and scrapes until the result is dropped.
pub fn serve(places: &Places, window: Window, node: &str) -> JoinSet<()> {
    let (inspector, mut tasks) = (Inspector { window, node: node.to_owned() }, JoinSet::new());
    match socket::Listener::open(&places.state_dir) {
        Ok(listener) => _ = tasks.spawn(listener.serve(inspector.clone())),
        Err(error) => {
            tracing::warn!("{error:#}; the troubleshooting commands will not reach this process")
        }
    }
    tasks.spawn(telemetry::serve(places.metrics, Some(inspector)));
    tasks
}

impl Inspector {
    pub async fn status(&self) -> Result<GatewayStatus> {
        self.with_scene(async |scene| status::status(&scene, None).await).await
    }

    async fn answer(&self, question: Question) -> Result<Value> {
        self.with_scene(async move |scene| {
            Ok(match question {
                Question::Status { peer } => json!(status::status(&scene, peer.as_ref()).await?),
                Question::Doctor { peer } => json!(doctor::examine(&scene, peer.as_ref()).await?),
                Question::Trace { peer, to, port, transport } => {
                    json!(trace::trace(&scene, scene.find(&peer)?, to, port, transport).await?)
                }
                Question::Flows { peer } => json!(flows::flows(&scene, peer.as_ref())?),
                Question::Drops { peer } => json!(drops::drops(&scene, peer.as_ref())?),
                Question::Outline => json!(Outline::of(scene.desired()?)),
                Question::System => {
                    json!(system::describe(&scene.topology, Some(telemetry::recent_log())))
                }
            })
        })
        .await
    }

    /// On a thread of its own, since reading WireGuard and the maps blocks.
    async fn with_scene<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Scene) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (node, inventory, handle) =
            (self.node.clone(), self.window.look().await?, topology::connect()?);
        let scene = Scene { node, inventory, topology: Topology::read(&handle).await?, handle };
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || runtime.block_on(work(scene))).await?
    }
}
