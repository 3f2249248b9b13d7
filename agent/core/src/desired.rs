//! A network and its peers as a gateway serves them, built from the records and the current specs.
//!
//! Keys and addresses come from the records, which only change by resolving. Whatever takes access
//! away comes from the spec, so that it takes effect while no controller runs.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use wgnode_api::{CONFIG_OUTDATED, NetworkRecord, ObjectId, PeerRecord, Problem, WireguardPeer};

use crate::endpoint::Endpoint;
use crate::fields::{self, List};
use crate::keys::{self, GatewayKeys, PublicKey, digest};
use crate::policy::{
    Decision, Evaluator, Labels, Protocol, Rule, Selector, Services, Subject, WrittenRule,
};
use crate::settings::{DEFAULT_PORT, NetworkSettings, PeerSettings};

/// The start of every [`device_name`].
pub const DEVICE_PREFIX: &str = "wgn";

/// The name of the network's WireGuard device: the same on every node, and 15 bytes long, which is
/// Linux's limit for a link name.
pub fn device_name(network: &ObjectId) -> String {
    format!("{DEVICE_PREFIX}{}", digest(String::from(network.clone()).as_bytes()))
}

/// A peer's id in the eBPF maps, never 0. It differs from that of an earlier holder of the address,
/// and from the same key's id in another network. It is a hash, because a tenant could otherwise
/// choose a public key that gives another peer's id.
pub fn peer_id(ObjectId { namespace, name }: &ObjectId, key: PublicKey) -> u64 {
    keys::number(&[&key.0, namespace.as_bytes(), b"/", name.as_bytes()]) | 1
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Network {
    pub id: ObjectId,
    pub settings: NetworkSettings,
    /// `None` if the keys have not reached this gateway. An existing device then keeps its keys.
    pub keys: Option<Arc<GatewayKeys>>,
    /// By the peer's name.
    pub peers: BTreeMap<String, Entry>,
    pub services: Arc<Services>,
}

/// A peer to serve, or the reason not to.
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
    pub labels: Labels,
    pub owner: Box<str>,
    pub public_key: PublicKey,
    pub addresses: Vec<IpAddr>,
    /// The prefixes of the site behind the peer.
    pub routes: Vec<IpNetwork>,
    /// Where the active gateway dials it.
    pub endpoint: Option<Box<Endpoint>>,
    pub preshared: bool,
    /// The peer's own DNS servers, in place of the network's.
    pub dns: Option<Vec<IpAddr>>,
    /// What its client sends through the tunnel, in place of the network's default.
    pub allowed_ips: Option<Vec<IpNetwork>>,
    pub expires_at: Option<Timestamp>,
    /// The peer's egress rules. With `None`, the network's apply.
    pub rules: Option<Vec<WrittenRule>>,
    /// Speed limits, in bits a second.
    pub upload: Option<NonZeroU64>,
    pub download: Option<NonZeroU64>,
    /// A key in the peer's config has changed, and the peer has not connected since.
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
        let record = peer.status.accepted.as_ref().filter(|record| !record.suspended);
        if record.is_some_and(|record| has_another_key(record, &settings)) {
            let cause = "its spec.publicKey has changed, and that is not accepted yet";
            return Err(Absence::Refused(cause.to_owned()));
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
        let addresses = record.addresses.iter().map(|text| text.parse().ok());
        let (mut addresses, mut rules) = (addresses.collect::<Option<Vec<_>>>()?, settings.rules);
        // A collected list has room for at least four items, which adds up over 10,000 peers.
        addresses.shrink_to_fit();
        rules.iter_mut().for_each(Vec::shrink_to_fit);
        Some(Self {
            name: peer.name().to_owned(),
            labels: Labels::new(peer.metadata.labels.as_ref()),
            owner: peer.spec.owner.trim().into(),
            public_key: record.public_key.parse().ok()?,
            addresses,
            // A route that leaves the spec is revoked at once.
            routes: (settings.routes.into_iter())
                .filter(|route| accepted_routes.contains(route))
                .collect(),
            endpoint: settings.endpoint.map(Box::new),
            preshared: record.preshared,
            dns: settings.dns.map(|dns| dns.addresses().collect()),
            allowed_ips: (settings.allowed_ips.filter(|list| !list.is_auto()))
                .or_else(|| fields::prefixes(&record.allowed_ips).ok())
                .map(|list| list.items),
            expires_at: settings.expires_at,
            rules,
            upload: settings.upload,
            download: settings.download,
            is_outdated: (peer.status.conditions.iter())
                .any(|condition| condition.type_ == CONFIG_OUTDATED && condition.status == "True"),
        })
    }

    /// A record that lets this member go on after `peer` has lost its status. It holds only for as
    /// long as the spec names the same key and addresses.
    pub fn record_for(&self, peer: &WireguardPeer) -> Option<PeerRecord> {
        let settings = PeerSettings::parse(&peer.spec).ok()?;
        (settings.addresses == self.addresses).then(|| PeerRecord {
            wireguard_ref: peer.spec.wireguard_ref.clone(),
            public_key: self.public_key.to_string(),
            preshared: self.preshared,
            addresses: self.addresses.iter().map(IpAddr::to_string).collect(),
            routes: self.routes.iter().map(IpNetwork::to_string).collect(),
            ..PeerRecord::default()
        })
    }

    /// [`Absence::Expired`] if the peer has expired by `now`.
    pub fn expiry(&self, now: Timestamp) -> Option<Absence> {
        self.expires_at.filter(|end| *end <= now).map(Absence::Expired)
    }

    pub fn subject(&self) -> Subject<'_> {
        Subject { labels: &self.labels, rules: self.rules.as_deref(), dns: self.dns.as_deref() }
    }

    /// The peer's allowed IPs on the gateway's WireGuard device: its addresses and its routes.
    pub fn prefixes(&self) -> impl Iterator<Item = IpNetwork> {
        self.addresses.iter().copied().map(IpNetwork::from).chain(self.routes.iter().copied())
    }
}

