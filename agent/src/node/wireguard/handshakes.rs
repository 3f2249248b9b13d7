//! Tracks which peers have completed a handshake with their current keys. That shows that a client
//! has its latest config.

use std::collections::HashMap;
use std::time::SystemTime;

use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::PublicKey;

use super::session::Sessions;

pub struct Handshakes {
    /// Each peer's last handshake, as of the last read of the device.
    last: HashMap<PublicKey, SystemTime>,
    /// When the server key was written, or else when the device was adopted.
    keyed_at: SystemTime,
    /// When a peer's preshared key changed, for those that changed after `keyed_at`.
    rekeyed_at: HashMap<PublicKey, SystemTime>,
}

impl Handshakes {
    pub fn new(now: SystemTime) -> Self {
        Self { last: HashMap::new(), keyed_at: now, rekeyed_at: HashMap::new() }
    }

    pub fn on_read(&mut self, state: &DeviceState, sessions: &Sessions) {
        let handshakes =
            sessions.iter().filter_map(|(peer, session)| Some((*peer, session.handshake?)));
        self.last = handshakes.collect();
        self.rekeyed_at.retain(|peer, _| state.peers.contains_key(peer));
    }

    /// Forgets the handshakes that were made with keys that `diff` has replaced.
    pub fn on_write(&mut self, diff: &DeviceDiff, now: SystemTime) {
        if diff.private_key.is_some() {
            *self = Self::new(now);
            return;
        }
        for change in diff.written.iter().filter(|peer| peer.preshared_key_changed && !peer.is_new)
        {
            self.rekeyed_at.insert(change.public_key, now);
            self.last.remove(&change.public_key);
        }
    }

    /// Returns the peers that have made a handshake, and forgets those handshakes.
    pub fn take_connected(&mut self) -> Vec<PublicKey> {
        std::mem::take(&mut self.last).into_keys().collect()
    }

    /// Whether the peer's last handshake used its current keys.
    pub fn is_current(&self, peer: &PublicKey, is_userspace: bool) -> bool {
        let written_at = self.rekeyed_at.get(peer).unwrap_or(&self.keyed_at);
        // gotatun dates a handshake to its timers' last tick, which may precede the write. But a new
        // key ends its sessions, so any handshake that it shows is current.
        self.last.get(peer).is_some_and(|handshake| handshake > written_at || is_userspace)
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use wgnode_core::diff::DevicePeer;
    use wgnode_core::keys::SecretKey;

    use super::*;
    use crate::node::wireguard::Session;

    const PEERS: [PublicKey; 2] = [PublicKey([1; 32]), PublicKey([2; 32])];

    fn at(second: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(second)
    }

    fn state() -> DeviceState {
        DeviceState {
            peers: PEERS.map(|key| (key, DevicePeer::default())).into(),
            ..Default::default()
        }
    }

    /// Reads a device on which both peers made their last handshake at `second`.
    fn read(handshakes: &mut Handshakes, second: u64) -> [bool; 2] {
        let session = Session { handshake: Some(at(second)), ..Session::default() };
        handshakes.on_read(&state(), &PEERS.map(|key| (key, session)).into());
        PEERS.map(|peer| handshakes.is_current(&peer, false))
    }

    #[test]
    fn a_handshake_from_before_the_device_was_adopted_counts_only_in_userspace() {
        let mut handshakes = Handshakes::new(at(100));
        assert!(!handshakes.is_current(&PEERS[0], true), "no handshake at all");
        assert_eq!(read(&mut handshakes, 99), [false, false]);
        assert!(handshakes.is_current(&PEERS[0], true));
        assert_eq!(read(&mut handshakes, 101), [true, true]);
    }

    #[test]
    fn a_new_preshared_key_needs_a_new_handshake_from_its_peer_alone() {
        let (mut handshakes, mut rekeyed) = (Handshakes::new(at(100)), state());
        read(&mut handshakes, 110);
        rekeyed.peers.get_mut(&PEERS[0]).unwrap().preshared_key =
            Some(SecretKey::from_bytes([3; 32]));
        handshakes.on_write(&DeviceDiff::between(&state(), &rekeyed), at(120));
        assert_eq!(PEERS.map(|peer| handshakes.is_current(&peer, true)), [false, true]);
        assert_eq!(read(&mut handshakes, 110), [false, true]);
        assert_eq!(read(&mut handshakes, 121), [true, true]);
    }

    #[test]
    fn a_new_server_key_needs_a_new_handshake_from_every_peer() {
        let mut handshakes = Handshakes::new(at(100));
        read(&mut handshakes, 110);
        let private_key = Some(SecretKey::from_bytes([3; 32]));
        handshakes.on_write(&DeviceDiff { private_key, ..DeviceDiff::default() }, at(120));
        assert!(!handshakes.is_current(&PEERS[1], true));
        assert_eq!(read(&mut handshakes, 110), [false, false]);
        assert_eq!(read(&mut handshakes, 121), [true, true]);
    }
}
