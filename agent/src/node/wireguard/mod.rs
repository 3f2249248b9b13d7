//! A WireGuard device: in the kernel, or else in this process.

mod attributes;
mod coalesce;
mod datagrams;
mod handshakes;
mod layout;
mod netlink;
mod partial;
mod segment;
mod session;
mod thread;
mod tun;
mod udp;
mod userspace;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use netlink_packet_route::link::InfoKind;
use rtnetlink::Handle;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;
use wgnode_core::desired::{Member, Network, device_name};
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::{PublicKey, fingerprint};

use self::handshakes::Handshakes;
pub use self::netlink::KernelDevice;
#[cfg(test)]
pub use self::session::Session;
pub use self::session::{SESSION_LIFETIME, Sessions, Wake};
pub use self::userspace::remove_dead_sockets;
use self::userspace::{UserspaceDevice, UserspaceHandle};
use super::links;
use super::topology::Link;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Implementation {
    Kernel,
    Userspace,
}

impl fmt::Display for Implementation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kernel => "kernel",
            Self::Userspace => "userspace",
        })
    }
}

/// Reads a device and restarts its sessions, while another task keeps writing it. It never gives a
/// peer access, or gives back access that was taken away.
#[derive(Clone)]
pub enum DeviceHandle {
    Kernel(KernelDevice),
    Userspace(UserspaceHandle),
}

impl DeviceHandle {
    pub async fn read(&self) -> Result<(DeviceState, Sessions)> {
        match self {
            Self::Kernel(device) => block_in_place(|| device.read()),
            Self::Userspace(device) => device.read().await,
        }
    }

    /// Discards the peers' sessions, endpoints and unanswered initiations.
    pub async fn reset(&self, peers: &[PublicKey]) -> Result<()> {
        match self {
            _ if peers.is_empty() => Ok(()),
            Self::Kernel(device) => block_in_place(|| device.reset(peers)),
            Self::Userspace(device) => device.reset(peers).await,
        }
    }

    pub async fn wake(&self, wakes: &[Wake]) -> Result<()> {
        match self {
            _ if wakes.is_empty() => Ok(()),
            Self::Kernel(device) => block_in_place(|| device.wake(wakes)),
            Self::Userspace(device) => device.wake(wakes).await,
        }
    }

    /// Sends each peer one keepalive, after a handshake if its session is old.
    pub async fn keep_alive(&self, peers: &[PublicKey]) -> Result<()> {
        match self {
            _ if peers.is_empty() => Ok(()),
            Self::Kernel(device) => block_in_place(|| device.keep_alive(peers)),
            Self::Userspace(device) => device.keep_alive(peers).await,
        }
    }
}

enum Backend {
    Kernel(KernelDevice),
    Userspace(UserspaceDevice),
}

pub struct Device {
    pub index: u32,
    backend: Backend,
    /// Whether the spec asked for the userspace implementation when the device was opened.
    wants_userspace: bool,
    /// As last read or written. `None` when it must be read again.
    state: Option<DeviceState>,
    read_at: Instant,
    handshakes: Handshakes,
    /// The last reading, with its time, until the history has taken it.
    sessions: Option<(SystemTime, Sessions)>,
}

/// Reading a device takes time for each peer, so a large one is read less often.
fn is_read_due(peers: usize, since_last: Duration) -> bool {
    peers <= 1000 || since_last >= Duration::from_millis(3 * peers.min(10_000) as u64)
}

impl Device {
    /// Adopts `link` if it suits the network, and otherwise creates a device.
    pub async fn open(handle: &Handle, network: &Network, link: Option<&Link>) -> Result<Self> {
        let name = device_name(&network.id);
        let wants_userspace = network.settings.userspace;
        let in_kernel = match link {
            Some(link) if link.kind != Some(InfoKind::Wireguard) => {
                bail!("the device {name} exists, and is not a WireGuard device: remove it")
            }
            Some(_) if !wants_userspace => true,
            _ if network.keys.is_none() => bail!("the server key has not reached this node"),
            Some(link) => links::delete(handle, link.index).await.map(|()| false)?,
            None => !wants_userspace && links::create_wireguard(handle, &name).await?,
        };
        let backend = match in_kernel {
            true => Backend::Kernel(KernelDevice::new(&name)?),
            false => Backend::Userspace(UserspaceDevice::create(&name).await?),
        };
        let index = match link {
            Some(link) if in_kernel && link.is_ours() => link.index,
            _ => links::claim(handle, &name, &network.id).await?,
        };
        let handshakes = Handshakes::new(SystemTime::now());
        Ok(Self {
            index,
            backend,
            wants_userspace,
            state: None,
            read_at: Instant::now(),
            handshakes,
            sessions: None,
        })
    }

