//! What the failover's loop keeps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;
use wgnode_api::ObjectId;

use crate::entropy;
use crate::failover::local::{Local, Outcome};
use crate::failover::members::Members;
use crate::failover::network::Network;
use crate::failover::options::Options;
use crate::failover::replication::Directory;
use crate::failover::requests::Answer;
use crate::failover::status::FailoverStatus;
use crate::failover::transport::{Notices, Port};
use crate::failover::wire::Heartbeat;
use crate::kube::client::Requests;
use crate::kube::leases::Leases;
use crate::node::floating::HeldAddresses;

pub struct Setup {
    pub node: String,
    /// The install namespace.
    pub namespace: String,
    pub options: Options,
    pub requests: Requests,
    pub directory: Arc<Directory>,
    pub outcome: watch::Sender<Outcome>,
    pub status: watch::Sender<FailoverStatus>,
}

/// The result of a task that the loop has started.
pub(super) enum Finished {
    Probe { node: String, began: Instant, is_answered: bool },
    Request { network: ObjectId, is_claim: bool, result: Result<Box<Answer>> },
}

pub struct Coordinator {
    pub(super) setup: Setup,
    pub(super) local: Local,
    pub(super) leases: Leases,
    pub(super) members: Members,
    pub(super) networks: BTreeMap<ObjectId, Network>,
    pub(super) addresses: HeldAddresses,
    /// Or else why it is not open.
    pub(super) port: Result<Port, String>,
    pub(super) open_port_at: Instant,
    pub(super) notices: Option<Notices>,
    pub(super) tasks: JoinSet<Option<Finished>>,
    /// The last heartbeat that was sent, and when the next is due.
    pub(super) sent: (Heartbeat, Instant),
    pub(super) muted_ports: BTreeSet<u16>,
    pub(super) takeovers: u64,
}

impl Coordinator {
    pub fn new(setup: Setup, addresses: HeldAddresses) -> Result<Self> {
        Ok(Self {
            local: Local::default(),
            leases: Leases::new(&setup.namespace),
            members: Members::new(entropy::private_key()?, setup.options.failover_after),
            networks: BTreeMap::new(),
            addresses,
            port: Err("the node has not been programmed yet".to_owned()),
            open_port_at: Instant::now(),
            notices: Notices::open().ok(),
            tasks: JoinSet::new(),
            sent: (Heartbeat::default(), Instant::now()),
            muted_ports: BTreeSet::new(),
            takeovers: 0,
            setup,
        })
    }
}
