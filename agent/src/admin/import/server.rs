//! A WireGuard server, whichever file it was read from.

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use wgnode_core::Host;
use wgnode_core::endpoint::Endpoint;
use wgnode_core::keys::{PublicKey, SecretKey};

/// As many as a gateway's maps hold.
pub const MOST_PEERS: usize = wgnode_abi::maps::PEERS as usize;

pub struct Server {
    pub private_key: SecretKey,
    /// Each with its subnet's prefix length.
    pub addresses: Vec<IpNetwork>,
    pub port: Option<u16>,
    pub mtu: Option<u16>,
    /// The host that its clients connect to, if the file says.
    pub host: Option<Host>,
    pub peers: Vec<Peer>,
}

pub struct Peer {
    /// Where it is in the file, as in `line 12`.
    pub place: String,
    pub name: Option<String>,
    pub public_key: PublicKey,
    pub private_key: Option<SecretKey>,
    pub preshared_key: Option<SecretKey>,
    /// As written: a prefix may have host bits.
    pub allowed_ips: Vec<IpNetwork>,
    pub endpoint: Option<Endpoint>,
    pub is_disabled: bool,
    pub expires_at: Option<Timestamp>,
}

impl Peer {
    pub fn new(place: String, public_key: PublicKey) -> Self {
        let (name, private_key, preshared_key, allowed_ips, endpoint) = Default::default();
        let (is_disabled, expires_at) = (false, None);
        Self {
            place,
            name,
            public_key,
            private_key,
            preshared_key,
            allowed_ips,
            endpoint,
            is_disabled,
            expires_at,
        }
    }
}

/// An address, with or without a prefix length. Its host bits stay.
pub fn address(text: &str) -> Option<IpNetwork> {
    let prefix = wgnode_core::parse_prefix(text).ok()?;
    IpNetwork::new(text.split('/').next()?.parse().ok()?, prefix.prefix()).ok()
}