    pub fn implementation(&self) -> Implementation {
        match self.backend {
            Backend::Kernel(_) => Implementation::Kernel,
            Backend::Userspace(_) => Implementation::Userspace,
        }
    }

    /// Whether this device can go on serving `network`. `link` is the link that has its name now. A
    /// switch of implementation waits until the keys are there, since the new device needs them.
    pub fn suits(&self, network: &Network, link: Option<&Link>) -> bool {
        link.is_some_and(|link| link.index == self.index && link.is_ours())
            && (self.wants_userspace == network.settings.userspace || network.keys.is_none())
    }

    /// Stops a userspace device. A kernel device keeps running.
    pub async fn close(self) {
        if let Backend::Userspace(device) = self.backend {
            device.stop().await;
        }
    }

    /// Makes the next plan read the device again, unless it is large and has been read lately.
    pub fn invalidate(&mut self) {
        let since = self.read_at.elapsed();
        self.state.take_if(|state| is_read_due(state.peers.len(), since));
    }

    /// Returns the state that serves `network`, and the diff that leads there. Until
    /// [`Self::grant`] succeeds, the device's state counts as unknown.
    pub async fn plan(&mut self, network: &Network) -> Result<(DeviceState, DeviceDiff)> {
        let observed = match self.state.take() {
            Some(state) => state,
            None => self.read().await?,
        };
        let desired = observed.serving(network, network.members());
        let diff = DeviceDiff::between(&observed, &desired);
        Ok((desired, diff))
    }

    /// Like [`Self::plan`], for replacing the peers `old` by `new`. `None` if a full plan is
    /// needed.
    pub fn plan_change(
        &mut self,
        network: &Network,
        old: &[Arc<Member>],
        new: &[Arc<Member>],
    ) -> Option<(DeviceState, DeviceDiff)> {
        partial::plan(self.state.take()?, network, old, new)
    }

    pub fn handle(&self) -> DeviceHandle {
        match &self.backend {
            Backend::Kernel(device) => DeviceHandle::Kernel(device.clone()),
            Backend::Userspace(device) => DeviceHandle::Userspace(device.handle()),
        }
    }

    async fn read(&mut self) -> Result<DeviceState> {
        let started = SystemTime::now();
        let (state, sessions) = self.handle().read().await?;
        self.handshakes.on_read(&state, &sessions);
        (self.read_at, self.sessions) = (Instant::now(), Some((started, sessions)));
        Ok(state)
    }

    /// The sessions, if this pass has read the device.
    pub fn sessions(&self) -> Option<&Sessions> {
        self.sessions.as_ref().map(|(_, sessions)| sessions)
    }

    pub fn take_sessions(&mut self) -> Option<(SystemTime, Sessions)> {
        self.sessions.take()
    }

    /// Removes the peers that have connected, which discards their sessions and endpoints. The next
    /// plan adds them again.
    pub async fn end_sessions(&mut self) -> Result<()> {
        self.state = None;
        self.read().await?;
        let removed = self.handshakes.take_connected();
        self.revoke(&DeviceDiff { removed, ..DeviceDiff::default() }).await
    }

    /// The fingerprint of the keys on the device, if the peer has made a handshake with them.
    pub fn keys_in_use(&self, peer: PublicKey) -> Option<String> {
        let state = self.state.as_ref()?;
        let (server, preshared) =
            (state.private_key.as_ref()?, &state.peers.get(&peer)?.preshared_key);
        let is_userspace = self.implementation() == Implementation::Userspace;
        self.handshakes
            .is_current(&peer, is_userspace)
            .then(|| fingerprint(server.public_key(), peer, preshared.as_ref()))
    }

    /// Applies the first half of a diff: the removal of peers and of allowed IPs.
    pub async fn revoke(&mut self, diff: &DeviceDiff) -> Result<()> {
        match &mut self.backend {
            Backend::Kernel(device) => device.revoke(diff),
            Backend::Userspace(device) => device.revoke(diff).await,
        }
    }

    /// Applies the rest of the diff, after which the device is in `state`.
    pub async fn grant(&mut self, diff: &DeviceDiff, state: DeviceState) -> Result<()> {
        match &mut self.backend {
            Backend::Kernel(device) => device.grant(diff)?,
            Backend::Userspace(device) => device.grant(diff).await?,
        }
        self.handshakes.on_write(diff, SystemTime::now());
        self.state = Some(state);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_device_is_read_in_every_pass_and_the_largest_every_half_minute() {
        let wait = |peers| (0..).find(|seconds| is_read_due(peers, Duration::from_secs(*seconds)));
        assert_eq!([1000, 2000, 10_000, 65_000].map(wait), [0, 6, 30, 30].map(Some));
    }
}
