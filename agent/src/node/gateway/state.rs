//! The gateway's state, from opening to closing: what it should serve, and what it has programmed.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rtnetlink::Handle;
use tokio::sync::{mpsc, oneshot};
use wgnode_abi::Counter;
use wgnode_api::ObjectId;
use wgnode_core::assemble::Inputs;
use wgnode_core::keys::PublicKey;
use wgnode_core::settings::NetworkSettings;

use super::snapshot::{NodeSnapshot, SnapshotHandle};
use crate::history::History;
use crate::node::datapath::{Datapath, FailoverEvents, FailoverMaps};
use crate::node::devices::Devices;
use crate::node::dial::Dialer;
use crate::node::dns::DnsService;
use crate::node::drift::DriftWatch;
use crate::node::firewall::FirewallWatch;
use crate::node::lock::lock_namespace;
use crate::node::model::{BoundNetwork, Report, ServedDevice, SiteReport};
use crate::node::options::Options;
use crate::node::topology::{self, Topology};
use crate::node::transit::{self, Transit};
use crate::node::wireguard::DeviceHandle;
use crate::node::{floating, links, return_routes};

pub struct Gateway {
    pub(super) handle: Handle,
    pub(super) options: Options,
    pub(super) drift: DriftWatch,
    pub(super) datapath: Datapath,
    pub(super) devices: Devices,
    pub(super) firewall: FirewallWatch,
    pub(super) dns: DnsService,
    pub(super) dialers: BTreeMap<ObjectId, Dialer>,
    pub(super) transit: Transit,
    /// `None` until the first [`Self::set`]. Before then, access is only taken away.
    pub(super) inputs: Option<Inputs>,
    /// The networks that the last pass programmed completely.
    pub(super) bound: BTreeMap<ObjectId, BoundNetwork>,
    /// New networks that failed, and whose device was removed again. That removal is a link event,
    /// which starts another pass. To avoid a busy loop, they are not retried with the same settings
    /// before the next read-back.
    pub(super) abandoned: BTreeMap<ObjectId, NetworkSettings>,
    /// The networks that have a working device, whether or not their last pass was complete.
    pub(super) served: BTreeMap<ObjectId, ServedDevice>,
    pub(super) report: Report,
    pub(super) sites: BTreeMap<ObjectId, SiteReport>,
    pub(super) history: History,
    snapshots: SnapshotHandle,
    snapshot_requests: mpsc::Receiver<oneshot::Sender<NodeSnapshot>>,
    _lock: UnixDatagram,
}

impl Gateway {
    /// Loads the programs and adopts the pinned maps, without changing the node's network yet.
    pub fn open(bpf_dir: &Path, options: Options, history: History) -> Result<Self> {
        let (_lock, handle) = (lock_namespace()?, topology::connect()?);
        let (snapshots, snapshot_requests) = SnapshotHandle::new();
        let (drift, datapath) = (DriftWatch::new()?, Datapath::open(bpf_dir, &options, &history)?);
        let routes = options.cluster.as_ref().map(|cluster| cluster.routes.clone());
        Ok(Self {
            dns: DnsService::new(Arc::clone(datapath.opened())),
            dialers: BTreeMap::new(),
            transit: Transit::new(
                handle.clone(),
                routes.unwrap_or_default(),
                Some(datapath.transit_pin()),
            ),
            sites: BTreeMap::new(),
            drift,
            datapath,
            history,
            devices: Devices::new(handle.clone()),
            handle,
            options,
            firewall: FirewallWatch::default(),
            inputs: None,
            bound: BTreeMap::new(),
            abandoned: BTreeMap::new(),
            served: BTreeMap::new(),
            report: Report::new(),
            snapshots,
            snapshot_requests,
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

    pub fn history(&self) -> &History {
        &self.history
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The networks that can fail over to this node or from it.
    pub fn served(&self) -> impl Iterator<Item = (&ObjectId, &ServedDevice, DeviceHandle)> {
        self.served
            .iter()
            .filter_map(|(id, device)| Some((id, device, self.devices.get(id)?.handle())))
    }

    /// Works once, and only in a cluster.
    pub fn open_failover(&mut self) -> Result<(Arc<FailoverMaps>, FailoverEvents)> {
        self.datapath
            .open_failover(self.options.cluster.as_ref().map_or(0, |one| one.failover_port))
    }

    pub fn snapshots(&self) -> SnapshotHandle {
        self.snapshots.clone()
    }

    /// Returns when the node may have drifted from what was last applied. While it waits, it
    /// answers requests from [`SnapshotHandle`]s.
    pub async fn needs_resync(&mut self) {
        loop {
            tokio::select! {
                () = self.drift.wait(), if self.inputs.is_some() => return,
                Some(request) = self.snapshot_requests.recv() => drop(request.send(self.snapshot())),
            }
        }
    }

    /// Ends the network's WireGuard sessions. WireGuard roams to the source of any valid packet, so
    /// one sent in an old session would pull the client back to this node's own address. The next
    /// [`Self::apply`] adds the peers again.
    pub async fn end_sessions(&mut self, network: &ObjectId) -> Result<()> {
        self.bound.remove(network);
        match self.devices.get_mut(network) {
            Some(device) => device.end_sessions().await,
            None => Ok(()),
        }
    }

    /// Stops the userspace devices. Everything else stays in the kernel, and keeps serving.
    pub async fn close(mut self) {
        if let Err(error) = self.datapath.restore_pins() {
            tracing::error!(
                "{error:#}; policy would end with this process, so the tunnels are stopped"
            );
            for (_, device) in self.devices.iter() {
                links::set_down(&self.handle, device.index).await.ok();
            }
        }
        self.datapath.finish();
        self.history.flush();
        self.devices.close().await;
    }

    /// Removes everything that wgnode put on this node.
    pub async fn down(mut self) -> Result<()> {
        let topology = Topology::read()?;
        self.dns.keep_only(|_| false);
        self.devices.keep_only(&BTreeSet::new(), &topology).await?;
        return_routes::apply(&self.handle, &topology, &[]).await?;
        transit::remove(&self.handle, &topology).await?;
        floating::hold_only(&self.handle, &topology, &[]).await?;
        self.history.keep_only(|_| false);
        self.datapath.flow_log().write_ended().ok();
        self.history.flush();
        self.datapath.remove(&self.handle).await
    }

    /// The fingerprint of the peer's keys, if it has completed a handshake since they were written.
    pub fn keys_in_use(&self, network: &ObjectId, peer: PublicKey) -> Option<String> {
        self.devices.get(network)?.keys_in_use(peer)
    }

    /// Whether an earlier process has served here, and `wgnode down` has not run since.
    pub fn was_running(&self) -> bool {
        self.datapath.was_running()
    }

    fn snapshot(&mut self) -> NodeSnapshot {
        self.firewall.refresh(self.datapath.maps().count(Counter::Opened));
        NodeSnapshot {
            options: self.options.clone(),
            desired: self.inputs.as_ref().map(Inputs::desired),
            bound: self.bound.clone(),
            report: self.report.clone(),
            devices: self
                .devices
                .iter()
                .map(|(id, device)| (id.clone(), device.handle()))
                .collect(),
            maps: Arc::clone(self.datapath.maps()),
            sites: self.sites.clone(),
            resolvers: self.dns.resolvers(),
            opened: Arc::clone(self.datapath.opened()),
            history: self.history.clone(),
            flow_log: Arc::clone(self.datapath.flow_log()),
            hooks: self.datapath.hooks(),
            blockers: self.firewall.blockers().to_vec(),
        }
    }
}
