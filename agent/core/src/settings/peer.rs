//! A `WireguardPeer`'s spec, validated.

use std::net::IpAddr;
use std::num::NonZeroU64;

use ipnetwork::IpNetwork;
use jiff::Timestamp;
use wgnode_api::{PeerSpec, Problem, Speed};

use crate::endpoint::Endpoint;
use crate::fields::{self, Host, List, is_not, keepalive, optional};
use crate::keys::PublicKey;
use crate::policy::{self, WrittenRule};
use crate::pool::{Family, covers, is_unicast};

/// The most prefixes of one family behind a peer.
pub const MAX_ROUTES: usize = 2000;

/// The longest email address (RFC 5321).
const MAX_OWNER: usize = 254;

/// A peer's spec, without `privateKeyRef`, `wireguardRef` and `owner`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PeerSettings {
    pub public_key: Option<PublicKey>,
    /// The addresses that the spec asks for.
    pub addresses: Vec<IpAddr>,
    /// The prefixes of the site behind the peer: sorted, none inside another.
    pub routes: Vec<IpNetwork>,
    pub endpoint: Option<Endpoint>,
    pub allowed_ips: Option<List<IpNetwork>>,
    pub dns: Option<List<Host>>,
    pub search_domains: Option<List<Host>>,
    pub keepalive: Option<u16>,
    pub disabled: bool,
    pub expires_at: Option<Timestamp>,
    /// With `None`, the network's rules apply. An empty list allows nothing.
    pub rules: Option<Vec<WrittenRule>>,
    /// Speed limits, in bits a second.
    pub upload: Option<NonZeroU64>,
    pub download: Option<NonZeroU64>,
}

impl PeerSettings {
    pub fn parse(spec: &PeerSpec) -> Result<Self, Problem> {
        if spec.wireguard_ref.is_empty() {
            return Err(Problem::new("spec.wireguardRef", "missing: name the Wireguard to join"));
        }
        // The error does not quote the name, because people paste private keys into this field.
        let secret = &spec.private_key_ref.secret_key_ref.name;
        if !secret.is_empty() && Problem::unless_name("", secret).is_err() {
            return Err(Problem::new(
                "spec.privateKeyRef.secretKeyRef.name",
                "not the name of a Secret",
            ));
        }
        if spec.owner.len() > MAX_OWNER || spec.owner.contains(char::is_control) {
            let cause = format!("not one line of at most {MAX_OWNER} bytes");
            return Err(Problem::new("spec.owner", cause));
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
            endpoint: optional("spec.endpoint", &spec.endpoint, Endpoint::parse)?,
            allowed_ips: optional("spec.allowedIPs", &spec.allowed_ips, fields::allowed_ips)?,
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
            upload: speed("spec.uploadSpeed", &spec.upload_speed)?,
            download: speed("spec.downloadSpeed", &spec.download_speed)?,
        })
    }

    /// Puts `prefixes`, from the peer's record, in place of its own or its network's `auto`.
    pub(crate) fn resolve_auto(&mut self, prefixes: &str) {
        if self.allowed_ips.as_ref().is_none_or(List::is_auto)
            && let Ok(list) = fields::prefixes(prefixes)
        {
            self.allowed_ips = Some(list);
        }
    }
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

fn speed(field: &str, speed: &Speed) -> Result<Option<NonZeroU64>, Problem> {
    let unit: u64 = match speed.unit.as_str() {
        "" | "mbps" => 1_000_000,
        "kbps" => 1000,
        other => return Err(Problem::new(format!("{field}.unit"), is_not(other, "mbps or kbps"))),
    };
    match u64::try_from(speed.config) {
        Ok(rate) => Ok(NonZeroU64::new(rate.saturating_mul(unit))),
        Err(_) => {
            Err(Problem::new(format!("{field}.config"), format!("{} is negative", speed.config)))
        }
    }
}

/// What is valid in a peer's spec but will not do what its author expects.
pub fn peer_warnings(spec: &PeerSpec) -> Vec<Problem> {
    let cause = "an empty rule matches nothing, and all that no rule accepts is rejected";
    let has_empty_rule = spec.egress_network_policies.iter().any(policy::is_empty);
    has_empty_rule.then(|| Problem::new("spec.egressNetworkPolicies", cause)).into_iter().collect()
}
