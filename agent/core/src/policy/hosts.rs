//! Rules by host name, and the ports that they open at an address which a name has led to.

use std::fmt;
use std::net::IpAddr;

use wgnode_abi::protocol;
use wgnode_api::ObjectId;

use super::compile::blocks;
use super::destinations::classes;
use super::difference::gained;
use super::rules::{Protocol, Rule};
use crate::{fields, keys};

/// A name, or with `*.` before it every name below it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPattern(String);

impl HostPattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (wildcard, name) = text.strip_prefix("*.").map_or(("", text), |name| ("*.", name));
        let name = fields::domain(name)
            .map_err(|_| fields::is_not(text, "a DNS name, or *. and a domain"))?;
        Ok(Self(format!("{wildcard}{name}")))
    }

    pub fn is_wildcard(&self) -> bool {
        self.0.starts_with('*')
    }

    /// `name` is in lower case and has no last dot. One with an escape matches nothing, since an
    /// escaped dot is part of a label.
    pub fn matches(&self, name: &str) -> bool {
        match self.0.strip_prefix('*') {
            Some(suffix) => name.ends_with(suffix) && !name.contains('\\'),
            None => name == self.0,
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One peer's rules by name, with the rules that come before them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostRules {
    network: ObjectId,
    rules: Vec<(HostPattern, Rule)>,
    earlier: Vec<Vec<Rule>>,
}

/// An aligned block of one protocol's ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenPorts {
    /// ICMPv6 has ICMP's number.
    pub protocol: u8,
    pub first: u16,
    /// How many leading bits the ports share.
    pub bits: u32,
    /// The index of the name that opens them.
    pub name: usize,
}

impl HostRules {
    pub(super) fn new(
        network: &ObjectId,
        rules: Vec<(HostPattern, Rule)>,
        earlier: &[Vec<Rule>],
    ) -> Self {
        Self { network: network.clone(), rules, earlier: earlier.to_vec() }
    }

    pub fn rules(&self) -> &[(HostPattern, Rule)] {
        &self.rules
    }

    /// Each rule, as in "TCP 443 to git.example.internal".
    pub fn describe(&self) -> impl Iterator<Item = String> {
        self.rules.iter().flat_map(|(pattern, rule)| {
            let anywhere = [vec![Rule { to: None, ..rule.clone() }]];
            let bound = rule.to.map(|prefix| format!(" within {prefix}")).unwrap_or_default();
            let reach = gained(&[Vec::new()], &anywhere).into_iter().next();
            reach.map(|reach| format!("{} to {pattern}{bound}", reach.traffic()))
        })
    }

    pub fn names(&self, name: &str) -> bool {
        self.rules.iter().any(|(pattern, _)| pattern.matches(name))
    }

    /// It makes the compiled policy's id depend on these rules, and on their network.
    pub(super) fn digest(&self) -> u64 {
        keys::number(&[format!("{self:?}").as_bytes()])
    }

    /// What is open at `address` if all the `names` lead there. No two blocks overlap: each goes to
    /// the first name that opens it.
    pub fn open_ports(&self, address: IpAddr, names: &[&str]) -> Vec<OpenPorts> {
        let applies = |rule: &&Rule| rule.to.is_none_or(|prefix| prefix.contains(address));
        let of_name = |name: &&str| -> Vec<Rule> {
            let matching = self.rules.iter().filter(|(pattern, _)| pattern.matches(name));
            matching.map(|(_, rule)| rule).filter(applies).cloned().collect()
        };
        let earlier =
            self.earlier.iter().map(|list| list.iter().filter(applies).cloned().collect());
        let lists: Vec<Vec<Rule>> = names.iter().map(of_name).chain(earlier).collect();
        let (named, earlier) = lists.split_at(names.len());

        let mut open = Vec::new();
        for (protocol, ports) in classes(&lists) {
            let number = match protocol {
                Some(Protocol::Tcp) => protocol::TCP,
                Some(Protocol::Udp) => protocol::UDP,
                Some(Protocol::Icmp) => protocol::ICMP,
                None => continue,
            };
            let (first, last) = ports.map_or((0, u16::MAX), |ports| ports.into_inner());
            let matches = |rule: &&Rule| rule.matches(address, protocol, first);
            let rejects =
                |list: &Vec<Rule>| list.iter().find(matches).is_some_and(|one| !one.accept);
            let name = named.iter().position(|rules| rules.iter().any(|rule| matches(&rule)));
            if let Some(name) = name.filter(|_| !earlier.iter().any(rejects)) {
                let all = blocks(first.into(), u32::from(last) + 1);
                open.extend(all.map(|(first, bits)| OpenPorts {
                    protocol: number,
                    first,
                    bits,
                    name,
                }));
            }
        }
        open
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_matches_the_names_below_its_domain_and_no_other() {
        let pattern = HostPattern::parse("*.Example.Internal.").unwrap();
        for name in ["git.example.internal", "a.b.example.internal"] {
            assert!(pattern.matches(name), "{name}");
        }
        for name in ["example.internal", "badexample.internal", r"bad\.example.internal"] {
            assert!(!pattern.matches(name), "{name}");
        }
        let exact = HostPattern::parse("git.example.internal").unwrap();
        assert!(exact.matches("git.example.internal") && !exact.matches("x.git.example.internal"));
        for bad in ["", "*", "*.", "git.*.internal", "*git.internal", "10.0.0.1", "a..b", "a b"] {
            assert!(HostPattern::parse(bad).is_err(), "{bad}");
        }
    }
}
