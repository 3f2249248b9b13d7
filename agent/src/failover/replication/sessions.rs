//! What is known of each peer's session, on a holder and on a standby alike. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime};

use blake2::digest::consts::U16;
use blake2::digest::{Digest, Mac};
use blake2::{Blake2s256, Blake2sMac};
use wgnode_abi::Address;
use wgnode_abi::failover::{Endpoint, INITIATION, INITIATION_BYTES, RESPONSE_BYTES, SentHandshake};
use wgnode_abi::maps::PEERS;
use wgnode_core::keys::PublicKey;

use crate::failover::wire::PeerSession;
use crate::node::wireguard::{SESSION_LIFETIME, Sessions};

#[derive(Default)]
pub struct SessionTable {
    /// Each with the peer's bytes as of the last read of the device.
    peers: HashMap<PublicKey, (PeerSession, u64)>,
}

impl SessionTable {
    pub fn all(&self) -> Vec<PeerSession> {
        self.peers.values().map(|(session, _)| *session).collect()
    }

    pub fn retain(&mut self, keep: impl Fn(&PublicKey) -> bool) {
        self.peers.retain(|key, _| keep(key));
    }

    /// Takes in the holder's record. An agent that has restarted knows no handshake yet, so what an
    /// earlier one has sent of those stays. Returns whether the record tells of a new handshake.
    pub fn merge(&mut self, mut session: PeerSession) -> bool {
        let (key, has_room) = (PublicKey(session.public_key), self.peers.len() < PEERS as usize);
        match self.peers.get(&key) {
            Some((known, _)) if session.gateway.is_none() => {
                (session.gateway, session.indices) = (known.gateway, known.indices);
            }
            None if !has_room => return false,
            _ => {}
        }
        let before = self.peers.insert(key, (session, 0));
        session.indices[0] != before.and_then(|(known, _)| known.indices[0])
    }

    /// Takes in a read of the device, `elapsed` after the last. Returns the peers that have changed.
    pub fn note_device(
        &mut self,
        sessions: &Sessions,
        elapsed: Duration,
        now: SystemTime,
    ) -> HashSet<PublicKey> {
        let changed = sessions.iter().filter_map(|(key, found)| {
            let (endpoint, bytes) = (found.endpoint?, found.received + found.sent);
            let new = PeerSession {
                public_key: key.0,
                endpoint,
                gateway: None,
                indices: [None; 3],
                activity: 0,
            };
            let before = self.peers.get(key).copied();
            let (known, counted) = before.unwrap_or((new, bytes));
            let rate = bytes.saturating_sub(counted) * 1000 / elapsed.as_millis().max(1) as u64;
            // Steps of 16 times keep a peer whose rate wavers from being sent again and again.
            let activity = match found.handshake {
                // This gateway is still waking the peer.
                None => known.activity,
                Some(at) if now < at + SESSION_LIFETIME => {
                    1 + rate.checked_ilog(16).unwrap_or(0) as u8
                }
                Some(_) => 0,
            };
            let session = PeerSession { endpoint, activity, ..known };
            self.peers.insert(*key, (session, bytes));
            before.is_none_or(|(before, _)| before != session).then_some(*key)
        });
        changed.collect()
    }

    /// Learns the indices in handshakes that this gateway has sent, and removes those from the list.
    /// Only they can be trusted: anyone can send the gateway a packet with any index.
    pub fn note_handshakes(
        &mut self,
        handshakes: &mut Vec<SentHandshake>,
        changed: &mut HashSet<PublicKey>,
    ) {
        let mut at: HashMap<SocketAddr, Vec<PublicKey>> =
            handshakes.iter().map(|sent| (address(sent.to), Vec::new())).collect();
        for (key, (session, _)) in &self.peers {
            at.get_mut(&session.endpoint).into_iter().for_each(|keys| keys.push(*key));
        }
        handshakes.retain(|sent| {
            let key = at[&address(sent.to)].iter().find(|key| is_for(&sent.message, key));
            let Some((session, _)) = key.and_then(|key| self.peers.get_mut(key)) else {
                return true;
            };
            let index = sent.message[4..].first_chunk().copied().map(u32::from_le_bytes);
            if !session.indices.contains(&index) {
                session.indices = [index, session.indices[0], session.indices[1]];
            }
            (session.gateway, session.activity) = (Some(ip(sent.from)), session.activity.max(1));
            changed.extend(key);
            false
        });
    }

    pub fn get(&self, key: &PublicKey) -> Option<PeerSession> {
        self.peers.get(key).map(|(session, _)| *session)
    }
}

