//! What each peer may reach, and who gains and who loses what between two such states.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use wgnode_api::ObjectId;
use wgnode_core::policy::{PeerRules, Reach, Rule, gained};
use wgnode_core::pool::Family;

use crate::node::Desired;
use crate::text::list_some;

/// How many prefixes a line names as exceptions.
const MOST_EXCEPTIONS: usize = 4;

#[derive(Default, Serialize, Deserialize)]
pub struct Access {
    /// Lists of rules that must each accept a connection. Peers share them.
    rules: Vec<Vec<Vec<Rule>>>,
    /// For each of those, its rules by host name.
    #[serde(default)]
    hosts: Vec<BTreeSet<String>>,
    peers: BTreeMap<ObjectId, PeerAccess>,
    /// Whose each address is: a Service's or a peer's.
    names: BTreeMap<IpAddr, String>,
}

#[derive(Serialize, Deserialize)]
struct PeerAccess {
    /// An index in [`Access::rules`].
    rules: usize,
    has_ipv4: bool,
    has_ipv6: bool,
    /// Whether its network has a policy, or rejects by default.
    uses_policy: bool,
}

/// The peers that gain and lose the same.
#[derive(Debug, Serialize)]
pub struct AccessChange {
    pub peers: Vec<ObjectId>,
    pub gains: Vec<String>,
    pub loses: Vec<String>,
}

impl Access {
    pub fn of(desired: &Desired) -> Self {
        let mut access = Self::default();
        let mut holders: BTreeMap<IpAddr, Vec<String>> = BTreeMap::new();
        for network in &desired.networks {
            let (evaluator, mut indexes) = (network.evaluator(), HashMap::new());
            let uses_policy =
                network.settings.rejects_by_default || !network.settings.policies.all().is_empty();
            for member in network.members() {
                let index = indexes.entry(evaluator.profile(member.subject()));
                let rules = *index.or_insert_with_key(|profile| {
                    let PeerRules { openings, hosts, .. } = evaluator.rules(profile);
                    access.hosts.push(hosts.iter().flat_map(|hosts| hosts.describe()).collect());
                    access.rules.push(openings);
                    access.rules.len() - 1
                });
                let [has_ipv4, has_ipv6] = Family::ALL
                    .map(|family| member.addresses.iter().any(|own| Family::of(*own) == family));
                access.peers.insert(
                    network.id.sibling(&member.name),
                    PeerAccess { rules, has_ipv4, has_ipv6, uses_policy },
                );
                member
                    .addresses
                    .iter()
                    .for_each(|own| holders.entry(*own).or_default().push(member.name.clone()));
            }
            for (id, addresses) in network.services.iter() {
                access
                    .names
                    .extend(addresses.iter().map(|address| (*address, format!("Service {id}"))));
            }
        }
        // Networks that share a pool have different peers at one address.
        let unique = holders.into_iter().filter(|(_, names)| names.len() == 1);
        access.names.extend(unique.map(|(address, names)| (address, format!("peer {}", names[0]))));
        access
    }

    /// What a peer may reach, for its owner to read. So it names no other peer.
    pub fn reach(mut self, id: &ObjectId) -> Vec<String> {
        self.names.retain(|_, name| name.starts_with("Service "));
        let Some(peer) = self.peers.get(id) else { return Vec::new() };
        let all = gained(&[Vec::new()], &self.rules[peer.rules]);
        let usable =
            all.iter().filter(|one| if one.to.is_ipv4() { peer.has_ipv4 } else { peer.has_ipv6 });
        usable
            .map(|reach| self.describe(reach))
            .chain(self.hosts[peer.rules].iter().cloned())
            .collect()
    }

    /// Leaves out the networks that use no policy, since there the changed fields say it all.
    pub fn changes_to(&self, new: &Self) -> Vec<AccessChange> {
        let mut groups: BTreeMap<_, Vec<ObjectId>> = BTreeMap::new();
        for id in self.peers.keys().chain(new.peers.keys()).collect::<BTreeSet<_>>() {
            let both = [self.peers.get(id), new.peers.get(id)];
            let any = |holds: fn(&PeerAccess) -> bool| both.into_iter().flatten().any(holds);
            if any(|peer| peer.uses_policy) {
                let families = (any(|peer| peer.has_ipv4), any(|peer| peer.has_ipv6));
                groups
                    .entry((both.map(|peer| Some(peer?.rules)), families))
                    .or_default()
                    .push(id.clone());
            }
        }
        let mut changes: BTreeMap<_, Vec<ObjectId>> = BTreeMap::new();
        for (([old_index, new_index], (has_ipv4, has_ipv6)), peers) in groups {
            let nothing = vec![Vec::new()];
            let before = old_index.and_then(|index| self.rules.get(index)).unwrap_or(&nothing);
            let after = new_index.and_then(|index| new.rules.get(index)).unwrap_or(&nothing);
            let texts = |from, to, names: &Self| -> Vec<String> {
                let usable = |reach: &&Reach| if reach.to.is_ipv4() { has_ipv4 } else { has_ipv6 };
                gained(from, to).iter().filter(usable).map(|reach| names.describe(reach)).collect()
            };
            let hosts = |all: &Self, index: Option<usize>| {
                index.and_then(|index| all.hosts.get(index)).cloned().unwrap_or_default()
            };
            let (old_hosts, new_hosts) = (hosts(self, old_index), hosts(new, new_index));
            let mut change = (texts(before, after, new), texts(after, before, self));
            change.0.extend(&new_hosts - &old_hosts);
            change.1.extend(&old_hosts - &new_hosts);
            if change != Default::default() {
                changes.entry(change).or_default().extend(peers);
            }
        }
        let mut changes: Vec<_> = (changes.into_iter())
            .map(|((gains, loses), mut peers)| {
                peers.sort();
                AccessChange { peers, gains, loses }
            })
            .collect();
        changes.sort_by(|a, b| a.peers.cmp(&b.peers));
        changes
    }

    fn describe(&self, reach: &Reach) -> String {
        let name = |prefix: &IpNetwork| match self.names.get(&prefix.ip()) {
            _ if *prefix != prefix.ip().into() => prefix.to_string(),
            Some(name) => format!("{} ({name})", prefix.ip()),
            None => prefix.ip().to_string(),
        };
        let except: Vec<String> = reach.except.iter().map(name).collect();
        let text = format!("{} to {}", reach.traffic(), name(&reach.to));
        if except.is_empty() {
            text
        } else {
            format!("{text}, except {}", list_some(&except, MOST_EXCEPTIONS))
        }
    }
}
