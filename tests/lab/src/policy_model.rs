//! Random networks with policies, and a plain interpreter of docs/policy.md. It shares no code with
//! wgnode, so that tests can compare the two.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use fastrand::Rng;
use ipnetwork::IpNetwork;

use crate::manifest::{self, labelled_peer};
use crate::site;

/// The cluster address of the Service `db`.
pub const SERVICE: Ipv4Addr = Ipv4Addr::new(10, 31, 0, 7);
/// Every peer's DNS server.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 53);
const PREFIXES: [&str; 9] = [
    "0.0.0.0/0",
    "192.0.2.0/24",
    "192.0.2.2/32",
    "10.0.0.0/8",
    "10.8.0.2/31",
    "10.8.0.4/32",
    "::/0",
    "2001:db8::/64",
    "fd00:8::2/128",
];
const PORTS: [(u16, u16); 5] = [(7, 7), (80, 80), (7, 80), (8, 79), (53, 53)];
const TEAMS: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
    Icmp,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub to: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Copy)]
enum Selector {
    All,
    Team(&'static str),
    NotTeam(&'static str),
    HasTeam,
}

#[derive(Clone, Copy)]
enum Target {
    Any,
    Prefix(IpNetwork),
    Service,
    Peers(Selector),
}

struct Rule {
    accepts: bool,
    protocol: Option<Protocol>,
    to: Target,
    ports: Option<(u16, u16)>,
}

struct Peer {
    team: Option<&'static str>,
    list: Vec<Rule>,
}

pub struct Model {
    rejects_by_default: bool,
    list: Vec<Rule>,
    peers: Vec<Peer>,
    policies: Vec<(Selector, Vec<Rule>)>,
}

/// The addresses of the peer `p<number>`.
pub fn addresses(number: usize) -> [IpAddr; 2] {
    let host = 2 + number as u8;
    [
        Ipv4Addr::new(10, 8, 0, host).into(),
        Ipv6Addr::new(0xfd00, 8, 0, 0, 0, 0, 0, host.into()).into(),
    ]
}

fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())]
}

impl Model {
    pub fn random(seed: u64, peers: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let list = |rng: &mut Rng, one_in: u8| {
            let count = if rng.u8(..one_in) == 0 { rng.usize(1..5) } else { 0 };
            (0..count).map(|_| Rule::random(rng, false)).collect()
        };
        let peer = |rng: &mut Rng| Peer {
            team: (rng.u8(..4) > 0).then(|| pick(rng, &TEAMS)),
            list: list(rng, 4),
        };
        let policy = |rng: &mut Rng| {
            (Selector::random(rng), (0..rng.usize(1..4)).map(|_| Rule::random(rng, true)).collect())
        };
        Self {
            rejects_by_default: rng.bool(),
            list: list(rng, 5),
            peers: (0..peers).map(|_| peer(rng)).collect(),
            policies: (0..rng.usize(1..6)).map(|_| policy(rng)).collect(),
        }
    }

    pub fn manifest(&self) -> String {
        let rules = |rules: &[Rule]| rules.iter().map(Rule::yaml).collect::<Vec<_>>().join(", ");
        let action = if self.rejects_by_default { "Reject" } else { "Accept" };
        let fields = format!(
            "dns: {RESOLVER}, defaultAction: {action}, egressNetworkPolicies: [{}]",
            rules(&self.list)
        );
        let peers = self.peers.iter().enumerate().map(|(number, Peer { team, list })| {
            let ([v4, v6], labels) = (addresses(number), team.map(|team| format!("team: {team}")));
            let fields = format!(
                "address: {v4}, addressV6: '{v6}', egressNetworkPolicies: [{}]",
                rules(list)
            );
            labelled_peer(&format!("p{number}"), &labels.unwrap_or_default(), &fields)
        });
        let policies = self.policies.iter().enumerate().map(|(number, (selector, own))| {
            manifest::policy(&format!("policy{number}"), &selector.yaml(), &rules(own))
        });
        let service = manifest::service("db", &SERVICE.to_string());
        site::network(&fields) + &service + &peers.chain(policies).collect::<String>()
    }

    /// Whether the peer may open a connection with this packet.
    pub fn may_open(&self, peer: usize, packet: Packet) -> bool {
        if is_always_allowed(packet) {
            return true;
        }
        if self.policy_matches(peer, packet, false) {
            return false;
        }
        let (list, otherwise) =
            (self.list_of(peer), self.list_of(peer).is_empty() && !self.rejects_by_default);
        match list.iter().find(|rule| self.matches(rule, packet)) {
            Some(first) => first.accepts,
            None => self.policy_matches(peer, packet, true) || otherwise,
        }
    }

