//! The two specs, validated.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use wgnode_api::{NetworkRecord, PeerSpec, PolicyRule, Problem, WireguardSpec};

pub use crate::fields::List;
use crate::fields::{self, Host, bounded, is_not, optional};
use crate::keys::PublicKey;
use crate::policy::{self, Rule};
use crate::pool::{Family, Pool, covers, is_unicast};

/// The port of the Service, and the first port that gateways listen on.
pub const DEFAULT_PORT: u16 = 51820;
/// The most prefixes of one family behind a peer.
pub const MAX_ROUTES: usize = 2000;
const DEFAULT_POOL: &str = "10.8.0.0/24";

/// A network's settings. Those that the spec leaves open are filled in when it is resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkSettings {
    /// At most one for each family, IPv4 first.
    pub pools: Vec<Pool>,
    pub mtu: Option<u16>,
    pub listen_port: Option<u16>,
    pub endpoint_host: Option<Host>,
    pub endpoint_port: Option<u16>,
    pub dns: Option<List<Host>>,
    pub search_domains: Option<List<Host>>,
    pub keepalive: Option<u16>,
    pub allowed_ips: Option<List<IpNetwork>>,
    /// For peers with no rules of their own, as parsed and as written.
    pub rules: Option<Vec<Rule>>,
    written_rules: Vec<PolicyRule>,
    pub node_selector: BTreeMap<String, String>,
    pub userspace: bool,
    pub direct_path: bool,
    pub service: ServiceSettings,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceSettings {
    pub kind: ServiceKind,
    pub node_port: Option<u16>,
    pub load_balancer_ip: Option<IpAddr>,
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServiceKind {
    LoadBalancer,
    NodePort,
    ClusterIp,
}

impl ServiceKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::LoadBalancer => "LoadBalancer",
            Self::NodePort => "NodePort",
            Self::ClusterIp => "ClusterIP",
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        [Self::LoadBalancer, Self::NodePort, Self::ClusterIp]
            .into_iter()
            .find(|kind| kind.name() == text)
            .ok_or_else(|| is_not(text, "LoadBalancer, NodePort or ClusterIP"))
    }
}

impl NetworkSettings {
    pub fn parse(spec: &WireguardSpec) -> Result<Self, Problem> {
        if spec.tunnel.enabled && !spec.tunnel.dual_mode {
            let cause = "WireGuard over WebSocket is not supported, and this would leave no UDP";
            return Err(Problem::new("spec.tunnel.enabled", cause));
        }
        let pools = pools(spec)?;
        let least_mtu =
            if pools.iter().any(|pool| pool.family() == Family::V6) { 1280 } else { 576 };
        let mtu = optional("spec.mtu", &spec.mtu, |text| {
            text.parse().map_err(|_| is_not(text, "a number"))
        })?;
        let address = optional("spec.address", &spec.address, Host::parse)?;
        let external = optional("spec.externalAddress", &spec.external_address, Host::parse)?;
        Ok(Self {
            pools,
            mtu: bounded("spec.mtu", mtu, least_mtu..=65_440)?,
            listen_port: fields::port("spec.agentListenPort", spec.agent_listen_port)?,
            endpoint_port: fields::port("spec.externalPort", spec.external_port)?,
            dns: optional("spec.dns", &spec.dns, fields::hosts)?,
            search_domains: optional(
                "spec.dnsSearchDomain",
                &spec.dns_search_domain,
                fields::hosts,
            )?,
            keepalive: keepalive(spec.persistent_keepalive)?,
            allowed_ips: optional("spec.allowedIPs", &spec.allowed_ips, fields::prefixes)?,
            rules: policy::parse(&spec.egress_network_policies)?,
            written_rules: spec.egress_network_policies.clone(),
            node_selector: spec.node_selector.clone(),
            userspace: spec.use_wg_userspace_implementation,
            direct_path: spec.direct_path.unwrap_or(true),
            service: ServiceSettings {
                kind: optional("spec.serviceType", &spec.service_type, ServiceKind::parse)?
                    .unwrap_or(ServiceKind::LoadBalancer),
                node_port: fields::port("spec.port", spec.port)?,
                load_balancer_ip: address.as_ref().and_then(Host::address),
                annotations: spec.service_annotations.clone(),
            },
            endpoint_host: external.or(address),
        })
    }

