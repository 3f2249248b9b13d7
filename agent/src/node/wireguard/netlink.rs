//! The kernel's WireGuard, over generic netlink.

use std::io;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, anyhow, bail};
use ipnetwork::IpNetwork;
use wgnode_core::diff::{DeviceDiff, DevicePeer, DeviceState};
use wgnode_core::keys::{PublicKey, SecretKey};
use wireguard_control::{
    Backend, Device, DeviceUpdate, InterfaceName, Key, PeerConfigBuilder, PeerInfo,
};

use super::session::{Session, Sessions};
use crate::entropy;
use crate::node::port::port_in_use;

/// wireguard-control cannot split one peer over several messages, and its error for a peer that is
/// too large would print the keys. So allowed IPs are added in chunks.
const PREFIXES_AT_ONCE: usize = 64;

#[derive(Clone)]
pub struct KernelDevice(InterfaceName);

impl KernelDevice {
    pub fn new(name: &str) -> Result<Self> {
        name.parse().map(Self).map_err(|error| anyhow!("the device name {name}: {error}"))
    }

    /// A dump can miss peers if another process writes to the device meanwhile. The missed peers
    /// are then written again, which is harmless, and the next read is complete.
    pub fn read(&self) -> Result<(DeviceState, Sessions)> {
        let device = Device::get(&self.0, Backend::Kernel).map_err(without_payload);
        let device = device.context("reading the WireGuard device")?;
        let secret = |key: Option<Key>| {
            key.filter(|key| key.0 != [0; 32]).map(|key| SecretKey::from_bytes(key.0))
        };
        let mut state = DeviceState {
            private_key: secret(device.private_key),
            listen_port: device.listen_port.unwrap_or(0),
            ..DeviceState::default()
        };
        let sessions = (device.peers.iter().filter(|peer| peer.config.endpoint.is_some()))
            .map(|PeerInfo { config, stats }| {
                let session = Session {
                    endpoint: config.endpoint,
                    handshake: stats.last_handshake_time.filter(|time| *time != UNIX_EPOCH),
                    received: stats.rx_bytes,
                    sent: stats.tx_bytes,
                };
                (PublicKey(config.public_key.0), session)
            })
            .collect();
        // A peer that spans two messages is listed twice, the second time with allowed IPs only.
        for part in device.peers.into_iter().map(|peer| peer.config) {
            let peer: &mut DevicePeer =
                state.peers.entry(PublicKey(part.public_key.0)).or_default();
            peer.preshared_key = peer.preshared_key.take().or(secret(part.preshared_key));
            let prefixes = part.allowed_ips.iter().map(|ip| IpNetwork::new(ip.address, ip.cidr));
            peer.allowed_ips.extend(prefixes.flatten());
            peer.allowed_ips.sort();
            peer.allowed_ips.dedup();
        }
        Ok((state, sessions))
    }

    pub fn revoke(&self, diff: &DeviceDiff) -> Result<()> {
        let removal = |key: &PublicKey| PeerConfigBuilder::new(&Key(key.0)).remove();
        let mut peers: Vec<_> = diff.removed.iter().map(removal).collect();
        // Replacing a peer's allowed IPs would drop its packets for a moment. Giving a prefix to
        // another peer does not, so move the lost prefixes to a throwaway peer and then remove
        // that.
        let lost: Vec<IpNetwork> =
            diff.written.iter().flat_map(|change| change.lost.clone()).collect();
        if !lost.is_empty() {
            let throwaway = entropy::private_key()?.public_key();
            peers.extend(additions(throwaway, &lost));
            peers.push(removal(&throwaway));
        }
        self.write(DeviceUpdate::new(), &peers).context("removing peers from the WireGuard device")
    }

    pub fn grant(&self, diff: &DeviceDiff) -> Result<()> {
        let mut update = DeviceUpdate::new();
        if let Some(key) = &diff.private_key {
            update = update.set_private_key(Key(key.expose_bytes()));
        }
        let mut peers = Vec::new();
        for change in &diff.written {
            let mut peer = PeerConfigBuilder::new(&Key(change.public_key.0));
            if change.preshared_key_changed {
                let key = change.peer.preshared_key.as_ref();
                peer = peer.set_preshared_key(Key(key.map_or([0; 32], SecretKey::expose_bytes)));
            }
            peers.push(peer);
            peers.extend(additions(change.public_key, &change.gained));
        }
        self.write(update, &peers).context("writing peers to the WireGuard device")?;

        // The port is set last, so that the peers are still served on the old one if it is in use.
        let Some(port) = diff.listen_port else { return Ok(()) };
        match self.write(DeviceUpdate::new().set_listen_port(port), &[]) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => bail!(port_in_use(port)),
            result => result.context("setting the listen port"),
        }
    }

    fn write(&self, update: DeviceUpdate, peers: &[PeerConfigBuilder]) -> io::Result<()> {
        let update = update.add_peers(peers);
        if update == DeviceUpdate::new() {
            return Ok(());
        }
        update.apply(&self.0, Backend::Kernel).map_err(without_payload)
    }
}

fn additions(peer: PublicKey, prefixes: &[IpNetwork]) -> impl Iterator<Item = PeerConfigBuilder> {
    prefixes.chunks(PREFIXES_AT_ONCE).map(move |chunk| {
        let add = |peer: PeerConfigBuilder, prefix: &IpNetwork| {
            peer.add_allowed_ip(prefix.ip(), prefix.prefix())
        };
        chunk.iter().fold(PeerConfigBuilder::new(&Key(peer.0)), add)
    })
}

/// Strips the text from wireguard-control's own errors, which quote the failed message with its
/// keys.
fn without_payload(error: io::Error) -> io::Error {
    if error.raw_os_error().is_some() { error } else { error.kind().into() }
}
