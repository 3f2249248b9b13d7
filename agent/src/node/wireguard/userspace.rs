//! WireGuard in this process (gotatun), on a TUN device. It stops when the process exits.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use futures::future::join_all;
use gotatun::device::configure::{PeerMut, PeerStats};
use gotatun::device::uapi::UapiServer;
use gotatun::device::{Device, DeviceBuilder, Peer};
use gotatun::x25519::StaticSecret;
use tokio::time::timeout;
use wgnode_abi::failover::{INITIATION_BYTES, RESPONSE_BYTES};
use wgnode_core::diff::{DeviceDiff, DevicePeer, DeviceState};
use wgnode_core::keys::{PublicKey, SecretKey};

use super::session::{Session, Sessions, Wake};
use super::thread::DeviceThread;
use super::tun::{self, TunReader, TunWriter};
use super::udp::StickyUdp;
use crate::node::port::try_port;

type Transports = (StickyUdp, TunWriter, TunReader);

/// Where `wg` looks for userspace devices.
const SOCKETS: &str = "/var/run/wireguard";
/// gotatun waits for the response to a forced initiation, which need not be awaited for longer than
/// a batch takes to send.
const SENDING_TIMEOUT: Duration = Duration::from_secs(1);
const KEEPALIVE_SECONDS: u16 = 20;
const BIND_TIMEOUT: Duration = Duration::from_secs(2);
/// A peer's endpoint until it connects: the local discard port. gotatun does not advance the timers
/// of a peer without an endpoint, so a first session more than three minutes later would expire at
/// once.
const PLACEHOLDER_ENDPOINT: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9);

/// Removes the control sockets that killed wgnode processes left. Instances in other network
/// namespaces share the folder, so a socket that still accepts connections stays.
pub fn remove_dead_sockets() {
    for file in std::fs::read_dir(SOCKETS).into_iter().flatten().flatten() {
        let is_dead = || {
            UnixStream::connect(file.path())
                .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        };
        if file.file_name().as_encoded_bytes().starts_with(b"wgn") && is_dead() {
            std::fs::remove_file(file.path()).ok();
        }
    }
}

/// Peers are written one at a time, since a batch would hold the device's lock and stall all
/// traffic.
pub struct UserspaceDevice {
    device: Arc<Device<Transports>>,
    thread: DeviceThread,
    socket: PathBuf,
    /// While this is false the device reports port 0, so that the next diff sets the port again.
    is_listening: bool,
}

#[derive(Clone)]
pub struct UserspaceHandle {
    device: Weak<Device<Transports>>,
    is_listening: bool,
}

impl UserspaceHandle {
    pub async fn read(&self) -> Result<(DeviceState, Sessions)> {
        let (private_key, listen_port, peers) = self
            .device()?
            .read(async |device| {
                let key = device.private_key().map(|key| SecretKey::from_bytes(key.to_bytes()));
                (
                    key,
                    if self.is_listening { device.listen_port() } else { 0 },
                    device.peers().await,
                )
            })
            .await;
        let now = SystemTime::now();
        let sessions = (peers
            .iter()
            .filter(|entry| entry.peer.endpoint != Some(PLACEHOLDER_ENDPOINT)))
        .map(|PeerStats { peer, stats, .. }| {
            let ago = stats.last_handshake.filter(|_| has_data(stats.rx_bytes, stats.tx_bytes));
            let session = Session {
                endpoint: peer.endpoint,
                handshake: ago.and_then(|ago| now.checked_sub(ago)),
                received: stats.rx_bytes as u64,
                sent: stats.tx_bytes as u64,
            };
            (PublicKey(peer.public_key.to_bytes()), session)
        })
        .collect();
        let peers = peers.into_iter().map(|entry| {
            let Peer { public_key, preshared_key, mut allowed_ips, .. } = entry.peer;
            allowed_ips.sort();
            let preshared_key = preshared_key.map(SecretKey::from_bytes);
            (PublicKey(public_key.to_bytes()), DevicePeer { preshared_key, allowed_ips })
        });
        Ok((DeviceState { private_key, listen_port, peers: peers.collect() }, sessions))
    }