    /// Reads what [`Self::record`] wrote. A status can be edited too, so it gets a spec's checks.
    pub fn from_record(record: &NetworkRecord) -> Result<Self, Problem> {
        let pool = |v6: bool| record.pools.iter().find(|pool| pool.contains(':') == v6).cloned();
        Self::parse(&WireguardSpec {
            ipv6_only: pool(false).is_none(),
            peer_cidr: pool(false).unwrap_or_default(),
            peer_cidr_v6: pool(true).unwrap_or_default(),
            mtu: record.mtu.map(|mtu| mtu.to_string()).unwrap_or_default(),
            agent_listen_port: Some(record.listen_port),
            external_address: record.endpoint_host.clone(),
            external_port: Some(record.endpoint_port),
            dns: record.dns.clone(),
            dns_search_domain: record.dns_search_domain.clone(),
            persistent_keepalive: record.persistent_keepalive,
            allowed_ips: record.allowed_ips.clone(),
            egress_network_policies: record.egress_network_policies.clone(),
            node_selector: record.node_selector.clone(),
            use_wg_userspace_implementation: record.userspace,
            direct_path: Some(record.direct_path),
            ..WireguardSpec::default()
        })
    }

    pub(crate) fn record(&self, public_key: PublicKey) -> NetworkRecord {
        let text = |list: &Option<List<Host>>| list.as_ref().map(|list| list.text.clone());
        NetworkRecord {
            public_key: public_key.to_string(),
            listen_port: self.listen_port.unwrap_or_default().into(),
            pools: self.pools.iter().map(Pool::to_string).collect(),
            mtu: self.mtu.map(i32::from),
            endpoint_host: self.endpoint_host.as_ref().map(Host::to_string).unwrap_or_default(),
            endpoint_port: self.endpoint_port.unwrap_or_default().into(),
            dns: text(&self.dns).unwrap_or_default(),
            dns_search_domain: text(&self.search_domains).unwrap_or_default(),
            persistent_keepalive: self.keepalive.map(i32::from),
            allowed_ips: self
                .allowed_ips
                .as_ref()
                .map(|list| list.text.clone())
                .unwrap_or_default(),
            egress_network_policies: self.written_rules.clone(),
            node_selector: self.node_selector.clone(),
            userspace: self.userspace,
            direct_path: self.direct_path,
        }
    }

    pub fn pool(&self, family: Family) -> Option<Pool> {
        self.pools.iter().copied().find(|pool| pool.family() == family)
    }

    /// Whether a gateway with these labels serves the network.
    pub fn selects(&self, labels: &BTreeMap<String, String>) -> bool {
        self.node_selector.iter().all(|(key, value)| labels.get(key) == Some(value))
    }
}

fn pools(spec: &WireguardSpec) -> Result<Vec<Pool>, Problem> {
    let pool = |family: Family, text: &str| {
        optional(family.pool_field(), text, |text| match fields::prefix(text) {
            Ok(prefix) if Family::of(prefix.ip()) == family => Pool::new(prefix),
            _ => Err(is_not(text, format_args!("an {family} prefix"))),
        })
    };
    let v6 = pool(Family::V6, &spec.peer_cidr_v6)?;
    let v4 = match (spec.ipv6_only, spec.peer_cidr.trim()) {
        (true, _) if v6.is_none() => {
            return Err(Problem::new("spec.ipv6Only", "needs a pool in spec.peerCIDRv6"));
        }
        (true, _) => None,
        (false, "") => pool(Family::V4, DEFAULT_POOL)?,
        (false, text) => pool(Family::V4, text)?,
    };
    Ok(v4.into_iter().chain(v6).collect())
}

fn routes(family: Family, written: &[String]) -> Result<Vec<IpNetwork>, Problem> {
    let field = family.routes_field();
    if written.len() > MAX_ROUTES {
        return Err(Problem::new(
            field,
            format!("{} routes are more than the limit of {MAX_ROUTES}", written.len()),
        ));
    }
    let parse = |text: &String| match fields::prefix(text.trim()) {
        Ok(route)
            if Family::of(route.ip()) == family
                && route.prefix() >= 8
                && is_unicast(route.ip()) =>
        {
            Ok(route)
        }
        _ => Err(Problem::new(
            field,
            is_not(text, format_args!("a unicast {family} prefix of /8 or longer")),
        )),
    };
    let mut routes = written.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    routes.sort();
    routes.dedup_by(|later, earlier| covers(*earlier, *later));
    Ok(routes)
}

