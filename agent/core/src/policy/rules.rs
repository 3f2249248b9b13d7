//! Egress rules: parsing, matching and display.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use wgnode_api::{ObjectId, PolicyRule, Problem, ServiceRef};

use crate::fields;

/// The most rules that one peer may have.
pub const MAX_RULES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Protocol {
    Tcp,
    Udp,
    /// ICMP and ICMPv6 alike.
    Icmp,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rule {
    pub accept: bool,
    /// `None` matches every address of both families.
    pub to: Option<IpNetwork>,
    pub protocol: Option<Protocol>,
    /// Only TCP and UDP match a rule with ports.
    pub ports: Option<RangeInclusive<u16>>,
}

/// The cluster addresses of each Service.
pub type Services = BTreeMap<ObjectId, Vec<IpAddr>>;

/// What holds for a network on top of its accepted rules, while some input is in doubt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restrictions {
    /// Further lists of default rules. Each of them must accept a packet too.
    pub rule_lists: Vec<Vec<WrittenRule>>,
    /// Addresses that Services have lost. A `Reject` goes on matching them, and an `Accept` does not.
    pub former_services: Arc<Services>,
    /// Whether some unaccepted edit has `defaultAction: Reject`.
    pub rejects_by_default: bool,
    /// Whether the network has policies of which this gateway knows nothing. All is then rejected.
    pub lacks_policies: bool,
}

impl Restrictions {
    /// The lists that apply to a peer, each with whose it is: its `own`, or else the network's.
    pub(crate) fn lists<'a, L: ?Sized>(
        &'a self,
        own: Option<&'a L>,
        accepted: Option<&'a L>,
    ) -> impl Iterator<Item = (&'static str, &'a L)>
    where
        Vec<WrittenRule>: Borrow<L>,
    {
        let others = self.rule_lists.iter().map(|rules| ("an unaccepted edit's", rules.borrow()));
        let defaults = accepted.map(|rules| ("the Wireguard's", rules)).into_iter().chain(others);
        let own_list = own.map(|rules| ("the peer's", rules));
        own_list.into_iter().chain(defaults.filter(move |_| own.is_none()))
    }
}

/// A rule as written in a spec, where it may name a Service instead of an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WrittenRule {
    /// The rule's index in its spec's list.
    pub place: u16,
    pub(super) rule: Rule,
    service: Option<Box<ServiceRef>>,
}

impl WrittenRule {
    /// The rule itself, or if it names a Service, one rule for each cluster address of that Service.
    pub fn resolve<'a>(
        &'a self,
        owner: &ObjectId,
        services: &'a Services,
    ) -> impl Iterator<Item = Rule> + use<'a> {
        let addresses = self.service(owner).and_then(|service| services.get(&service));
        let to = addresses.into_iter().flatten().map(|address| Some(IpNetwork::from(*address)));
        to.chain(self.service.is_none().then_some(self.rule.to))
            .map(|to| Rule { to, ..self.rule.clone() })
    }

    /// The Service that the rule names, if it does. `owner` is the object that has the rule.
    pub fn service(&self, owner: &ObjectId) -> Option<ObjectId> {
        let ServiceRef { name, namespace } = self.service.as_deref()?;
        Some(ObjectId::new(if namespace.is_empty() { &owner.namespace } else { namespace }, name))
    }

    pub fn rejects_a_service(&self) -> bool {
        !self.rule.accept && self.service.is_some()
    }
}

impl Rule {
    pub(super) const ACCEPT_ALL: Self =
        Self { accept: true, to: None, protocol: None, ports: None };

    /// Allows DNS queries to `server`. Every peer has this rule ahead of its own.
    pub(crate) fn dns(server: IpAddr) -> Self {
        Self { accept: true, to: Some(server.into()), protocol: None, ports: Some(53..=53) }
    }

    pub(crate) fn ping(host: IpAddr) -> Self {
        Self { accept: true, to: Some(host.into()), protocol: Some(Protocol::Icmp), ports: None }
    }

