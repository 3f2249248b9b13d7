//! A `Wireguard`'s spec, validated.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use wgnode_api::{Masquerade, NetworkRecord, ObjectId, PolicyRule, Problem, Tunnel, WireguardSpec};

use crate::fields::{self, Host, List, bounded, is_not, keepalive, optional};
use crate::floating::FloatingAddresses;
use crate::keys::PublicKey;
use crate::policy::{self, Evaluator, Policies, Restrictions, Selector, Services, WrittenRule};
use crate::pool::{Family, Pool};

/// The port of the Service, and the first port that gateways listen on.
pub const DEFAULT_PORT: u16 = 51820;
const DEFAULT_TUNNEL_PORT: u16 = 443;
pub const DEFAULT_POOL: &str = "10.8.0.0/24";
const MAX_EXCLUDED: usize = 256;

/// A network's settings. Those that the spec leaves open are filled in when it is resolved.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkSettings {
    /// At most one for each family, IPv4 first.
    pub pools: Vec<Pool>,
    /// Those of the gateway's addresses that the spec names. See [`Self::gateway_in`].
    gateway_addresses: Vec<IpAddr>,
    pub mtu: Option<u16>,
    pub listen_port: Option<u16>,
    pub endpoint_host: Option<Host>,
    pub endpoint_port: Option<u16>,
    pub dns: Option<List<Host>>,
    pub search_domains: Option<List<Host>>,
    /// In lower case, without its last dot.
    pub peer_domain: Option<String>,
    pub cluster_routes: bool,
    pub keepalive: Option<u16>,
    pub allowed_ips: Option<List<IpNetwork>>,
    /// The egress rules of peers that have none of their own.
    pub rules: Option<Vec<WrittenRule>>,
    /// The same rules as the spec spells them, for the record.
    written_rules: Vec<PolicyRule>,
    pub rejects_by_default: bool,
    /// These two are never part of a record.
    pub policies: Arc<Policies>,
    pub restrictions: Restrictions,
    pub flow_log: bool,
    pub node_selector: BTreeMap<String, String>,
    pub userspace: bool,
    pub direct_path: bool,
    pub peer_isolation: bool,
    /// Whether peers' packets leave the node with the gateway's address.
    pub masquerade: bool,
    /// Destinations for which packets are not masqueraded.
    pub excluded: Vec<IpNetwork>,
    pub floating: FloatingAddresses,
    pub active_active: bool,
    pub tunnel: Option<TunnelSettings>,
    pub service: ServiceSettings,
}

