//! A copy of the gateway's state, with which diagnostics read the kernel without blocking the
//! gateway.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot};
use wgnode_api::ObjectId;
use wgnode_core::assemble::Desired;

use crate::history::History;
use crate::node::datapath::{FlowLog, Hooks, Maps, OpenedAddresses};
use crate::node::dns::Resolver;
use crate::node::firewall::Blocker;
use crate::node::model::{BoundNetwork, Report, SiteReport};
use crate::node::options::Options;
use crate::node::wireguard::DeviceHandle;

pub struct NodeSnapshot {
    pub options: Options,
    /// `None` until the resources have been listed.
    pub desired: Option<Desired>,
    pub bound: BTreeMap<ObjectId, BoundNetwork>,
    pub report: Report,
    pub devices: BTreeMap<ObjectId, DeviceHandle>,
    pub maps: Arc<Maps>,
    pub sites: BTreeMap<ObjectId, SiteReport>,
    pub resolvers: BTreeMap<ObjectId, Arc<Resolver>>,
    pub opened: Arc<OpenedAddresses>,
    pub history: History,
    pub flow_log: Arc<FlowLog>,
    pub hooks: Hooks,
    pub blockers: Vec<Blocker>,
}

/// Lets another task ask the gateway for a [`NodeSnapshot`].
#[derive(Clone)]
pub struct SnapshotHandle(mpsc::Sender<oneshot::Sender<NodeSnapshot>>);

impl SnapshotHandle {
    pub(super) fn new() -> (Self, mpsc::Receiver<oneshot::Sender<NodeSnapshot>>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self(sender), receiver)
    }

    /// The gateway answers between passes, so a snapshot never shows half of one.
    pub async fn take(&self) -> Result<NodeSnapshot> {
        let (sender, answer) = oneshot::channel();
        self.0.send(sender).await.ok();
        answer.await.context("the gateway is stopping")
    }
}
