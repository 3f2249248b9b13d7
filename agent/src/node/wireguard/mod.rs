//! A WireGuard device: the kernel's, or else one in this process.

mod netlink;
mod userspace;

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Result, bail};
use netlink_packet_route::link::InfoKind;
use rtnetlink::Handle;
use serde::{Deserialize, Serialize};
use wgnode_core::desired::{Member, Network, device_name};
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::{PublicKey, fingerprint};

use self::netlink::KernelDevice;
pub use self::userspace::remove_dead_sockets;
use self::userspace::{UserspaceDevice, UserspaceReader};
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

/// When each peer that ever did last completed a handshake.
type Handshakes = HashMap<PublicKey, SystemTime>;

/// What a device has learned of a peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Session {
    pub endpoint: Option<SocketAddr>,
    pub handshake: Option<SystemTime>,
    pub received: u64,
    pub sent: u64,
}

/// Only the peers that the device has heard from.
pub type Sessions = HashMap<PublicKey, Session>;

/// Reads a device while another task goes on writing it.
#[derive(Clone)]
pub enum Reader {
    Kernel(KernelDevice),
    Userspace(UserspaceReader),
}

impl Reader {
    /// Blocks its thread.
    pub async fn read(&self) -> Result<(DeviceState, Sessions)> {
        match self {
            Self::Kernel(device) => device.read(),
            Self::Userspace(device) => device.read().await,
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
    /// Whether the spec asked for userspace when the device was made.
    forced: bool,
    /// As last read or written. `None` when it must be read again.
    state: Option<DeviceState>,
    handshakes: Handshakes,
    /// When the server key was written, or else when the device was adopted.
    keyed_at: SystemTime,
    /// When a preshared key was changed since then.
    rekeyed: Handshakes,
}

impl Device {
    /// Adopts `link` if it suits the network, and else makes a device.
    pub async fn open(handle: &Handle, network: &Network, link: Option<&Link>) -> Result<Self> {
        let name = device_name(&network.id);
        let forced = network.settings.userspace;
        let in_kernel = match link {
            Some(link) if link.kind != Some(InfoKind::Wireguard) => {
                bail!("the device {name} exists, and is not the kernel's WireGuard: remove it")
            }
            Some(_) if !forced => true,
            _ if network.keys.is_none() => bail!("the server key has not reached this node"),
            Some(link) => links::delete(handle, link.index).await.map(|()| false)?,
            None => !forced && links::create_wireguard(handle, &name).await?,
        };
        let backend = match in_kernel {
            true => Backend::Kernel(KernelDevice::new(&name)?),
            false => Backend::Userspace(UserspaceDevice::create(&name).await?),
        };
        let index = match link {
            Some(link) if in_kernel && link.is_ours() => link.index,
            _ => links::claim(handle, &name, &network.id).await?,
        };
        let (handshakes, rekeyed) = Default::default();
        Ok(Self {
            index,
            backend,
            forced,
            state: None,
            handshakes,
            keyed_at: SystemTime::now(),
            rekeyed,
        })
    }

    pub fn implementation(&self) -> Implementation {
        match self.backend {
            Backend::Kernel(_) => Implementation::Kernel,
            Backend::Userspace(_) => Implementation::Userspace,
        }
    }

    /// Whether this is still the device for `network`, whose link is now `link`.
    pub fn suits(&self, network: &Network, link: Option<&Link>) -> bool {
        link.is_some_and(|link| link.index == self.index && link.is_ours())
            && (self.forced == network.settings.userspace || network.keys.is_none())
    }

    /// Ends a userspace device. The kernel's stays.
    pub async fn close(self) {
        if let Backend::Userspace(device) = self.backend {
            device.stop().await;
        }
    }

    pub fn forget(&mut self) {
        self.state = None;
    }

    /// Returns the state that serves `network`, and the way there.
    pub async fn plan(&mut self, network: &Network) -> Result<(DeviceState, DeviceDiff)> {
        let observed = match self.state.take() {
            Some(state) => state,
            None => self.read().await?,
        };
        let desired = observed.serving(network, network.members());
        let diff = DeviceDiff::between(&observed, &desired);
        Ok((desired, diff))
    }

    /// The same for some peers only, at a cost that does not grow with the others. `None` if the
    /// device must be read first, or another peer has one of the new keys.
    pub fn plan_change(
        &mut self,
        network: &Network,
        old: &[Arc<Member>],
        new: &[Arc<Member>],
    ) -> Option<(DeviceState, DeviceDiff)> {
        let mut state = self.state.take()?;
        let before = DeviceState {
            private_key: state.private_key.clone(),
            listen_port: state.listen_port,
            peers: old
                .iter()
                .filter_map(|member| state.peers.remove_entry(&member.public_key))
                .collect(),
        };
        let after = before.serving(network, new.iter());
        let diff = DeviceDiff::between(&before, &after);
        let is_unique =
            after.peers.into_iter().all(|(key, peer)| state.peers.insert(key, peer).is_none());
        (is_unique && diff.private_key.is_none() && diff.listen_port.is_none())
            .then_some((state, diff))
    }

    pub fn reader(&self) -> Reader {
        match &self.backend {
            Backend::Kernel(device) => Reader::Kernel(device.clone()),
            Backend::Userspace(device) => Reader::Userspace(device.reader()),
        }
    }

    async fn read(&mut self) -> Result<DeviceState> {
        let (state, sessions) = self.reader().read().await?;
        self.handshakes = sessions
            .into_iter()
            .filter_map(|(key, session)| Some((key, session.handshake?)))
            .collect();
        self.rekeyed.retain(|peer, _| state.peers.contains_key(peer));
        Ok(state)
    }

    /// Removes the peers that have connected, and with them their sessions and endpoints. The next
    /// plan adds them again.
    pub async fn end_sessions(&mut self) -> Result<()> {
        self.state = None;
        self.read().await?;
        let removed = std::mem::take(&mut self.handshakes).into_keys().collect();
        self.revoke(&DeviceDiff { removed, ..DeviceDiff::default() }).await
    }

    pub fn keys_in_use(&self, peer: PublicKey) -> Option<String> {
        let state = self.state.as_ref()?;
        let (server, preshared) =
            (state.private_key.as_ref()?, &state.peers.get(&peer)?.preshared_key);
        let written_at = self.rekeyed.get(&peer).unwrap_or(&self.keyed_at);
        // gotatun dates a peer's first handshake to when the peer was added. But there a new key
        // ends every session, so any handshake that it shows was made with the present keys.
        let is_userspace = self.implementation() == Implementation::Userspace;
        (self.handshakes.get(&peer)? > written_at || is_userspace)
            .then(|| fingerprint(server.public_key(), peer, preshared.as_ref()))
    }

    /// The first half of a diff: all that is taken away.
    pub async fn revoke(&mut self, diff: &DeviceDiff) -> Result<()> {
        match &mut self.backend {
            Backend::Kernel(device) => device.revoke(diff),
            Backend::Userspace(device) => device.revoke(diff).await,
        }
    }

    /// The second half, after which the device is in `state`.
    pub async fn grant(&mut self, diff: &DeviceDiff, state: DeviceState) -> Result<()> {
        match &mut self.backend {
            Backend::Kernel(device) => device.grant(diff)?,
            Backend::Userspace(device) => device.grant(diff).await?,
        }
        let now = SystemTime::now();
        let rekeyed =
            diff.written.iter().filter(|change| change.preshared_key_changed && !change.is_new);
        for change in rekeyed {
            self.rekeyed.insert(change.public_key, now);
            self.handshakes.remove(&change.public_key);
        }
        if diff.private_key.is_some() {
            (self.keyed_at, self.rekeyed) = (now, Handshakes::new());
            self.handshakes.clear();
        }
        self.state = Some(state);
        Ok(())
    }
}
