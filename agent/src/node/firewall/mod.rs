//! Notices a firewall that drops by default, as Docker's, ufw's and firewalld's do. wgnode changes no
//! rule of anyone's, so it names the fix.

mod legacy;
mod nftables;

use wgnode_abi::Counter;
use wgnode_core::pool::{Family, Pool};

use super::datapath::Maps;

/// The start of our devices' names, which a rule that lets them through holds.
const OUR_DEVICES: &[u8] = b"wgn";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    Input = 1,
    Forward = 2,
}

/// A chain that ends in a drop, in a table with no rule that looks like an exception for us.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocker {
    /// `None` for both.
    pub family: Option<Family>,
    pub table: String,
    pub chain: String,
    pub is_legacy: bool,
}

impl Blocker {
    pub fn covers(&self, family: Family) -> bool {
        self.family.is_none_or(|own| own == family)
    }

    /// The program that owns the chain, if that is not `nft`.
    fn iptables(&self) -> Option<String> {
        let is_theirs =
            self.table == "filter" && ["INPUT", "FORWARD"].contains(&self.chain.as_str());
        let version = if self.family.filter(|_| is_theirs)? == Family::V6 { "6" } else { "" };
        Some(format!("ip{version}tables{}", if self.is_legacy { "-legacy" } else { "" }))
    }

    fn nft(&self, rule: &str) -> String {
        let family =
            self.family.map_or("inet", |family| if family == Family::V6 { "ip6" } else { "ip" });
        format!("nft insert rule {family} {} {} {rule} accept", self.table, self.chain)
    }

    pub fn forwarding_cause(&self) -> String {
        format!("the firewall's chain {} in table {} drops peers' packets", self.chain, self.table)
    }

    pub fn forwarding_fix(&self) -> String {
        match self.iptables() {
            Some(tool) => format!(
                "{tool} -I FORWARD -i wgn+ -j ACCEPT; \
                 {tool} -I FORWARD -o wgn+ -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
            ),
            None => [r#"iifname '"wgn*"'"#, r#"oifname '"wgn*"' ct state related,established"#]
                .map(|rule| self.nft(rule))
                .join("; "),
        }
    }

    pub fn port_fix(&self, port: u16) -> String {
        match self.iptables() {
            Some(tool) => format!("{tool} -I INPUT -p udp --dport {port} -j ACCEPT"),
            None => self.nft(&format!("udp dport {port}")),
        }
    }
}

/// Rules are not evaluated: one that holds any of `exceptions` is taken to let the packets through.
fn blockers(hook: Hook, exceptions: &[&[u8]]) -> Vec<Blocker> {
    let is_exception = |rules: &[u8]| {
        exceptions.iter().any(|text| rules.windows(text.len()).any(|part| part == *text))
    };
    let legacy =
        Family::ALL.into_iter().filter_map(|family| legacy::blocker(family, hook, &is_exception));
    legacy.chain(nftables::blockers(hook, &is_exception)).collect()
}

pub fn forwarding_blockers() -> Vec<Blocker> {
    blockers(Hook::Forward, &[OUR_DEVICES])
}

/// nftables holds a port in network order, and iptables' matches in the host's.
pub fn port_blockers(port: u16) -> Vec<Blocker> {
    blockers(Hook::Input, &[&port.to_be_bytes(), &port.to_ne_bytes()])
}

/// Follows the forwarding chains.
#[derive(Default)]
pub struct Watch {
    found: Vec<Blocker>,
    /// What the chains were read at, so that a node's thousands of them are not read for nothing.
    generation: Option<Vec<u8>>,
    /// How many flows had been opened when they were found, and whether more have been since.
    opened: u64,
    is_disproved: bool,
}

impl Watch {
    pub fn look(&mut self, maps: &Maps) {
        let generation = Some(nftables::generation());
        let opened = maps.count(Counter::Opened);
        if generation != self.generation || Family::ALL.into_iter().any(legacy::is_in_use) {
            let found = forwarding_blockers();
            if found != self.found {
                (self.found, self.opened) = (found, opened);
            }
            self.generation = generation;
        }
        // A new flow has got through, so some rule that names no device of ours lets it.
        self.is_disproved = opened > self.opened;
    }

    pub fn blockers(&self) -> &[Blocker] {
        if self.is_disproved { &[] } else { &self.found }
    }

    pub fn warning(&self, pools: &[Pool]) -> Option<String> {
        let matters = |blocker: &&Blocker| pools.iter().any(|pool| blocker.covers(pool.family()));
        let blocker = self.blockers().iter().find(matters)?;
        Some(format!(
            "{}; allow them with: {}",
            blocker.forwarding_cause(),
            blocker.forwarding_fix()
        ))
    }
}
