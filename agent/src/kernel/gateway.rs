//! The order in which a node is programmed.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use anyhow::{Context, Error, Result, anyhow, bail};
use rtnetlink::Handle;
use wgnode_api::ObjectId;
use wgnode_core::desired::{Network, device_name};
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::PublicKey;
use wgnode_core::settings::NetworkSettings;

use super::admission::{Admitted, admit};
use super::alarm::Alarm;
use super::datapath::Datapath;
use super::devices::Devices;
use super::topology::{self, Topology};
use super::{Desired, NetworkReport, Report, down, forwarding, links};

pub struct Gateway {
    handle: Handle,
    alarm: Alarm,
    datapath: Datapath,
    devices: Devices,
    /// New networks whose device had to be removed again. Since that very change rings the alarm,
    /// they are not tried again with the same settings before the next read-back.
    abandoned: BTreeMap<ObjectId, NetworkSettings>,
    last_report: Report,
    _lock: UnixDatagram,
}

/// A network between the two halves of its diff.
struct Pending {
    admitted: Admitted,
    device: u32,
    is_new: bool,
    state: DeviceState,
    diff: DeviceDiff,
}

impl Gateway {
    /// Loads the programs and adopts the pinned maps. The node's network is not changed yet.
    pub fn open(bpf_dir: &Path) -> Result<Self> {
        let (_lock, handle) = (down::lock_namespace()?, topology::connect()?);
        Ok(Self {
            alarm: Alarm::new()?,
            datapath: Datapath::open(bpf_dir)?,
            devices: Devices::new(handle.clone()),
            handle,
            abandoned: BTreeMap::new(),
            last_report: Report::new(),
            _lock,
        })
    }

    /// Returns when the node may have drifted from what was last applied.
    pub async fn disturbed(&self) {
        self.alarm.rings().await;
    }

    /// Blocks its thread while it talks to WireGuard and BPF, so it belongs on the main task.
    ///
    /// Access is taken away first and given last, with the eBPF maps changed in between. So no peer
    /// is ever on a device without its policy, or under that of its address's last holder.
    pub async fn apply(&mut self, desired: &Desired) -> Result<Report> {
        let read_back = self.alarm.is_read_back_due(desired);
        if read_back {
            self.devices.forget();
            self.abandoned.clear();
        }
        let mut topology = Topology::read(&self.handle).await?;
        let wanted =
            desired.networks.iter().map(|network| &network.id).chain(&desired.untouched).collect();
        if self.devices.keep_only(&wanted, &topology).await? > 0 {
            topology = Topology::read(&self.handle).await?;
        }

        let (mut report, mut pending) = (Report::new(), Vec::new());
        let mut taken = desired.landmarks.clone();
        let device_of = |network: &Network| {
            topology.link_named(&device_name(&network.id)).map(|link| link.index)
        };
        // Networks that are being served come first, so that a new one cannot take their addresses.
        let mut networks: Vec<_> = desired.networks.iter().collect();
        networks.sort_by_key(|network| device_of(network).is_none());
        for network in networks {
            let id = network.id.clone();
            if self.abandoned.get(&id) == Some(&network.settings) {
                report.extend(self.last_report.get(&id).map(|last| (id, last.clone())));
                continue;
            }
            let device = device_of(network);
            let last_alias = device.and_then(|device| self.datapath.alias_on(device));
            match self
                .revoke(admit(network, &topology, device, last_alias, &mut taken), &topology)
                .await
            {
                Ok(network) => pending.push(network),
                Err(error) => _ = report.insert(id.clone(), self.failed(&id, &error)),
            }
        }

        if pending
            .iter()
            .any(|network| topology.link(network.device).is_none_or(|link| !link.is_ours()))
        {
            topology = Topology::read(&self.handle).await?;
        }
        let served: Vec<_> =
            pending.iter().map(|network| (network.device, &network.admitted)).collect();
        let mut closed = self.datapath.apply(&self.handle, &topology, &served, read_back).await;

        for network in pending {
            let Network { id, settings, .. } = &network.admitted.network;
            let (id, if_new) = (id.clone(), network.is_new.then(|| settings.clone()));
            let result = match closed.as_mut().map(|closed| closed.remove(&network.device)) {
                Ok(closed) => self.grant(network, &topology, closed.unwrap_or_default()).await,
                Err(error) => Err(anyhow!("{error:#}")),
            };
            if let (Err(_), Some(settings)) = (&result, if_new) {
                self.devices.remove(&id).await?;
                self.abandoned.insert(id.clone(), settings);
            }
            report.insert(id.clone(), result.unwrap_or_else(|error| self.failed(&id, &error)));
        }
        log_changes(&std::mem::replace(&mut self.last_report, report.clone()), &report, desired);
        Ok(report)
    }