    pub async fn reset(&self, peers: &[PublicKey]) -> Result<()> {
        self.add_anew(peers.iter().map(|peer| (*peer, PLACEHOLDER_ENDPOINT)).collect()).await
    }

    /// A packet for a peer may have started a handshake with the placeholder, which gotatun would not
    /// repeat for 5 s. So each peer is added anew.
    pub async fn wake(&self, wakes: &[Wake]) -> Result<()> {
        self.add_anew(wakes.iter().map(|wake| (wake.peer, wake.endpoint)).collect()).await?;
        let initiated = wakes.iter().filter(|wake| wake.initiates);
        let (device, keys): (_, Vec<_>) =
            (self.device()?, initiated.map(|wake| wake.peer.0.into()).collect());
        tokio::spawn(async move {
            let handshakes = join_all(keys.iter().map(|key| device.force_handshake(key)));
            timeout(SENDING_TIMEOUT, handshakes).await.ok();
        });
        Ok(())
    }

    /// gotatun sends a keepalive only by its timer. That ends with this process, and with a reset.
    pub async fn keep_alive(&self, peers: &[PublicKey]) -> Result<()> {
        let device = self.device()?;
        for peer in peers {
            let start = |peer: &mut PeerMut| peer.set_keepalive(Some(KEEPALIVE_SECONDS));
            device.write(async |device| device.modify_peer(&peer.0.into(), start).await).await?;
        }
        Ok(())
    }

    /// It holds the device's lock throughout, so a peer that is being removed does not come back.
    async fn add_anew(&self, endpoints: HashMap<PublicKey, SocketAddr>) -> Result<()> {
        let device = self.device()?;
        let written = device.write(async |device| {
            for PeerStats { mut peer, .. } in device.peers().await {
                if let Some(endpoint) = endpoints.get(&PublicKey(peer.public_key.to_bytes())) {
                    device.remove_peer(&peer.public_key).await;
                    peer.keepalive = None;
                    device.add_peer(peer.with_endpoint(*endpoint));
                }
            }
        });
        Ok(written.await?)
    }

    fn device(&self) -> Result<Arc<Device<Transports>>> {
        self.device.upgrade().context("the userspace device has been stopped")
    }
}

/// Whether a peer's byte counts hold more than answered handshakes. gotatun records a handshake as soon
/// as it responds, which it does even if the preshared keys differ. Only data proves that they match.
fn has_data(received: usize, sent: usize) -> bool {
    received > 0 && received * RESPONSE_BYTES != sent * INITIATION_BYTES
}

impl UserspaceDevice {
    pub async fn create(name: &str) -> Result<Self> {
        let thread = DeviceThread::spawn().context("starting the userspace device's thread")?;
        let device = thread.enter(Self::build(name)).await?;
        Ok(Self {
            device: Arc::new(device),
            thread,
            is_listening: false,
            socket: Path::new(SOCKETS).join(format!("{name}.sock")),
        })
    }

    async fn build(name: &str) -> Result<Device<Transports>> {
        let (writer, reader) =
            tun::create(name).context("the userspace WireGuard device needs /dev/net/tun")?;
        let mut builder = DeviceBuilder::new().with_udp(StickyUdp).with_ip_pair(writer, reader);
        // The control socket for `wg show`. It reveals the private key, so the process's umask
        // restricts it to root.
        match UapiServer::default_unix_socket(name, None, None) {
            Ok(server) => builder = builder.with_uapi(server),
            Err(error) => tracing::debug!("`wg show` will not see {name}: {error}"),
        }
        builder.build().await.context("starting the userspace WireGuard device")
    }

