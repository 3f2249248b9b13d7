//! Egress policy: ordered rules, of which the first match wins and the rest is rejected.

mod compile;

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnetwork::IpNetwork;
use wgnode_api::{PolicyRule, Problem};

pub use self::compile::{Compiled, MAX_ENTRIES, TooLarge, compile};
use crate::fields;

/// The most rules that one peer may have.
pub const MAX_RULES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
    /// ICMP and ICMPv6 alike.
    Icmp,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Rule {
    pub accept: bool,
    /// `None` matches every address of both families.
    pub to: Option<IpNetwork>,
    pub protocol: Option<Protocol>,
    /// Only TCP and UDP match a rule with ports.
    pub ports: Option<RangeInclusive<u16>>,
}

impl Rule {
    /// What every peer may do whatever its rules say: ask `server` for names.
    pub(crate) fn dns(server: IpAddr) -> Self {
        Self { accept: true, to: Some(server.into()), protocol: None, ports: Some(53..=53) }
    }

    pub(crate) fn ping(host: IpAddr) -> Self {
        Self { accept: true, to: Some(host.into()), protocol: Some(Protocol::Icmp), ports: None }
    }
}

pub(crate) fn is_empty(rule: &PolicyRule) -> bool {
    *rule == PolicyRule::default()
}

/// An empty rule matches nothing, but it still closes the peer, as in wireguard-operator.
pub(crate) fn parse(rules: &[PolicyRule]) -> Result<Option<Vec<Rule>>, Problem> {
    const FIELD: &str = "spec.egressNetworkPolicies";
    if rules.len() > MAX_RULES {
        let cause = format!("{} rules are more than the limit of {MAX_RULES}", rules.len());
        return Err(Problem::new(FIELD, cause));
    }
    let parsed =
        rules.iter().enumerate().filter(|(_, rule)| !is_empty(rule)).map(|(index, rule)| {
            parse_rule(rule).map_err(|problem| {
                Problem::new(format!("{FIELD}[{index}].{}", problem.field), problem.cause)
            })
        });
    (!rules.is_empty()).then(|| parsed.collect()).transpose()
}

fn parse_rule(rule: &PolicyRule) -> Result<Rule, Problem> {
    let accept = fields::optional("action", &rule.action, |text| match text {
        "ACCEPT" | "Accept" => Ok(true),
        "REJECT" | "Reject" => Ok(false),
        _ => Err(fields::is_not(text, "Accept or Reject")),
    })?;
    let protocol = fields::optional("protocol", &rule.protocol, |text| match text {
        "TCP" => Ok(Protocol::Tcp),
        "UDP" => Ok(Protocol::Udp),
        "ICMP" => Ok(Protocol::Icmp),
        _ => Err(fields::is_not(text, "TCP, UDP or ICMP")),
    })?;
    let to = fields::optional("to.ip", &rule.to.ip, |text| {
        fields::prefix(text).map_err(|cause| format!("{cause} (host names are not supported)"))
    })?;
    let port = fields::port("to.port", Some(rule.to.port))?;
    if port.is_some() && protocol == Some(Protocol::Icmp) {
        return Err(Problem::new("to.port", "ICMP has no ports"));
    }
    Ok(Rule { accept: accept.unwrap_or(false), to, protocol, ports: port.map(|port| port..=port) })
}