/// WireGuard over WebSocket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TunnelSettings {
    /// In a spec, the port that wstunnel listens on. In a record, the port that clients connect to.
    pub port: u16,
    pub dual_mode: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServiceSettings {
    pub kind: ServiceKind,
    pub port: Option<u16>,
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
        let tunnel = spec.tunnel.enabled.then(|| {
            let port = fields::port("spec.tunnel.port", spec.tunnel.port)?;
            Ok(TunnelSettings {
                port: port.unwrap_or(DEFAULT_TUNNEL_PORT),
                dual_mode: spec.tunnel.dual_mode,
            })
        });
        let pools = pools(spec)?;
        let least_mtu =
            if pools.iter().any(|pool| pool.family() == Family::V6) { 1280 } else { 576 };
        let mtu = optional("spec.mtu", &spec.mtu, |text| {
            text.parse().map_err(|_| is_not(text, "a number"))
        })?;
        let address = optional("spec.address", &spec.address, Host::parse)?;
        let external = optional("spec.externalAddress", &spec.external_address, Host::parse)?;
        Ok(Self {
            floating: floating(spec, &pools)?,
            gateway_addresses: gateway_addresses(&spec.gateway_address, &pools)?,
            peer_domain: optional("spec.peerDomain", &spec.peer_domain, fields::domain)?,
            cluster_routes: cluster_routes(spec)?,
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
            allowed_ips: optional("spec.allowedIPs", &spec.allowed_ips, fields::allowed_ips)?,
            rules: policy::parse(&spec.egress_network_policies)?,
            written_rules: spec.egress_network_policies.clone(),
            rejects_by_default: rejects_by_default(spec)?,
            policies: Arc::default(),
            restrictions: Restrictions::default(),
            flow_log: spec.flow_log,
            node_selector: spec.node_selector.clone(),
            userspace: spec.use_wg_userspace_implementation,
            direct_path: spec.direct_path.unwrap_or(true),
            peer_isolation: spec.peer_isolation,
            masquerade: spec.masquerade.enabled.unwrap_or(true),
            excluded: excluded(&spec.masquerade.exclude)?,
            active_active: is_active_active(spec)?,
            tunnel: tunnel.transpose()?,
            service: ServiceSettings {
                kind: optional("spec.serviceType", &spec.service_type, ServiceKind::parse)?
                    .unwrap_or(ServiceKind::LoadBalancer),
                port: fields::port("spec.servicePort", spec.service_port)?,
                node_port: fields::port("spec.port", spec.port)?,
                load_balancer_ip: address.as_ref().and_then(Host::address),
                annotations: spec.service_annotations.clone(),
            },
            endpoint_host: external.or(address),
        })
    }

    /// Reads what [`Self::record`] wrote. Users can edit a status too, so a record is validated
    /// like a spec.
    pub fn from_record(record: &NetworkRecord) -> Result<Self, Problem> {
        let pool = |v6: bool| record.pools.iter().find(|pool| pool.contains(':') == v6).cloned();
        Self::parse(&WireguardSpec {
            ipv6_only: pool(false).is_none(),
            peer_cidr: pool(false).unwrap_or_default(),
            peer_cidr_v6: pool(true).unwrap_or_default(),
            gateway_address: record.gateway_address.clone(),
            peer_domain: record.peer_domain.clone(),
            cluster_routes: record.cluster_routes,
            mtu: record.mtu.map(|mtu| mtu.to_string()).unwrap_or_default(),
            agent_listen_port: Some(record.listen_port),
            external_address: record.endpoint_host.clone(),
            external_port: Some(record.endpoint_port),
            dns: record.dns.clone(),
            dns_search_domain: record.dns_search_domain.clone(),
            persistent_keepalive: record.persistent_keepalive,
            allowed_ips: record.allowed_ips.clone(),
            egress_network_policies: record.egress_network_policies.clone(),
            default_action: if record.rejects_by_default { "Reject" } else { "" }.to_owned(),
            flow_log: record.flow_log,
            node_selector: record.node_selector.clone(),
            use_wg_userspace_implementation: record.userspace,
            direct_path: Some(record.direct_path),
            peer_isolation: record.peer_isolation,
            masquerade: record.masquerade.clone(),
            floating_address: record.floating_address.clone(),
            gateway_mode: if record.active_active { "ActiveActive" } else { "" }.to_owned(),
            tunnel: Tunnel {
                enabled: record.tunnel_port.is_some(),
                port: record.tunnel_port,
                dual_mode: record.dual_mode,
                ..Tunnel::default()
            },
            ..WireguardSpec::default()
        })
    }

    pub fn record(&self, public_key: PublicKey) -> NetworkRecord {
        let text = |list: &Option<List<Host>>| list.as_ref().map(|list| list.text.clone());
        let addresses =
            |all: &[IpAddr]| all.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(", ");
        NetworkRecord {
            public_key: public_key.to_string(),
            listen_port: self.listen_port.unwrap_or_default().into(),
            pools: self.pools.iter().map(Pool::to_string).collect(),
            gateway_address: addresses(&self.gateway_addresses),
            peer_domain: self.peer_domain.clone().unwrap_or_default(),
            cluster_routes: self.cluster_routes,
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
            rejects_by_default: self.rejects_by_default,
            flow_log: self.flow_log,
            node_selector: self.node_selector.clone(),
            userspace: self.userspace,
            direct_path: self.direct_path,
            peer_isolation: self.peer_isolation,
            masquerade: Masquerade {
                enabled: (!self.masquerade).then_some(false),
                exclude: self.excluded.iter().map(IpNetwork::to_string).collect(),
                address: addresses(&self.floating.masquerade),
            },
            floating_address: addresses(&self.floating.clients),
            active_active: self.active_active,
            tunnel_port: self.tunnel.map(|tunnel| tunnel.port.into()),
            dual_mode: self.tunnel.is_some_and(|tunnel| tunnel.dual_mode),
        }
    }

    /// Decides about the packets of the peers of the network `id`. `addresses_of` gives the addresses of
    /// the peers that a selector matches.
    pub fn evaluator<'a>(
        &'a self,
        id: &'a ObjectId,
        services: &'a Services,
        addresses_of: impl Fn(&Selector) -> Vec<IpNetwork> + 'a,
    ) -> Evaluator<'a> {
        Evaluator {
            network: id,
            policies: &self.policies,
            default_rules: self.rules.as_deref(),
            rejects_by_default: self.rejects_by_default || self.restrictions.rejects_by_default,
            restrictions: &self.restrictions,
            services,
            pinged: self
                .gateways()
                .chain(self.endpoint_host.as_ref().and_then(Host::address))
                .collect(),
            dns: self.dns.iter().flat_map(List::addresses).collect(),
            resolvers: self.resolvers().collect(),
            addresses_of: Box::new(addresses_of),
            resolved: vec![Default::default(); self.policies.all().len()],
        }
    }

    pub fn pool(&self, family: Family) -> Option<Pool> {
        self.pools.iter().copied().find(|pool| pool.family() == family)
    }

    pub fn gateway_in(&self, pool: Pool) -> IpAddr {
        let named = self.gateway_addresses.iter().copied().find(|address| pool.contains(*address));
        named.unwrap_or(pool.gateway())
    }

    /// The gateway's address in each pool.
    pub fn gateways(&self) -> impl Iterator<Item = IpAddr> {
        self.pools.iter().map(|pool| self.gateway_in(*pool))
    }

    /// The addresses of the pools that no peer may hold.
    pub fn reserved(&self) -> impl Iterator<Item = IpAddr> {
        self.pools.iter().flat_map(|pool| pool.reserved_with(self.gateway_in(*pool)))
    }

    /// The addresses on which the gateway answers DNS.
    pub fn resolvers(&self) -> impl Iterator<Item = IpAddr> {
        self.gateways().filter(|_| self.peer_domain.is_some())
    }

    /// The DNS servers in the config of a peer that names none.
    pub fn client_dns(&self) -> Option<List<Host>> {
        let own: Vec<String> = self.resolvers().map(|address| address.to_string()).collect();
        if own.is_empty() { self.dns.clone() } else { fields::hosts(&own.join(", ")).ok() }
    }

    /// Whether clients can reach the network by plain UDP.
    pub fn serves_udp(&self) -> bool {
        self.tunnel.is_none_or(|tunnel| tunnel.dual_mode)
    }

    /// Whether some IPv4 packets leave the node with a peer's own source address.
    pub fn shows_addresses(&self) -> bool {
        !self.masquerade || self.cluster_routes || self.excluded.iter().any(IpNetwork::is_ipv4)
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

fn gateway_addresses(text: &str, pools: &[Pool]) -> Result<Vec<IpAddr>, Problem> {
    let parse = |text: &str| {
        let mut found: Vec<IpAddr> = Vec::new();
        for part in text.split(',').map(str::trim) {
            let family = if part.contains(':') { Family::V6 } else { Family::V4 };
            let address = fields::address(part, family)?;
            let is_host = |pool: &Pool| {
                pool.contains(address) && (address == pool.gateway() || !pool.reserves(address))
            };
            if !pools.iter().any(is_host) {
                return Err(format!("{address} is not a host address of the network's pools"));
            }
            if found.iter().any(|other| Family::of(*other) == family) {
                return Err(format!("names two {family} addresses"));
            }
            found.push(address);
        }
        Ok(found)
    };
    Ok(optional("spec.gatewayAddress", text, parse)?.unwrap_or_default())
}

fn cluster_routes(spec: &WireguardSpec) -> Result<bool, Problem> {
    match spec.cluster_routes && is_active_active(spec)? {
        true => {
            Err(Problem::new("spec.clusterRoutes", "ActiveActive has no one gateway to route to"))
        }
        false => Ok(spec.cluster_routes),
    }
}

fn excluded(written: &[String]) -> Result<Vec<IpNetwork>, Problem> {
    const FIELD: &str = "spec.masquerade.exclude";
    if written.len() > MAX_EXCLUDED {
        let cause = format!("{} prefixes are more than the limit of {MAX_EXCLUDED}", written.len());
        return Err(Problem::new(FIELD, cause));
    }
    written
        .iter()
        .map(|text| fields::prefix(text.trim()).map_err(|cause| Problem::new(FIELD, cause)))
        .collect()
}

fn floating(spec: &WireguardSpec, pools: &[Pool]) -> Result<FloatingAddresses, Problem> {
    let floating = FloatingAddresses::parse(&spec.floating_address, &spec.masquerade.address)?;
    let is_shared = is_active_active(spec)?;
    floating.check(|address| match pools.iter().find(|pool| pool.prefix().contains(address)) {
        _ if is_shared => Some("ActiveActive has no one gateway to hold it".to_owned()),
        pool => pool.map(|pool| format!("{address} is in the pool {pool}")),
    })?;
    let sources = FloatingAddresses { clients: Vec::new(), ..floating.clone() };
    sources.check(|address| {
        let family = Family::of(address);
        match spec.masquerade.enabled {
            Some(false) => Some("spec.masquerade.enabled is false".to_owned()),
            _ if pools.iter().any(|pool| pool.family() == family) => None,
            _ => Some(format!("the network has no {family} pool")),
        }
    })?;
    Ok(floating)
}

/// Fails for any text but the two actions. A gateway takes that for `Reject`.
pub fn rejects_by_default(spec: &WireguardSpec) -> Result<bool, Problem> {
    let accepts = optional("spec.defaultAction", &spec.default_action, fields::action)?;
    Ok(accepts == Some(false))
}

fn is_active_active(spec: &WireguardSpec) -> Result<bool, Problem> {
    let mode = optional("spec.gatewayMode", &spec.gateway_mode, |text| match text {
        "ActiveStandby" => Ok(false),
        "ActiveActive" if spec.peer_isolation => Ok(true),
        "ActiveActive" => {
            Err("ActiveActive needs peerIsolation, since peers on two gateways cannot meet"
                .to_owned())
        }
        _ => Err(is_not(text, "ActiveStandby or ActiveActive")),
    })?;
    Ok(mode.unwrap_or(false))
}