/// Whether the spec no longer names the record's key. The old key is out at once. The new one waits
/// for its record, since it may be another peer's.
fn has_another_key(record: &PeerRecord, settings: &PeerSettings) -> bool {
    match settings.public_key {
        Some(key) => record.public_key.parse() != Ok(key),
        None => !record.key_from_secret,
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

    pub fn id_of(&self, member: &Member) -> u64 {
        peer_id(&self.id, member.public_key)
    }

    pub fn listen_port(&self) -> u16 {
        self.settings.listen_port.unwrap_or(DEFAULT_PORT)
    }

    pub fn dns_servers(&self, member: &Member) -> Vec<IpAddr> {
        let default = || self.settings.client_dns().iter().flat_map(List::addresses).collect();
        member.dns.clone().unwrap_or_else(default)
    }

    /// Whether the peer's config sends packets for `to` through the tunnel.
    pub fn is_tunnelled(&self, member: &Member, to: IpAddr) -> bool {
        let default = self.settings.allowed_ips.as_ref().filter(|list| !list.is_auto());
        let prefixes = member.allowed_ips.as_ref().or(default.map(|list| &list.items));
        prefixes.is_none_or(|prefixes| prefixes.iter().any(|prefix| prefix.contains(to)))
    }

    /// Resolves each policy once, so keep it while asking about many peers.
    pub fn evaluator(&self) -> Evaluator<'_> {
        self.settings.evaluator(&self.id, &self.services, |selector| {
            // With the pools, a new peer changes nobody's rules.
            let pools = self.settings.pools.iter().filter(|_| selector.selects_all());
            let named = self.members().flat_map(|member| self.named_by(selector, member));
            pools.map(|pool| pool.prefix()).chain(named.map(IpNetwork::from)).collect()
        })
    }

    /// Whether replacing the peers `old` by `new` changes the rules of other peers.
    pub fn changes_others(&self, old: &[Arc<Member>], new: &[Arc<Member>]) -> bool {
        self.settings.policies.rules().filter_map(|rule| rule.peers.as_ref()).any(|selector| {
            let named = |members: &[Arc<Member>]| -> HashSet<IpAddr> {
                members.iter().flat_map(|member| self.named_by(selector, member)).collect()
            };
            named(old) != named(new)
        })
    }

    /// The member's addresses that a rule with this selector must name one by one.
    fn named_by(&self, selector: &Selector, member: &Member) -> impl Iterator<Item = IpAddr> {
        let is_in_pool = |address| self.settings.pools.iter().any(|pool| pool.contains(address));
        let addresses = selector.matches(&member.labels).then_some(&member.addresses);
        (addresses.into_iter().flatten().copied())
            .filter(move |address| !(selector.selects_all() && is_in_pool(*address)))
    }

    /// The first of [`Self::policy_of`]. `None` allows everything.
    pub fn rules_for(&self, member: &Member) -> Option<Vec<Rule>> {
        self.policy_of(member).into_iter().next()
    }

    /// The lists of rules that must each accept a connection that the peer opens. With none, all is
    /// allowed.
    pub fn policy_of(&self, member: &Member) -> Vec<Vec<Rule>> {
        let evaluator = self.evaluator();
        evaluator.rules(&evaluator.profile(member.subject())).openings
    }

    pub fn decide(
        &self,
        member: &Member,
        to: IpAddr,
        protocol: Option<Protocol>,
        port: u16,
    ) -> Decision {
        let evaluator = self.evaluator();
        evaluator.decide(&evaluator.profile(member.subject()), to, protocol, port)
    }

    /// Like [`Self::decide`], where `to` is an address of each of the `hosts`.
    pub fn decide_by_name(
        &self,
        member: &Member,
        (to, hosts): (IpAddr, &[String]),
        protocol: Option<Protocol>,
        port: u16,
    ) -> Decision {
        let evaluator = self.evaluator();
        evaluator.decide_by_name(&evaluator.profile(member.subject()), (to, hosts), protocol, port)
    }

    pub fn accepts(
        &self,
        member: &Member,
        to: IpAddr,
        protocol: Option<Protocol>,
        port: u16,
    ) -> bool {
        self.decide(member, to, protocol, port).accepts
    }

    /// Describes the rule that matches such a packet. The text completes "rejected by ...".
    pub fn deciding_rule(
        &self,
        member: &Member,
        to: IpAddr,
        protocol: Option<Protocol>,
        port: u16,
    ) -> String {
        self.decide(member, to, protocol, port).rule
    }

    /// The Services that the peer's rules name, each with whether its rule accepts.
    pub fn named_services(&self, member: &Member) -> impl Iterator<Item = (ObjectId, bool)> {
        let evaluator = self.evaluator();
        evaluator.named_services(&evaluator.profile(member.subject())).into_iter()
    }

    /// The lists of rules that apply to the peer, each with whose it is.
    pub fn written_lists<'a>(
        &'a self,
        member: &'a Member,
    ) -> impl Iterator<Item = (&'static str, &'a Vec<WrittenRule>)> {
        let NetworkSettings { rules, restrictions, .. } = &self.settings;
        restrictions.lists(member.rules.as_ref(), rules.as_ref())
    }
}