    /// `protocol` is `None` for a packet that is not TCP, UDP or ICMP.
    pub fn matches(&self, to: IpAddr, protocol: Option<Protocol>, port: u16) -> bool {
        let has_ports = matches!(protocol, Some(Protocol::Tcp | Protocol::Udp));
        self.to.is_none_or(|prefix| prefix.contains(to))
            && self.protocol.is_none_or(|wanted| Some(wanted) == protocol)
            && self.ports.as_ref().is_none_or(|ports| has_ports && ports.contains(&port))
    }

    pub(super) fn describe(&self, f: &mut fmt::Formatter<'_>, to: Option<String>) -> fmt::Result {
        f.write_str(if self.accept { "accept" } else { "reject" })?;
        if let Some(protocol) = self.protocol {
            write!(f, " {}", format!("{protocol:?}").to_uppercase())?;
        }
        write!(
            f,
            " to {}",
            to.or(self.to.map(|prefix| prefix.to_string())).as_deref().unwrap_or("anywhere")
        )?;
        match &self.ports {
            Some(ports) if ports.start() == ports.end() => write!(f, " port {}", ports.start()),
            Some(ports) => write!(f, " ports {} to {}", ports.start(), ports.end()),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe(f, None)
    }
}

impl fmt::Display for WrittenRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let service = self.service.as_deref().map(|ServiceRef { name, namespace }| match namespace
            .as_str()
        {
            "" => format!("Service {name}"),
            _ => format!("Service {namespace}/{name}"),
        });
        self.rule.describe(f, service)
    }
}

pub(crate) fn is_empty(rule: &PolicyRule) -> bool {
    *rule == PolicyRule::default()
}

/// An empty rule matches nothing, but still turns on the default reject, as in wireguard-operator.
pub(crate) fn parse(rules: &[PolicyRule]) -> Result<Option<Vec<WrittenRule>>, Problem> {
    const FIELD: &str = "spec.egressNetworkPolicies";
    if rules.len() > MAX_RULES {
        let cause = format!("{} rules are more than the limit of {MAX_RULES}", rules.len());
        return Err(Problem::new(FIELD, cause));
    }
    let parsed =
        rules.iter().enumerate().filter(|(_, rule)| !is_empty(rule)).map(|(index, rule)| {
            parse_rule(rule, index as u16).map_err(|problem| {
                Problem::new(format!("{FIELD}[{index}].{}", problem.field), problem.cause)
            })
        });
    (!rules.is_empty()).then(|| parsed.collect()).transpose()
}

pub(super) fn parse_rule(rule: &PolicyRule, place: u16) -> Result<WrittenRule, Problem> {
    let accept = fields::optional("action", &rule.action, fields::action)?;
    let protocol = fields::optional("protocol", &rule.protocol, |text| match text {
        "TCP" => Ok(Protocol::Tcp),
        "UDP" => Ok(Protocol::Udp),
        "ICMP" => Ok(Protocol::Icmp),
        _ => Err(fields::is_not(text, "TCP, UDP or ICMP")),
    })?;
    let to = fields::optional("to.ip", &rule.to.ip, |text| {
        fields::prefix(text).map_err(|cause| {
            format!("{cause} (only a WireguardPolicy can name a host, in to.host)")
        })
    })?;
    let port = fields::port("to.port", Some(rule.to.port))?;
    if port.is_some() && protocol == Some(Protocol::Icmp) {
        return Err(Problem::new("to.port", "ICMP has no ports"));
    }
    let ports = match (port, fields::port("to.endPort", Some(rule.to.end_port))?) {
        (Some(first), Some(last)) if first <= last => Some(first..=last),
        (_, Some(_)) => {
            return Err(Problem::new("to.endPort", "needs a to.port that is not greater"));
        }
        (port, None) => port.map(|port| port..=port),
    };
    let service = Some(&rule.to.service).filter(|service| **service != ServiceRef::default());
    if let Some(ServiceRef { name, namespace }) = service {
        if to.is_some() {
            return Err(Problem::new("to.service", "a rule names an ip or a service, not both"));
        }
        Problem::unless_name("to.service.name", name)?;
        if !namespace.is_empty() {
            Problem::unless_name("to.service.namespace", namespace)?;
        }
    }
    let rule = Rule { accept: accept.unwrap_or(false), to, protocol, ports };
    Ok(WrittenRule { place, rule, service: service.cloned().map(Box::new) })
}
