//! The order in which a node is programmed, and what wakes it to look again.

use std::collections::{BTreeMap, BTreeSet};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use rtnetlink::{Handle, MulticastGroup};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use wgnode_api::ObjectId;
use wgnode_core::desired::device_name;
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::PublicKey;
use wgnode_core::pool::Family;

use super::admission::{Admitted, admit};
use super::datapath::{self, Datapath};
use super::topology::{self, Topology};
use super::wireguard::Device;
use super::{Desired, NetworkReport, Report, forwarding, links};

/// WireGuard and tc announce no changes, so they are read back this often.
const READ_BACK: Duration = Duration::from_secs(4);
/// Changes to links and routes come in bursts.
const SETTLE: Duration = Duration::from_millis(10);

pub struct Gateway {
    handle: Handle,
    changed: Arc<Notify>,
    read_back_at: Instant,
    datapath: Datapath,
    devices: BTreeMap<ObjectId, Device>,
    last_report: Report,
    _lock: UnixDatagram,
}

/// A network between the two halves of its diff.
struct Pending {
    admitted: Admitted,
    state: DeviceState,
    diff: DeviceDiff,
    is_new: bool,
}

impl Gateway {
    /// Loads the programs and adopts the pinned maps. The node's network is not changed yet.
    pub fn open(bpf_dir: &Path) -> Result<Self> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
        let lock = lock_namespace()?;
        let groups = [Link, Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route];
        let (listener, keep_open, mut events) =
            rtnetlink::new_multicast_connection(&groups).context("opening rtnetlink")?;
        let changed = Arc::new(Notify::new());
        let notify = Arc::clone(&changed);
        tokio::spawn(listener);
        tokio::spawn(async move {
            let _keep_open = keep_open;
            while events.next().await.is_some() {
                notify.notify_one();
            }
        });
        Ok(Self {
            handle: topology::connect()?,
            changed,
            read_back_at: Instant::now(),
            datapath: Datapath::open(bpf_dir)?,
            devices: BTreeMap::new(),
            last_report: Report::new(),
            _lock: lock,
        })
    }

    /// Returns when the node may have drifted from what was last applied.
    pub async fn disturbed(&self) {
        if timeout_at(self.read_back_at, self.changed.notified()).await.is_ok() {
            // Whoever waits for this may give up during the pause, so the next wait must wake too.
            self.changed.notify_one();
            tokio::time::sleep(SETTLE).await;
            self.changed.notified().await;
        }
    }

    /// Blocks its thread while it talks to WireGuard and BPF, so it belongs on the main task.
    ///
    /// Access is taken away first and given last, with the eBPF maps changed in between. So no peer
    /// is ever on a device without its policy, or under that of its address's last holder.
    pub async fn apply(&mut self, desired: &Desired) -> Result<Report> {
        let read_back = Instant::now() >= self.read_back_at;
        if read_back {
            self.read_back_at = Instant::now() + READ_BACK;
            self.devices.values_mut().for_each(Device::forget);
        }
        if let Some(wait) = next_expiry(desired) {
            self.read_back_at = self.read_back_at.min(Instant::now() + wait.min(READ_BACK));
        }
        let mut topology = Topology::read(&self.handle).await?;
        if self.remove_unwanted(desired, &topology).await? {
            topology = Topology::read(&self.handle).await?;
        }

        let (mut report, mut pending) = (Report::new(), Vec::new());
        let mut taken = desired.landmarks.clone();
        // Networks that are being served come first, so that a new one cannot take their addresses.
        let mut networks: Vec<_> = desired.networks.iter().collect();
        networks.sort_by_key(|network| topology.link_named(&device_name(&network.id)).is_none());
        for network in networks {
            let link = topology.link_named(&device_name(&network.id));
            let admitted = admit(network, &topology, link.map(|link| link.index), &mut taken);
            match self.revoke(admitted, &topology).await {
                Ok(network) => pending.push(network),
                Err(error) => _ = report.insert(network.id.clone(), failed(&error)),
            }
        }

        if pending
            .iter()
            .any(|network| topology.link(self.index_of(network)).is_none_or(|l| !l.is_ours()))
        {
            topology = Topology::read(&self.handle).await?;
        }
        let served: Vec<_> =
            pending.iter().map(|p| (self.index_of(p), &p.admitted.network)).collect();
        let mut closed = self.datapath.apply(&self.handle, &topology, &served, read_back).await;

        for network in pending {
            let (id, index) = (network.admitted.network.id.clone(), self.index_of(&network));
            let is_new = network.is_new;
            let result = match &mut closed {
                Ok(closed) => {
                    self.grant(network, &topology, closed.remove(&index).unwrap_or_default()).await
                }
                Err(error) => Err(anyhow::anyhow!("{error:#}")),
            };
            if result.is_err() && is_new {
                self.remove(&id, Some(index)).await?;
            }
            report.insert(id, result.unwrap_or_else(|error| failed(&error)));
        }
        self.log_changes(&report);
        Ok(report)
    }

    /// Ends the userspace devices, which cannot outlive the process. All else stays.
    pub async fn close(self) {
        for device in self.devices.into_values() {
            device.close().await;
        }
    }

    /// Removes all that wgnode put on this node.
    pub async fn down(mut self) -> Result<()> {
        for device in std::mem::take(&mut self.devices).into_values() {
            device.close().await;
        }
        remove_devices(&self.handle).await?;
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

    fn index_of(&self, network: &Pending) -> u32 {
        self.devices.get(&network.admitted.network.id).map_or(0, |device| device.index)
    }

    async fn remove_unwanted(&mut self, desired: &Desired, topology: &Topology) -> Result<bool> {
        let wanted: BTreeSet<&ObjectId> =
            desired.networks.iter().map(|network| &network.id).chain(&desired.untouched).collect();
        let names: BTreeSet<String> = wanted.iter().map(|id| device_name(id)).collect();
        let gone: Vec<ObjectId> =
            self.devices.keys().filter(|id| !wanted.contains(id)).cloned().collect();
        for id in &gone {
            self.remove(id, None).await?;
        }
        let mut removed = false;
        for link in
            topology.links.iter().filter(|link| link.is_ours() && !names.contains(&link.name))
        {
            links::delete(&self.handle, link.index).await?;
            tracing::info!("removed {} ({})", link.name, link.alias.escape_debug());
            removed = true;
        }
        Ok(removed)
    }

    async fn remove(&mut self, id: &ObjectId, link: Option<u32>) -> Result<()> {
        let Some(device) = self.devices.remove(id) else { return Ok(()) };
        let is_userspace = device.implementation() == super::Implementation::Userspace;
        let link = link.or(is_userspace.then_some(device.index));
        device.close().await;
        // A TUN device goes with its last descriptor, which a task of gotatun's may hold for a while.
        match link {
            Some(index) => links::delete(&self.handle, index).await,
            None => Ok(()),
        }
    }

    async fn revoke(&mut self, admitted: Admitted, topology: &Topology) -> Result<Pending> {
        let network = &admitted.network;
        let mut link = topology.link_named(&device_name(&network.id));
        if let (Some(conflict), true) = (&admitted.pool_conflict, network.settings.pools.is_empty())
        {
            bail!("{conflict}");
        }
        if let Some(device) =
            self.devices.get(&network.id).filter(|device| !device.suits(network, link))
        {
            if device.implementation() == super::Implementation::Userspace {
                link = link.filter(|link| link.index != device.index);
            }
            self.remove(&network.id, None).await?;
        }
        let is_new = link.is_none();
        // Found out before a device is made, since making and removing one would wake the next try.
        if is_new && std::net::UdpSocket::bind(("0.0.0.0", network.listen_port())).is_err() {
            bail!(links::port_in_use(network.listen_port()));
        }
        for family in families(&admitted) {
            forwarding::enable(family)?;
        }
        let device = match self.devices.remove(&network.id) {
            Some(device) => device,
            None => Device::open(&self.handle, network, link).await?,
        };
        let device = self.devices.entry(network.id.clone()).or_insert(device);
        let (state, diff) = device.plan(network).await?;
        device.revoke(&diff).await?;
        Ok(Pending { admitted, state, diff, is_new })
    }

    async fn grant(
        &mut self,
        pending: Pending,
        topology: &Topology,
        closed: BTreeMap<String, String>,
    ) -> Result<NetworkReport> {
        let Pending { admitted, state, diff, .. } = pending;
        let Admitted { network, routes, pool_conflict, mut refused } = admitted;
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
        links::configure(&self.handle, topology, link, &network, &routes).await?;
        if !diff.is_empty() {
            tracing::info!("Wireguard {} on {}: {diff}", network.id, link.name);
        }
        Ok(NetworkReport {
            implementation: Some(device.implementation()),
            error: pool_conflict,
            peers,
            refused,
        })
    }

    fn log_changes(&mut self, report: &Report) {
        let nothing = NetworkReport::default();
        for (id, now) in report {
            let before = self.last_report.get(id).unwrap_or(&nothing);
            if let Some(error) = now.error.as_ref().filter(|_| now.error != before.error) {
                tracing::error!("Wireguard {id}: {error}");
            }
            for (peer, cause) in &now.refused {
                if before.refused.get(peer) != Some(cause) {
                    tracing::error!("WireguardPeer {}: {cause}", id.sibling(peer));
                }
            }
        }
        self.last_report.clone_from(report);
    }
}

