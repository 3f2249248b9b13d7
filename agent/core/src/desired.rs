//! What a gateway should have, from what was accepted and what the specs say right now.
//!
//! Keys and addresses come from the records, which only change by resolving. Deletion, `disabled`,
//! expiry and policy come from the spec, so they take effect while no controller runs.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use wgnode_api::{CONFIG_OUTDATED, NetworkRecord, ObjectId, Problem, WireguardPeer};

use crate::Host;
use crate::keys::{self, GatewayKeys, PublicKey, digest};
use crate::policy::{Protocol, Rule, Services, WrittenRule};
use crate::settings::{DEFAULT_PORT, NetworkSettings, PeerSettings};

/// The same for a network on every node, and 15 bytes long, which is all that Linux allows.
pub fn device_name(network: &ObjectId) -> String {
    format!("wgn{}", digest(String::from(network.clone()).as_bytes()))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Network {
    pub id: ObjectId,
    pub settings: NetworkSettings,
    /// `None` when they are not at hand. A live device then goes on with those that it has.
    pub keys: Option<Arc<GatewayKeys>>,
    /// By name.
    pub peers: BTreeMap<String, Entry>,
    pub services: Arc<Services>,
}

pub type Entry = Result<Arc<Member>, Absence>;

/// Why a peer of the network is not on its gateways.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Absence {
    #[error("it is disabled")]
    Disabled,
    #[error("it expired at {0}")]
    Expired(Timestamp),
    #[error("{0}")]
    Refused(String),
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
    /// What its client sends through the tunnel, in place of the network's default.
    pub allowed_ips: Option<Vec<IpNetwork>>,
    pub expires_at: Option<Timestamp>,
    /// `None` leaves it to the network.
    pub rules: Option<Vec<WrittenRule>>,
    /// In bits a second.
    pub upload: Option<NonZeroU64>,
    pub download: Option<NonZeroU64>,
    /// One of its keys has changed, and it has not connected since.
    pub is_outdated: bool,
}

impl Member {
    /// Fails for a peer that is not accepted, is disabled, or has a spec that cannot be enforced.
    pub fn of(peer: &WireguardPeer) -> Entry {
        let settings = peer.fault.clone().map_or_else(|| PeerSettings::parse(&peer.spec), Err);
        let settings = settings.map_err(|problem| Absence::Refused(problem.to_string()))?;
        if settings.disabled {
            return Err(Absence::Disabled);
        }
        Self::accepted(peer, settings).map(Arc::new).ok_or_else(|| {
            Absence::Refused(match peer.status.message.as_str() {
                "" => "the controller has not accepted it yet".to_owned(),
                message => message.to_owned(),
            })
        })
    }

    fn accepted(peer: &WireguardPeer, settings: PeerSettings) -> Option<Self> {
        let record = peer.status.accepted.as_ref()?;
        if record.suspended || record.wireguard_ref != peer.spec.wireguard_ref {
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
            allowed_ips: settings.allowed_ips.map(|list| list.items),
            expires_at: settings.expires_at,
            rules: settings.rules,
            upload: settings.upload,
            download: settings.download,
            is_outdated: (peer.status.conditions.iter())
                .any(|condition| condition.type_ == CONFIG_OUTDATED && condition.status == "True"),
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
        keys: Option<Arc<GatewayKeys>>,
        peers: BTreeMap<String, Entry>,
        services: Arc<Services>,
    ) -> Result<Self, Problem> {
        Ok(Self { id, settings: NetworkSettings::from_record(record)?, keys, peers, services })
    }

    pub fn members(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.peers.values().flatten()
    }

    /// Tells a peer from an earlier holder of its address, and from itself in another network. A
    /// tenant chooses its public key freely, so it is hashed. Never 0.
    pub fn id_of(&self, member: &Member) -> u64 {
        let ObjectId { namespace, name } = &self.id;
        keys::number(&[&member.public_key.0, namespace.as_bytes(), b"/", name.as_bytes()]) | 1
    }

    pub fn listen_port(&self) -> u16 {
        self.settings.listen_port.unwrap_or(DEFAULT_PORT)
    }

    pub fn dns_servers(&self, member: &Member) -> Vec<IpAddr> {
        let own = self.settings.dns.iter().flat_map(|dns| &dns.items).filter_map(Host::address);
        member.dns.clone().unwrap_or_else(|| own.collect())
    }

    /// Whether the peer's config sends packets for `to` through the tunnel.
    pub fn is_tunnelled(&self, member: &Member, to: IpAddr) -> bool {
        let prefixes = member.allowed_ips.as_ref().or(self
            .settings
            .allowed_ips
            .as_ref()
            .map(|list| &list.items));
        prefixes.is_none_or(|prefixes| prefixes.iter().any(|prefix| prefix.contains(to)))
    }

    /// The peer's rules, after those for what every peer may do. `None` allows everything.
    pub fn rules_for(&self, member: &Member) -> Option<Vec<Rule>> {
        Some(self.placed_rules(member)?.map(|(_, rule)| rule).collect())
    }

    /// Names the rule that decides about such a packet, as it follows "by".
    pub fn deciding_rule(
        &self,
        member: &Member,
        to: IpAddr,
        protocol: Option<Protocol>,
        port: u16,
    ) -> String {
        let Some(mut rules) = self.placed_rules(member) else {
            return "default: the peer has no rules".to_owned();
        };
        let owner = if member.rules.is_some() { "the peer's" } else { "the Wireguard's" };
        match rules.find(|(_, rule)| rule.matches(to, protocol, port)) {
            Some((Some(place), rule)) => {
                format!("{owner} spec.egressNetworkPolicies[{place}] ({rule})")
            }
            Some((None, rule)) => format!("a rule that every peer has ({rule})"),
            None => format!("default: none of {owner} spec.egressNetworkPolicies matches"),
        }
    }

    fn placed_rules<'a>(
        &'a self,
        member: &'a Member,
    ) -> Option<impl Iterator<Item = (Option<u16>, Rule)>> {
        let written = member.rules.as_ref().or(self.settings.rules.as_ref())?;
        let endpoint = self.settings.endpoint_host.as_ref().and_then(Host::address);
        let gateways = self.settings.pools.iter().map(|pool| pool.gateway());
        let pings = gateways.chain(endpoint).map(Rule::ping);
        let common = pings.chain(self.dns_servers(member).into_iter().map(Rule::dns));
        let own = written.iter().flat_map(|written| {
            written.resolve(&self.id, &self.services).map(|rule| (Some(written.place), rule))
        });
        Some(common.map(|rule| (None, rule)).chain(own))
    }
}
