//! Converts between a device's state or diff and the attributes of WireGuard's netlink messages.

use std::net::SocketAddr;
use std::time::{Duration, UNIX_EPOCH};

use ipnetwork::IpNetwork;
use netlink_packet_core::Emitable;
use netlink_packet_wireguard::{
    WireguardAddressFamily as Family, WireguardAllowedIp as AllowedIp,
    WireguardAllowedIpAttr as IpAttribute, WireguardAttribute as Attribute, WireguardPeer as Peer,
    WireguardPeerAttribute as PeerAttribute, WireguardPeerFlags as PeerFlags, WireguardTimeSpec,
};
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::keys::{PublicKey, SecretKey};

use super::session::{Session, Sessions, Wake};

/// The most bytes of peers in one message. An error quotes its request, and must fit the buffer
/// that answers are read into.
const MESSAGE_BYTES: usize = 16 << 10;
/// A site's prefixes may not fit one message, so the peer is named again for each chunk of them.
const PREFIXES_AT_ONCE: usize = 64;
/// How the kernel shows that there is no key, and how a key is removed.
const NO_KEY: [u8; 32] = [0; 32];

/// Adds one message of a dump to what has been read so far.
pub fn read(attributes: Vec<Attribute>, state: &mut DeviceState, sessions: &mut Sessions) {
    for attribute in attributes {
        match attribute {
            Attribute::PrivateKey(key) => state.private_key = secret(key),
            Attribute::ListenPort(port) => state.listen_port = port,
            Attribute::Peers(peers) => peers.iter().for_each(|one| read_peer(one, state, sessions)),
            _ => {}
        }
    }
}

/// A peer that spans two messages is listed twice, the second time with allowed IPs only.
fn read_peer(attributes: &[PeerAttribute], state: &mut DeviceState, sessions: &mut Sessions) {
    let key = attributes.iter().find_map(|attribute| match attribute {
        PeerAttribute::PublicKey(key) => Some(PublicKey(*key)),
        _ => None,
    });
    let Some(key) = key else { return };
    let (peer, mut session) = (state.peers.entry(key).or_default(), Session::default());
    for attribute in attributes {
        match attribute {
            PeerAttribute::PresharedKey(key) => peer.preshared_key = secret(*key),
            PeerAttribute::AllowedIps(prefixes) => {
                peer.allowed_ips.reserve_exact(prefixes.len());
                peer.allowed_ips.extend(prefixes.iter().filter_map(prefix));
            }
            PeerAttribute::Endpoint(endpoint) => session.endpoint = Some(*endpoint),
            PeerAttribute::LastHandshake(WireguardTimeSpec { seconds, nano_seconds }) => {
                let since = Duration::from_secs(seconds.unsigned_abs())
                    + Duration::from_nanos(nano_seconds.unsigned_abs());
                session.handshake = UNIX_EPOCH.checked_add(since).filter(|_| !since.is_zero());
            }
            PeerAttribute::RxBytes(bytes) => session.received = *bytes,
            PeerAttribute::TxBytes(bytes) => session.sent = *bytes,
            _ => {}
        }
    }
    peer.allowed_ips.sort();
    peer.allowed_ips.dedup();
    sessions.extend(session.endpoint.map(|_| (key, session)));
}

fn secret(key: [u8; 32]) -> Option<SecretKey> {
    (key != NO_KEY).then(|| SecretKey::from_bytes(key))
}

fn prefix(attributes: &AllowedIp) -> Option<IpNetwork> {
    let (mut address, mut length) = (None, None);
    for attribute in attributes.iter() {
        match attribute {
            IpAttribute::IpAddr(found) => address = Some(*found),
            IpAttribute::Cidr(found) => length = Some(*found),
            _ => {}
        }
    }
    IpNetwork::new(address?, length?).ok()
}

/// The messages that remove peers and prefixes.
///
/// Replacing a peer's allowed IPs would drop its packets for a moment. Giving a prefix to another
/// peer does not, so the lost prefixes move to the peer `throwaway`, which is then removed.
pub fn revocations(
    diff: &DeviceDiff,
    throwaway: Option<PublicKey>,
) -> impl Iterator<Item = Attribute> {
    let removal = |key: PublicKey| {
        Peer(vec![PeerAttribute::PublicKey(key.0), PeerAttribute::Flags(PeerFlags::RemoveMe)])
    };
    let moves = throwaway.into_iter().flat_map(move |key| {
        let lost = diff.written.iter().flat_map(move |change| additions(key, &change.lost));
        lost.chain([removal(key)])
    });
    in_messages(diff.removed.iter().copied().map(removal).chain(moves))
}

/// The messages that set the server key, and add peers, preshared keys and prefixes.
pub fn grants(diff: &DeviceDiff) -> impl Iterator<Item = Attribute> {
    let peers = diff.written.iter().flat_map(|change| {
        let mut peer = vec![PeerAttribute::PublicKey(change.public_key.0)];
        if change.preshared_key_changed {
            let key = change.peer.preshared_key.as_ref();
            peer.push(PeerAttribute::PresharedKey(key.map_or(NO_KEY, SecretKey::expose_bytes)));
        }
        [Peer(peer)].into_iter().chain(additions(change.public_key, &change.gained))
    });
    let server_key = diff.private_key.iter().map(|key| Attribute::PrivateKey(key.expose_bytes()));
    server_key.chain(in_messages(peers))
}