    /// Whether the peer may send this packet as a reply. Only a list can stop one.
    pub fn may_reply(&self, peer: usize, packet: Packet) -> bool {
        let list = self.list_of(peer);
        let listed = list.iter().find(|rule| self.matches(rule, packet)).map(|first| first.accepts);
        list.is_empty()
            || is_always_allowed(packet)
            || listed.unwrap_or_else(|| self.policy_matches(peer, packet, true))
    }

    fn list_of(&self, peer: usize) -> &[Rule] {
        let own = &self.peers[peer].list;
        if own.is_empty() { &self.list } else { own }
    }

    fn policy_matches(&self, peer: usize, packet: Packet, accepts: bool) -> bool {
        let selecting =
            self.policies.iter().filter(|(selector, _)| selector.selects(&self.peers[peer]));
        selecting
            .flat_map(|(_, rules)| rules)
            .any(|rule| rule.accepts == accepts && self.matches(rule, packet))
    }

    fn matches(&self, rule: &Rule, Packet { to, protocol, port }: Packet) -> bool {
        let is_there = match rule.to {
            Target::Any => true,
            Target::Prefix(prefix) => prefix.contains(to),
            Target::Service => to == SERVICE,
            Target::Peers(selector) => (self.peers.iter().enumerate())
                .any(|(number, peer)| selector.selects(peer) && addresses(number).contains(&to)),
        };
        let has_ports = [Protocol::Tcp, Protocol::Udp].contains(&protocol);
        is_there
            && rule.protocol.is_none_or(|wanted| wanted == protocol)
            && rule.ports.is_none_or(|(first, last)| has_ports && (first..=last).contains(&port))
    }
}

fn is_always_allowed(Packet { to, protocol, port }: Packet) -> bool {
    to == RESOLVER && port == 53 && [Protocol::Tcp, Protocol::Udp].contains(&protocol)
        || to == site::ENDPOINT && protocol == Protocol::Icmp
}

impl Selector {
    fn random(rng: &mut Rng) -> Self {
        let team = pick(rng, &TEAMS);
        pick(
            rng,
            &[Self::All, Self::Team(team), Self::Team(team), Self::NotTeam(team), Self::HasTeam],
        )
    }

    fn selects(self, peer: &Peer) -> bool {
        match self {
            Self::All => true,
            Self::Team(team) => peer.team == Some(team),
            Self::NotTeam(team) => peer.team != Some(team),
            Self::HasTeam => peer.team.is_some(),
        }
    }

    fn yaml(self) -> String {
        match self {
            Self::All => String::new(),
            Self::Team(team) => format!("matchLabels: {{team: {team}}}"),
            Self::NotTeam(team) => {
                format!("matchExpressions: [{{key: team, operator: NotIn, values: [{team}]}}]")
            }
            Self::HasTeam => "matchExpressions: [{key: team, operator: Exists}]".to_owned(),
        }
    }
}

impl Rule {
    fn random(rng: &mut Rng, may_name_peers: bool) -> Self {
        let prefix = pick(rng, &PREFIXES).parse().map_or(Target::Any, Target::Prefix);
        let peers = if may_name_peers { Target::Peers(Selector::random(rng)) } else { prefix };
        let protocol = pick(
            rng,
            &[None, None, Some(Protocol::Tcp), Some(Protocol::Udp), Some(Protocol::Icmp)],
        );
        Self {
            accepts: rng.u8(..3) > 0,
            protocol,
            to: pick(rng, &[Target::Any, Target::Service, prefix, prefix, peers, peers]),
            ports: (protocol != Some(Protocol::Icmp) && rng.bool()).then(|| pick(rng, &PORTS)),
        }
    }

    fn yaml(&self) -> String {
        let target = match self.to {
            Target::Any => None,
            Target::Prefix(prefix) => Some(format!("ip: '{prefix}'")),
            Target::Service => Some("service: {name: db}".to_owned()),
            Target::Peers(selector) => Some(format!("peers: {{{}}}", selector.yaml())),
        };
        let ports = self.ports.map(|(first, last)| format!("port: {first}, endPort: {last}"));
        let to = target.into_iter().chain(ports).collect::<Vec<_>>().join(", ");
        let protocol =
            self.protocol.map(|one| format!(", protocol: {}", format!("{one:?}").to_uppercase()));
        let action = if self.accepts { "Accept" } else { "Reject" };
        format!("{{action: {action}{}, to: {{{to}}}}}", protocol.unwrap_or_default())
    }
}