fn next_expiry(desired: &Desired) -> Option<Duration> {
    let now = jiff::Timestamp::now();
    let peers = desired.networks.iter().flat_map(|network| &network.peers);
    peers
        .filter_map(|peer| Duration::try_from(now.duration_until(peer.member.expires_at?)).ok())
        .min()
}

fn failed(error: &anyhow::Error) -> NetworkReport {
    NetworkReport { error: Some(format!("{error:#}")), ..NetworkReport::default() }
}

fn families(admitted: &Admitted) -> BTreeSet<Family> {
    admitted.network.settings.pools.iter().map(|pool| pool.family()).collect()
}

/// Two instances would remove each other's devices. An abstract socket's name belongs to the network
/// namespace, and is free again however its process ends.
fn lock_namespace() -> Result<UnixDatagram> {
    match UnixDatagram::bind_addr(&SocketAddr::from_abstract_name("wgnode")?) {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            bail!("another wgnode is running in this network namespace: stop it first")
        }
        result => result.context("locking the network namespace"),
    }
}

async fn remove_devices(handle: &Handle) -> Result<usize> {
    let topology = Topology::read(handle).await?;
    let ours: Vec<_> = topology.links.iter().filter(|link| link.is_ours()).collect();
    for link in &ours {
        links::delete(handle, link.index).await?;
    }
    Ok(ours.len())
}

/// Removes all that wgnode put on this node, and returns how many devices that was. The devices go
/// first, so that no peer is served without its policy.
pub async fn down(bpf_dir: &Path) -> Result<usize> {
    let _lock = lock_namespace()?;
    let handle = topology::connect()?;
    let pins = datapath::Pins::existing(bpf_dir)?;
    let devices = remove_devices(&handle).await?;
    if let Some(pins) = pins {
        datapath::remove(pins, &handle).await?;
    }
    Ok(devices)
}