/// The messages that set endpoints. A keepalive that is raised from 0 starts a handshake at once.
pub fn wakes(wakes: &[Wake]) -> impl Iterator<Item = Attribute> {
    in_messages(wakes.iter().flat_map(|Wake { peer, endpoint, initiates }| {
        let with_keepalive = |seconds| with_keepalive(*peer, Some(*endpoint), seconds);
        initiates.then(|| with_keepalive(u16::MAX)).into_iter().chain([with_keepalive(0)])
    }))
}

/// The messages that send one keepalive to each peer, and leave no timer running.
pub fn keepalives(peers: &[PublicKey]) -> impl Iterator<Item = Attribute> {
    in_messages(
        peers
            .iter()
            .flat_map(|peer| [u16::MAX, 0].map(|seconds| with_keepalive(*peer, None, seconds))),
    )
}

fn with_keepalive(peer: PublicKey, endpoint: Option<SocketAddr>, seconds: u16) -> Peer {
    let known = [PeerAttribute::PublicKey(peer.0), PeerAttribute::Flags(PeerFlags::UpdateOnly)];
    let endpoint = endpoint.map(PeerAttribute::Endpoint);
    Peer(
        known
            .into_iter()
            .chain(endpoint)
            .chain([PeerAttribute::PersistentKeepalive(seconds)])
            .collect(),
    )
}

fn additions(peer: PublicKey, prefixes: &[IpNetwork]) -> impl Iterator<Item = Peer> {
    let allowed = |prefix: &IpNetwork| {
        AllowedIp(vec![
            IpAttribute::Family(if prefix.is_ipv4() { Family::Ipv4 } else { Family::Ipv6 }),
            IpAttribute::IpAddr(prefix.ip()),
            IpAttribute::Cidr(prefix.prefix()),
        ])
    };
    prefixes.chunks(PREFIXES_AT_ONCE).map(move |chunk| {
        let prefixes = PeerAttribute::AllowedIps(chunk.iter().map(allowed).collect());
        Peer(vec![PeerAttribute::PublicKey(peer.0), prefixes])
    })
}

fn in_messages(peers: impl Iterator<Item = Peer>) -> impl Iterator<Item = Attribute> {
    let mut peers = peers.peekable();
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let mut fits = |peer: &Peer| {
            bytes += peer.buffer_len();
            bytes <= MESSAGE_BYTES
        };
        let message: Vec<_> = std::iter::from_fn(|| peers.next_if(&mut fits)).collect();
        (!message.is_empty()).then_some(Attribute::Peers(message))
    })
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use wgnode_core::diff::DevicePeer;

    use super::*;

    /// A device with small peers, and a site that needs several messages.
    fn large_device() -> DeviceState {
        let prefix = |number| IpNetwork::new(Ipv6Addr::from_bits(number).into(), 128).unwrap();
        let peers = (1..=250_u8).map(|number| {
            let (first, count) = (u128::from(number) << 16, if number == 7 { 2000 } else { 1 });
            let allowed_ips = (first..first + count).map(prefix).collect();
            let preshared_key = (number % 2 == 0).then(|| SecretKey::from_bytes([number; 32]));
            (PublicKey([number; 32]), DevicePeer { preshared_key, allowed_ips })
        });
        let private_key = Some(SecretKey::from_entropy([1; 32]));
        DeviceState { private_key, listen_port: 0, peers: peers.collect() }
    }

    #[test]
    fn a_large_device_is_written_in_small_messages_that_read_back_as_the_same() {
        let (wanted, mut found) = (large_device(), DeviceState::default());
        let (diff, mut sessions) = (DeviceDiff::between(&found, &wanted), Sessions::new());
        for message in grants(&diff) {
            assert!(message.buffer_len() <= MESSAGE_BYTES + 4);
            read(vec![message], &mut found, &mut sessions);
        }
        assert!(found == wanted && sessions.is_empty());
    }

    #[test]
    fn only_a_peer_with_an_endpoint_has_a_session_and_time_zero_is_no_handshake() {
        let peer = |number: u8, seconds| {
            let time = WireguardTimeSpec { seconds, nano_seconds: 0 };
            let mut all = vec![PeerAttribute::PublicKey([number; 32])];
            all.extend([PeerAttribute::LastHandshake(time), PeerAttribute::RxBytes(148)]);
            all.extend((number > 1).then(|| PeerAttribute::Endpoint(([192, 0, 2, 1], 1).into())));
            Peer(all)
        };
        let (mut state, mut sessions) = Default::default();
        let peers = vec![peer(1, 0), peer(2, 0), peer(3, 9)];
        read(vec![Attribute::Peers(peers)], &mut state, &mut sessions);
        let found = [1, 2, 3].map(|number| sessions.get(&PublicKey([number; 32])));
        let found = found.map(|session| session.map(|one| (one.handshake, one.received)));
        let time = UNIX_EPOCH + Duration::from_secs(9);
        assert_eq!(found, [None, Some((None, 148)), Some((Some(time), 148))]);
    }
}
