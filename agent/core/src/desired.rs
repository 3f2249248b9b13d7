//! What a gateway should have, from what was accepted and what the specs say right now.
//!
//! Keys and addresses come from the records, which only change by resolving. Deletion, `disabled`,
//! expiry and policy come from the spec, so they take effect while no controller runs.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use wgnode_api::{NetworkRecord, ObjectId, Problem, WireguardPeer};

use crate::Host;
use crate::keys::{GatewayKeys, PublicKey, SecretKey, digest};
use crate::policy::Rule;
use crate::settings::{DEFAULT_PORT, NetworkSettings, PeerSettings};

/// The same for a network on every node, and 15 bytes long, which is all that Linux allows.
pub fn device_name(network: &ObjectId) -> String {
    format!("wgn{}", digest(String::from(network.clone()).as_bytes()))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Network {
    pub id: ObjectId,
    pub settings: NetworkSettings,
    /// `None` when the key is not at hand. A live device then goes on with the one that it has.
    pub private_key: Option<SecretKey>,
    pub peers: Vec<Peer>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub member: Arc<Member>,
    pub preshared_key: Preshared,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Preshared {
    None,
    Key(SecretKey),
    /// The peer has one that is not at hand. It stays on the device if it is there with one.
    Unknown,
}

/// A peer that belongs on its network's gateways. It is all that an agent keeps of the object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub public_key: PublicKey,
    pub addresses: Vec<IpAddr>,
    /// The prefixes behind it.
    pub routes: Vec<IpNetwork>,
    pub preshared: bool,
    /// The peer's own DNS servers, in place of the network's.
    pub dns: Option<Vec<IpAddr>>,
    pub expires_at: Option<Timestamp>,
    /// `None` leaves it to the network.
    pub rules: Option<Vec<Rule>>,
}

impl Member {
    /// `None` for a peer that is not accepted, is disabled, or has a spec that cannot be enforced.
    pub fn of(peer: &WireguardPeer) -> Option<Self> {
        let record = peer.status.accepted.as_ref().filter(|_| peer.fault.is_none())?;
        let settings = PeerSettings::parse(&peer.spec).ok()?;
        if record.suspended || settings.disabled || record.wireguard_ref != peer.spec.wireguard_ref
        {
            return None;
        }
        let accepted_routes: HashSet<IpNetwork> =
            record.routes.iter().filter_map(|text| text.parse().ok()).collect();
        Some(Self {
            name: peer.name().to_owned(),
            public_key: record.public_key.parse().ok()?,
            addresses: record
                .addresses
                .iter()
                .map(|text| text.parse().ok())
                .collect::<Option<_>>()?,
            // A route that leaves the spec is revoked at once.
            routes: (settings.routes.into_iter())
                .filter(|route| accepted_routes.contains(route))
                .collect(),
            preshared: record.preshared,
            dns: settings.dns.map(|dns| dns.items.iter().filter_map(Host::address).collect()),
            expires_at: settings.expires_at,
            rules: settings.rules,
        })
    }

    /// The sources that the device accepts from this peer, and the destinations that it sends there.
    pub fn prefixes(&self) -> impl Iterator<Item = IpNetwork> {
        self.addresses.iter().copied().map(IpNetwork::from).chain(self.routes.iter().copied())
    }
}

impl Network {
    pub fn new(
        id: ObjectId,
        record: &NetworkRecord,
        keys: Option<&GatewayKeys>,
        members: impl IntoIterator<Item = Arc<Member>>,
    ) -> Result<Self, Problem> {
        let peer = |member: Arc<Member>| {
            let key = keys.and_then(|keys| keys.preshared_keys.get(&member.name));
            let preshared_key = match key {
                Some(key) => Preshared::Key(key.clone()),
                None if member.preshared => Preshared::Unknown,
                None => Preshared::None,
            };
            Peer { member, preshared_key }
        };
        Ok(Self {
            id,
            settings: NetworkSettings::from_record(record)?,
            private_key: keys.map(|keys| keys.private_key.clone()),
            peers: members.into_iter().map(peer).collect(),
        })
    }

    pub fn listen_port(&self) -> u16 {
        self.settings.listen_port.unwrap_or(DEFAULT_PORT)
    }

    pub fn dns_servers(&self) -> impl Iterator<Item = IpAddr> {
        self.settings.dns.iter().flat_map(|dns| &dns.items).filter_map(Host::address)
    }

    /// The peer's rules, after those for what every peer may do. `None` allows everything.
    pub fn rules_for(&self, member: &Member) -> Option<Vec<Rule>> {
        let own = member.rules.as_ref().or(self.settings.rules.as_ref())?;
        let dns = member.dns.clone().unwrap_or_else(|| self.dns_servers().collect());
        let endpoint = self.settings.endpoint_host.as_ref().and_then(Host::address);
        let gateways = self.settings.pools.iter().map(|pool| pool.gateway());
        let pings = gateways.chain(endpoint).map(Rule::ping);
        Some(pings.chain(dns.into_iter().map(Rule::dns)).chain(own.iter().cloned()).collect())
    }
}