fn ip(endpoint: Endpoint) -> IpAddr {
    endpoint.address.ip().to_canonical()
}

fn address(endpoint: Endpoint) -> SocketAddr {
    SocketAddr::new(ip(endpoint), u16::from_be(endpoint.port))
}

/// Whether the message's MAC1 was made for this recipient (WireGuard's paper, 5.4.4).
fn is_for(message: &[u8; INITIATION_BYTES], recipient: &PublicKey) -> bool {
    let length = if message[0] == INITIATION { INITIATION_BYTES } else { RESPONSE_BYTES };
    let (body, macs) = message[..length].split_at(length - 32);
    let key = Blake2s256::new().chain_update(b"mac1----").chain_update(recipient.0).finalize();
    <Blake2sMac<U16> as Mac>::new(&key).chain_update(body).verify_slice(&macs[..16]).is_ok()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use gotatun::noise::Tunn;
    use gotatun::noise::index_table::IndexTable;
    use gotatun::noise::rate_limiter::RateLimiter;
    use gotatun::packet::Packet;
    use wgnode_core::keys::SecretKey;

    use super::*;
    use crate::node::testing::v4;
    use crate::node::wireguard::Session;

    const CLIENT: &str = "198.51.100.2:4000";

    fn key(byte: u8) -> PublicKey {
        SecretKey::from_entropy([byte; 32]).public_key()
    }

    /// A real initiation for the peer with that key, and its index.
    fn initiation(peer: u8) -> (SentHandshake, Option<u32>) {
        let (own, limiter) = ([9; 32].into(), Arc::new(RateLimiter::new(&key(9).0.into(), 9)));
        let mut tunnel =
            Tunn::new(own, key(peer).0.into(), None, None, IndexTable::from_os_rng(), limiter);
        let packet = tunnel.format_handshake_initiation(false).unwrap();
        let index = packet.sender_idx.get();
        let bytes: Packet = packet.into_bytes();
        let end = |text, port: u16| Endpoint {
            address: v4(text).widened(),
            port: port.to_be(),
            padding: 0,
        };
        let (from, to) = (end("192.0.2.7", 51_820), end("198.51.100.2", 4000));
        (SentHandshake { from, to, message: bytes[..].try_into().unwrap() }, Some(index))
    }

    fn read(table: &mut SessionTable, bytes: u64, age: u64) -> usize {
        let now = SystemTime::now();
        let (endpoint, handshake) = (CLIENT.parse().ok(), Some(now - Duration::from_secs(age)));
        let session = Session { endpoint, handshake, received: bytes, sent: 0 };
        table
            .note_device(
                &[1, 2].map(|peer| (key(peer), session)).into(),
                Duration::from_secs(1),
                now,
            )
            .len()
    }

    #[test]
    fn an_index_goes_to_the_peer_that_its_mac_names_and_the_latest_three_stay() {
        let (mut table, mut changed) = (SessionTable::default(), HashSet::new());
        read(&mut table, 0, 0);
        let sent = [2, 2, 2, 2, 3].map(initiation);
        let mut handshakes = [0, 1, 2, 3, 3, 4].map(|number| sent[number].0).to_vec();
        table.note_handshakes(&mut handshakes, &mut changed);
        assert_eq!((handshakes.len(), changed), (1, [key(2)].into()));
        let learned = table.get(&key(2)).unwrap();
        assert_eq!(learned.indices, [sent[3].1, sent[2].1, sent[1].1]);
        assert_eq!(learned.gateway, Some([192, 0, 2, 7].into()));

        assert!(!table.merge(PeerSession { gateway: None, indices: [None; 3], ..learned }));
        assert_eq!(table.get(&key(2)), Some(learned), "as from a restarted holder");

        let mut standby = SessionTable::default();
        let renewed = PeerSession { indices: [Some(7), None, None], ..learned };
        assert_eq!([learned, learned, renewed].map(|one| standby.merge(one)), [true, false, true]);
    }

    #[test]
    fn a_peer_is_sent_again_only_when_it_gets_much_busier_or_its_session_expires() {
        let mut table = SessionTable::default();
        for (bytes, age, changed, activity) in
            [(0, 0, 2, 1), (1000, 0, 2, 3), (2500, 0, 0, 3), (2500, 181, 2, 0)]
        {
            assert_eq!(read(&mut table, bytes, age), changed, "{bytes}");
            assert_eq!(table.get(&key(1)).unwrap().activity, activity);
        }
    }
}
