//! A copy of what the gateway knows, so that others can read the kernel without holding it up.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot};
use wgnode_api::ObjectId;
use wgnode_core::assemble::Inputs;

use super::Gateway;
use crate::node::datapath::{Hooks, Maps};
use crate::node::firewall::Blocker;
use crate::node::wireguard::Reader;
use crate::node::{BoundNetwork, Desired, Options, Report};

pub struct NodeSnapshot {
    pub options: Options,
    /// `None` while the resources have not been listed.
    pub desired: Option<Desired>,
    pub bound: BTreeMap<ObjectId, BoundNetwork>,
    pub report: Report,
    pub devices: BTreeMap<ObjectId, Reader>,
    pub maps: Arc<Maps>,
    pub hooks: Hooks,
    pub blockers: Vec<Blocker>,
}

#[derive(Clone)]
pub struct SnapshotHandle(mpsc::Sender<oneshot::Sender<NodeSnapshot>>);

impl SnapshotHandle {
    pub(super) fn new() -> (Self, mpsc::Receiver<oneshot::Sender<NodeSnapshot>>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self(sender), receiver)
    }

    /// Answered between two passes, so it shows none half done.
    pub async fn take(&self) -> Result<NodeSnapshot> {
        let (sender, answer) = oneshot::channel();
        self.0.send(sender).await.ok();
        answer.await.context("the gateway is stopping")
    }
}

impl Gateway {
    pub(super) fn snapshot(&self) -> NodeSnapshot {
        NodeSnapshot {
            options: self.options.clone(),
            desired: self.inputs.as_ref().map(Inputs::desired),
            bound: self.bound.clone(),
            report: self.report.clone(),
            devices: self
                .devices
                .iter()
                .map(|(id, device)| (id.clone(), device.reader()))
                .collect(),
            maps: Arc::clone(self.datapath.maps()),
            hooks: self.datapath.hooks(),
            blockers: self.firewall.blockers().to_vec(),
        }
    }
}
