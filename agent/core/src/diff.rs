//! The difference between a WireGuard device and what it should be.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ipnetwork::IpNetwork;

use crate::desired::{Member, Network};
use crate::keys::{PublicKey, SecretKey};

/// The settings of a WireGuard device that wgnode manages. The device itself learns endpoints and
/// keeps sessions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceState {
    pub private_key: Option<SecretKey>,
    pub listen_port: u16,
    pub peers: BTreeMap<PublicKey, DevicePeer>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DevicePeer {
    pub preshared_key: Option<SecretKey>,
    /// Sorted.
    pub allowed_ips: Vec<IpNetwork>,
}

impl DeviceState {
    /// The state that serves these members of `network`. A key that `network` lacks is taken from
    /// `self`, the device's current state. A peer whose preshared key is in neither is left out.
    pub fn serving<'a>(
        &self,
        network: &Network,
        members: impl Iterator<Item = &'a Arc<Member>>,
    ) -> Self {
        let keys = network.keys.as_deref();
        let peers = members.filter_map(|member| {
            let public_key = member.public_key;
            let preshared_key = match keys.and_then(|keys| keys.preshared_keys.get(&member.name)) {
                None if member.preshared => {
                    Some(self.peers.get(&public_key)?.preshared_key.clone()?)
                }
                key => key.cloned(),
            };
            let mut allowed_ips: Vec<IpNetwork> = member.prefixes().collect();
            allowed_ips.sort();
            Some((public_key, DevicePeer { preshared_key, allowed_ips }))
        });
        Self {
            private_key: keys.map(|keys| &keys.private_key).or(self.private_key.as_ref()).cloned(),
            listen_port: network.listen_port(),
            peers: peers.collect(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceDiff {
    pub private_key: Option<SecretKey>,
    pub listen_port: Option<u16>,
    pub removed: Vec<PublicKey>,
    pub written: Vec<PeerChange>,
}

/// A peer to add or to change. Take every `lost` prefix away before giving any `gained` one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerChange {
    pub public_key: PublicKey,
    pub is_new: bool,
    /// The peer as it should be afterwards.
    pub peer: DevicePeer,
    pub preshared_key_changed: bool,
    pub gained: Vec<IpNetwork>,
    pub lost: Vec<IpNetwork>,
}

impl DeviceDiff {
    pub fn between(observed: &DeviceState, desired: &DeviceState) -> Self {
        // Compare public keys: the kernel returns the private key clamped, and writing it again
        // would end every session.
        let identity = |state: &DeviceState| state.private_key.as_ref().map(SecretKey::public_key);
        let absent = DevicePeer::default();
        let missing_from = |these: &DevicePeer, those: &DevicePeer| {
            let missing = |prefix: &&IpNetwork| those.allowed_ips.binary_search(prefix).is_err();
            these.allowed_ips.iter().filter(missing).copied().collect()
        };
        // Most passes change no peer, and this costs far less than looking each one up.
        let (had, wanted) = match observed.peers == desired.peers {
            true => (&BTreeMap::new(), &BTreeMap::new()),
            false => (&observed.peers, &desired.peers),
        };
        let written = wanted.iter().filter_map(|(public_key, peer)| {
            let before = had.get(public_key);
            (before != Some(peer)).then(|| PeerChange {
                public_key: *public_key,
                is_new: before.is_none(),
                peer: peer.clone(),
                preshared_key_changed: before.unwrap_or(&absent).preshared_key
                    != peer.preshared_key,
                gained: missing_from(peer, before.unwrap_or(&absent)),
                lost: missing_from(before.unwrap_or(&absent), peer),
            })
        });
        Self {
            private_key: desired
                .private_key
                .clone()
                .filter(|_| identity(observed) != identity(desired)),
            listen_port: Some(desired.listen_port).filter(|port| *port != observed.listen_port),
            removed: had.keys().copied().filter(|key| !wanted.contains_key(key)).collect(),
            written: written.collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for DeviceDiff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let added = self.written.iter().filter(|change| change.is_new).count();
        let (changed, removed) = (self.written.len() - added, self.removed.len());
        write!(f, "peers: {added} added, {changed} changed, {removed} removed")?;
        if let Some(port) = self.listen_port {
            write!(f, "; port set to {port}")?;
        }
        if self.private_key.is_some() {
            write!(f, "; server key set")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each of eight addresses belongs to one of five peers, or to none.
    fn devices() -> impl Strategy<Value = DeviceState> {
        let peers = prop::collection::btree_map(0..5u8, prop::option::of(1..3u8), 0..5);
        (peers, prop::array::uniform8(0..6u8)).prop_map(|(peers, owners)| {
            let peers = peers.into_iter().map(|(peer, preshared)| {
                let owned = (0..8u8).filter(|host| owners[usize::from(*host)] == peer);
                let allowed_ips =
                    owned.map(|host| std::net::IpAddr::from([10, 8, 0, host]).into()).collect();
                let preshared_key = preshared.map(|byte| SecretKey::from_bytes([byte; 32]));
                (PublicKey([peer; 32]), DevicePeer { preshared_key, allowed_ips })
            });
            DeviceState { peers: peers.collect(), ..DeviceState::default() }
        })
    }

    /// Applies a diff as the kernel would: giving a prefix to a peer takes it from its last owner.
    fn apply(device: &mut DeviceState, diff: &DeviceDiff) {
        let take = |device: &mut DeviceState, prefixes: &[IpNetwork]| {
            device
                .peers
                .values_mut()
                .for_each(|peer| peer.allowed_ips.retain(|ip| !prefixes.contains(ip)));
        };
        device.peers.retain(|key, _| !diff.removed.contains(key));
        diff.written.iter().for_each(|change| take(device, &change.lost));
        for change in &diff.written {
            take(device, &change.gained);
            let peer = device.peers.entry(change.public_key).or_default();
            peer.allowed_ips.extend(&change.gained);
            peer.allowed_ips.sort();
            if change.preshared_key_changed {
                peer.preshared_key.clone_from(&change.peer.preshared_key);
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_diff_reaches_the_goal_and_names_no_peer_that_is_there_already(mut device in devices(), goal in devices()) {
            let diff = DeviceDiff::between(&device, &goal);
            for key in diff.written.iter().map(|change| &change.public_key).chain(&diff.removed) {
                prop_assert_ne!(device.peers.get(key), goal.peers.get(key));
            }
            apply(&mut device, &diff);
            prop_assert!(DeviceDiff::between(&device, &goal).is_empty());
            prop_assert_eq!(device, goal);
        }
    }

    #[test]
    fn a_key_that_the_kernel_has_clamped_is_not_written_again() {
        let with = |key| DeviceState { private_key: Some(key), ..DeviceState::default() };
        let (clamped, given) =
            (SecretKey::from_entropy([0xff; 32]), SecretKey::from_bytes([0xff; 32]));
        assert!(DeviceDiff::between(&with(clamped), &with(given)).is_empty());
    }
}
