//! A copy of what the gateway knows, so that others can read the kernel without holding it up.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot};
use wgnode_api::ObjectId;

use super::Gateway;
use crate::kernel::datapath::{Hooks, Maps};
use crate::kernel::firewall::Blocker;
use crate::kernel::wireguard::Reader;
use crate::kernel::{Desired, Options, Placement, Report};

pub struct Inventory {
    pub options: Options,
    /// `None` while the resources have not been listed.
    pub desired: Option<Desired>,
    pub placed: BTreeMap<ObjectId, Placement>,
    pub report: Report,
    pub devices: BTreeMap<ObjectId, Reader>,
    pub maps: Arc<Maps>,
    pub hooks: Hooks,
    pub blockers: Vec<Blocker>,
}

#[derive(Clone)]
pub struct Window(mpsc::Sender<oneshot::Sender<Inventory>>);

impl Window {
    pub(super) fn new() -> (Self, mpsc::Receiver<oneshot::Sender<Inventory>>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self(sender), receiver)
    }

    /// Answered between two passes, so it shows none half done.
    pub async fn look(&self) -> Result<Inventory> {
        let (sender, answer) = oneshot::channel();
        self.0.send(sender).await.ok();
        answer.await.context("the gateway is stopping")
    }
}

impl Gateway {
    pub(super) fn inventory(&self) -> Inventory {
        Inventory {
            options: self.options.clone(),
            desired: self.desired.clone(),
            placed: self.placed.clone(),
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