    pub async fn stop(self) {
        let mut shared = self.device;
        let device = loop {
            match Arc::try_unwrap(shared) {
                Ok(device) => break device,
                // A handle holds a reference, briefly.
                Err(device) => shared = device,
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        };
        self.thread.enter(device.stop()).await;
        self.thread.stop().await;
        std::fs::remove_file(self.socket).ok();
    }

    pub fn handle(&self) -> UserspaceHandle {
        UserspaceHandle { device: Arc::downgrade(&self.device), is_listening: self.is_listening }
    }

    pub async fn revoke(&mut self, diff: &DeviceDiff) -> Result<()> {
        for key in &diff.removed {
            self.device.remove_peer(&key.0.into()).await?;
        }
        for change in diff.written.iter().filter(|change| !change.lost.is_empty()) {
            let kept =
                change.peer.allowed_ips.iter().filter(|prefix| !change.gained.contains(prefix));
            let revoke = |peer: &mut PeerMut| {
                peer.clear_allowed_ips();
                peer.add_allowed_ips(kept.copied());
            };
            self.modify(change.public_key, revoke).await?;
        }
        Ok(())
    }

    pub async fn grant(&mut self, diff: &DeviceDiff) -> Result<()> {
        // gotatun closes its socket before it binds the new port, so first check that the port is
        // free.
        let tried = diff.listen_port.map_or(Ok(()), try_port);
        let port = diff.listen_port.filter(|_| tried.is_ok());
        if port.is_some() || diff.private_key.is_some() {
            self.listen(port, diff.private_key.as_ref())
                .await
                .context("setting the userspace device's key and port")?;
        }
        for change in &diff.written {
            let key = change.public_key.0.into();
            let preshared_key = change.peer.preshared_key.as_ref().map(SecretKey::expose_bytes);
            if change.is_new || change.preshared_key_changed {
                // Add the peer anew, which resets its byte counts: `has_data` must not count
                // traffic under the old key.
                self.device.remove_peer(&key).await?;
                let mut peer = Peer::new(key)
                    .with_endpoint(PLACEHOLDER_ENDPOINT)
                    .with_allowed_ips(change.peer.allowed_ips.iter().copied());
                peer.preshared_key = preshared_key;
                self.device.add_peer(peer).await?;
            } else {
                // Unlike `update_peer`, this keeps the endpoint that the device has learned.
                let grant =
                    |peer: &mut PeerMut| peer.add_allowed_ips(change.gained.iter().copied());
                self.modify(change.public_key, grant).await?;
            }
        }
        tried
    }

    async fn modify(&self, peer: PublicKey, change: impl FnOnce(&mut PeerMut)) -> Result<bool> {
        Ok(self
            .device
            .write(async |device| device.modify_peer(&peer.0.into(), change).await)
            .await?)
    }

    /// Sets the port and the key, with retries. A new key makes gotatun bind its port again while
    /// its tasks may still hold the old socket. If that fails it has no socket, and does not retry
    /// by itself.
    async fn listen(&mut self, port: Option<u16>, key: Option<&SecretKey>) -> Result<()> {
        self.is_listening = false;
        let deadline = Instant::now() + BIND_TIMEOUT;
        loop {
            let written = self.device.write(async |device| {
                // gotatun binds only when the port changes, and remembers the port after a failed
                // bind. So go through port 0.
                let port = port.unwrap_or(device.listen_port());
                device.set_listen_port(0);
                device.set_listen_port(port);
                if let Some(key) = key {
                    device.set_private_key(StaticSecret::from(key.expose_bytes())).await;
                }
            });
            // This write starts gotatun's tasks anew.
            match self.thread.enter(written).await {
                Ok(()) => break,
                Err(error) if Instant::now() > deadline => return Err(error.into()),
                Err(_) => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
        self.is_listening = true;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answered_handshakes_alone_are_not_data() {
        assert!(!has_data(0, 0) && !has_data(0, 148) && !has_data(3 * 148, 3 * 92));
        assert!(has_data(3 * 148 + 32, 3 * 92), "a keepalive");
    }
}
