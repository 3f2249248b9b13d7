//! This node as a gateway: what it should have, and what it has been given.

mod apply;
mod change;
mod snapshot;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::Result;
use rtnetlink::Handle;
use tokio::sync::{mpsc, oneshot};
use wgnode_api::ObjectId;
use wgnode_core::assemble::Inputs;
use wgnode_core::keys::PublicKey;
use wgnode_core::settings::NetworkSettings;

pub use self::change::PeerChanges;
pub use self::snapshot::{NodeSnapshot, SnapshotHandle};
use super::datapath::Datapath;
use super::devices::Devices;
use super::drift::DriftWatch;
use super::firewall::Watch;
use super::topology::{self, Topology};
use super::{BoundNetwork, Options, Report, down};

pub struct Gateway {
    handle: Handle,
    options: Options,
    alarm: DriftWatch,
    datapath: Datapath,
    devices: Devices,
    firewall: Watch,
    /// `None` until it is known. Nothing is touched before then.
    inputs: Option<Inputs>,
    /// The networks that the last pass has programmed whole.
    bound: BTreeMap<ObjectId, BoundNetwork>,
    /// New networks whose device had to be removed again. Since that very change rings the alarm,
    /// they are not tried again with the same settings before the next read-back.
    abandoned: BTreeMap<ObjectId, NetworkSettings>,
    report: Report,
    window: SnapshotHandle,
    lookers: mpsc::Receiver<oneshot::Sender<NodeSnapshot>>,
    _lock: UnixDatagram,
}

impl Gateway {
    /// Loads the programs and adopts the pinned maps. The node's network is not changed yet.
    pub fn open(bpf_dir: &Path, options: Options) -> Result<Self> {
        let (_lock, handle) = (down::lock_namespace()?, topology::connect()?);
        let (window, lookers) = SnapshotHandle::new();
        Ok(Self {
            alarm: DriftWatch::new()?,
            datapath: Datapath::open(bpf_dir, &options)?,
            devices: Devices::new(handle.clone()),
            handle,
            options,
            firewall: Watch::default(),
            inputs: None,
            bound: BTreeMap::new(),
            abandoned: BTreeMap::new(),
            report: Report::new(),
            window,
            lookers,
            _lock,
        })
    }

    /// Takes effect with the next [`Self::apply`].
    pub fn set(&mut self, inputs: Inputs) {
        self.bound.clear();
        self.inputs = Some(inputs);
    }

    pub fn inputs(&self) -> Option<&Inputs> {
        self.inputs.as_ref()
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    pub fn snapshots(&self) -> SnapshotHandle {
        self.window.clone()
    }

    /// Returns when the node may have drifted from what was last applied. Meanwhile it answers those
    /// who look through the [`SnapshotHandle`].
    pub async fn needs_resync(&mut self) {
        loop {
            tokio::select! {
                () = self.alarm.rings(), if self.inputs.is_some() => return,
                Some(looker) = self.lookers.recv() => drop(looker.send(self.snapshot())),
            }
        }
    }

    /// A gateway that sends a packet of an old session would draw the client back to itself, under
    /// the node's own address. The peers are back with the next [`Self::apply`].
    pub async fn end_sessions(&mut self, network: &ObjectId) -> Result<()> {
        self.bound.remove(network);
        match self.devices.get_mut(network) {
            Some(device) => device.end_sessions().await,
            None => Ok(()),
        }
    }

    /// Ends the userspace devices. All else stays.
    pub async fn close(self) {
        self.datapath.finish();
        self.devices.close().await;
    }

    /// Removes all that wgnode put on this node.
    pub async fn down(mut self) -> Result<()> {
        self.devices.keep_only(&BTreeSet::new(), &Topology::read(&self.handle).await?).await?;
        self.datapath.remove(&self.handle).await
    }

    /// The fingerprint of the peer's keys, if it has completed a handshake since they were written.
    pub fn keys_in_use(&self, network: &ObjectId, peer: PublicKey) -> Option<String> {
        self.devices.get(network)?.keys_in_use(peer)
    }

    /// Whether the node has a device of ours, served or not.
    pub async fn has_devices(&self) -> Result<bool> {
        Ok(Topology::read(&self.handle).await?.links.iter().any(|link| link.is_ours()))
    }
}