    /// Ends the userspace devices. All else stays.
    pub async fn close(self) {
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

    async fn revoke(&mut self, admitted: Admitted, topology: &Topology) -> Result<Pending> {
        let network = &admitted.network;
        if let (Some(conflict), []) = (&admitted.pool_conflict, &network.settings.pools[..]) {
            bail!("{conflict}");
        }
        let (device, is_new) = self.devices.ensure(network, topology).await?;
        let (state, diff) = device.plan(network).await?;
        device.revoke(&diff).await?;
        Ok(Pending { device: device.index, admitted, is_new, state, diff })
    }

    async fn grant(
        &mut self,
        pending: Pending,
        topology: &Topology,
        closed: BTreeMap<String, String>,
    ) -> Result<NetworkReport> {
        let Pending { admitted, state, diff, .. } = pending;
        let (network, mut refused) = (&admitted.network, admitted.refused.clone());
        let device = self.devices.get_mut(&network.id).context("the device has vanished")?;
        let link = topology.link(device.index).context("the device has vanished")?;
        let absent =
            network.peers.iter().filter(|peer| !state.peers.contains_key(&peer.member.public_key));
        let unkeyed = "its preshared key has not reached this node";
        refused.extend(
            absent.map(|peer| (peer.member.name.clone(), unkeyed.to_owned())).chain(closed),
        );

        let peers = state.peers.len();
        device.grant(&diff, state).await?;
        links::configure(&self.handle, topology, link, &admitted).await?;
        network.settings.pools.iter().try_for_each(|pool| forwarding::enable(pool.family()))?;
        if !diff.is_empty() {
            tracing::info!("Wireguard {} on {}: {diff}", network.id, link.name);
        }
        Ok(NetworkReport {
            implementation: Some(device.implementation()),
            error: admitted.pool_conflict,
            peers,
            refused,
        })
    }

    /// A device that is there goes on serving, and clients must not be sent away from it.
    fn failed(&self, id: &ObjectId, error: &Error) -> NetworkReport {
        let last = self.last_report.get(id).cloned().unwrap_or_default();
        let implementation = self.devices.get(id).map(|device| device.implementation());
        NetworkReport { implementation, error: Some(format!("{error:#}")), ..last }
    }
}

fn log_changes(before: &Report, after: &Report, desired: &Desired) {
    let nothing = NetworkReport::default();
    for id in before.keys().filter(|id| !after.contains_key(id) && !desired.untouched.contains(id))
    {
        tracing::info!("Wireguard {id} is no longer served here");
    }
    for (id, now) in after {
        let then = before.get(id).unwrap_or(&nothing);
        if let Some(error) = now.error.as_ref().filter(|_| now.error != then.error) {
            tracing::error!("Wireguard {id}: {error}");
        }
        for (peer, cause) in
            now.refused.iter().filter(|(peer, cause)| then.refused.get(*peer) != Some(cause))
        {
            tracing::error!("WireguardPeer {}: {cause}", id.sibling(peer));
        }
    }
}