fn keepalive(seconds: Option<i32>) -> Result<Option<u16>, Problem> {
    bounded("spec.persistentKeepalive", seconds, 0..=u16::MAX)
}

/// A peer's spec, but for its private key and its network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerSettings {
    pub public_key: Option<PublicKey>,
    /// The addresses that the spec asks for.
    pub addresses: Vec<IpAddr>,
    /// The prefixes behind it, sorted, none inside another.
    pub routes: Vec<IpNetwork>,
    pub allowed_ips: Option<List<IpNetwork>>,
    pub dns: Option<List<Host>>,
    pub search_domains: Option<List<Host>>,
    pub keepalive: Option<u16>,
    pub disabled: bool,
    pub expires_at: Option<Timestamp>,
    /// `None` leaves it to the network. An empty list allows nothing.
    pub rules: Option<Vec<Rule>>,
}

impl PeerSettings {
    pub fn parse(spec: &PeerSpec) -> Result<Self, Problem> {
        if spec.wireguard_ref.is_empty() {
            return Err(Problem::new("spec.wireguardRef", "missing: name the Wireguard to join"));
        }
        // Not quoted, since a key is sometimes pasted where its Secret's name belongs.
        let secret = &spec.private_key_ref.secret_key_ref.name;
        if !secret.is_empty() && Problem::unless_name("", secret).is_err() {
            return Err(Problem::new(
                "spec.privateKeyRef.secretKeyRef.name",
                "not the name of a Secret",
            ));
        }
        let address = |family: Family, text: &str| {
            optional(family.address_field(), text, |text| fields::address(text, family))
        };
        let (v4, v6) =
            (address(Family::V4, &spec.address)?, address(Family::V6, &spec.address_v6)?);
        Ok(Self {
            public_key: optional("spec.publicKey", &spec.public_key, |text| {
                text.parse().map_err(|error| format!("{error}"))
            })?,
            addresses: v4.into_iter().chain(v6).collect(),
            routes: [routes(Family::V4, &spec.routes)?, routes(Family::V6, &spec.routes_v6)?]
                .concat(),
            allowed_ips: optional("spec.allowedIPs", &spec.allowed_ips, fields::prefixes)?,
            dns: optional("spec.dns", &spec.dns, fields::hosts)?,
            search_domains: optional(
                "spec.dnsSearchDomain",
                &spec.dns_search_domain,
                fields::hosts,
            )?,
            keepalive: keepalive(spec.persistent_keepalive)?,
            disabled: spec.disabled,
            expires_at: optional("spec.expiresAt", &spec.expires_at, |text| {
                text.parse()
                    .map_err(|_| is_not(text, "an RFC 3339 time, such as 2030-01-31T17:00:00Z"))
            })?,
            rules: policy::parse(&spec.egress_network_policies)?,
        })
    }
}

/// What is valid in a network's spec but will not do what its author expects.
pub fn network_warnings(spec: &WireguardSpec) -> Vec<Problem> {
    let tunnel = "WireGuard over WebSocket is not supported: only UDP is served";
    spec.tunnel.enabled.then(|| Problem::new("spec.tunnel", tunnel)).into_iter().collect()
}

/// What is valid in a peer's spec but will not do what its author expects.
pub fn peer_warnings(spec: &PeerSpec) -> Vec<Problem> {
    let mut warnings = Vec::new();
    if spec.egress_network_policies.iter().any(policy::is_empty) {
        let cause = "an empty rule matches nothing, and all that no rule accepts is rejected";
        warnings.push(Problem::new("spec.egressNetworkPolicies", cause));
    }
    for (field, speed) in
        [("spec.downloadSpeed", &spec.download_speed), ("spec.uploadSpeed", &spec.upload_speed)]
    {
        if speed.config != 0 {
            warnings.push(Problem::new(field, "speed limits are not enforced"));
        }
    }
    warnings
}
