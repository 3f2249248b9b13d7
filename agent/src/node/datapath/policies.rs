//! The map of compiled policies. A policy is written in full before a peer refers to it, and stays
//! until no peer does.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result};
use wgnode_abi::policy::{PolicyKey, UNRESTRICTED};
use wgnode_core::policy::PeerRules;

use super::pins::Pins;
use super::table::{PrefixTable, Table};

/// A compiled policy's first table, or why it could not be installed.
pub type Root = Result<u64, String>;

pub struct Policies {
    map: PrefixTable<PolicyKey, u64>,
    /// For each policy, its root table or the error, and whether a peer has asked for it since
    /// the last [`Self::prune`].
    installed: HashMap<PeerRules, (Root, bool)>,
    /// The roots at the last [`Self::prune`]. Cleared by a write, so that the next one is not skipped.
    in_use: BTreeSet<u64>,
}

impl Policies {
    pub fn open(pins: &Pins) -> Result<Self> {
        Ok(Self::new(Table::of_trie(pins.map("policy")?)?))
    }

    pub fn new(map: PrefixTable<PolicyKey, u64>) -> Self {
        Self { map, installed: HashMap::new(), in_use: BTreeSet::new() }
    }

    /// Returns the policy's root table, or the cause for which the peer must be blocked.
    pub fn install(&mut self, rules: PeerRules) -> Root {
        if rules.is_unrestricted() {
            return Ok(UNRESTRICTED);
        }
        if let Some((root, is_wanted)) = self.installed.get_mut(&rules) {
            *is_wanted = true;
            return root.clone();
        }
        let root = self.write(&rules).map_err(|error| format!("{}: {error:#}", rules.origin()));
        self.in_use.clear();
        self.installed.insert(rules, (root.clone(), true));
        root
    }

    fn write(&mut self, rules: &PeerRules) -> Result<u64> {
        let compiled = rules.compile()?;
        let mut added = Vec::new();
        for (bits, key, value) in compiled.entries {
            added.extend(self.map.get(&(bits, key)).is_none().then_some((bits, key)));
            if let Err(error) = self.map.set((bits, key), value) {
                // Roll back: a partial policy would take room that other peers' smaller ones could
                // use.
                added.iter().try_for_each(|key| self.map.remove(key))?;
                return Err(error).context("the node's policy map is full");
            }
        }
        Ok(compiled.root)
    }

    pub fn repair(&mut self) -> Result<usize> {
        self.map.repair()
    }

    /// Removes the tables that cannot be reached from `roots`.
    pub fn prune(&mut self, roots: BTreeSet<u64>) -> Result<()> {
        let changed = roots != self.in_use;
        self.installed.retain(|_, (root, is_wanted)| {
            std::mem::take(is_wanted) && root.as_ref().map_or(true, |root| roots.contains(root))
        });
        if !changed {
            return Ok(());
        }
        let table = |(_, key): &(u32, PolicyKey)| u64::from_ne_bytes(key.table);
        let named =
            self.map.iter().filter(|(key, _)| roots.contains(&table(key))).map(|(_, value)| value);
        let reachable: HashSet<u64> = named.chain(&roots).copied().collect();
        if self.map.retain(|key| reachable.contains(&table(key)))? > 0 {
            // Forget the failures, since a policy that did not fit may fit now.
            self.installed.retain(|_, (root, _)| root.is_ok());
        }
        self.in_use = roots;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use wgnode_core::policy::{Rule, compile_all};

    use super::*;
    use crate::node::datapath::store::memory::Memory;
    use crate::node::testing::prefix;

    fn accept(to: &str, port: u16) -> Vec<Rule> {
        vec![Rule { accept: true, to: Some(prefix(to)), protocol: None, ports: Some(port..=port) }]
    }

    fn only(list: &[Rule]) -> PeerRules {
        PeerRules { openings: vec![list.to_vec()], ..PeerRules::default() }
    }

    fn entries_of(rules: &[Rule]) -> HashMap<(u32, PolicyKey), u64> {
        let entries = compile_all(&[rules]).unwrap().entries.into_iter();
        entries.map(|(bits, key, value)| ((bits, key), value)).collect()
    }

    fn policies(capacity: usize) -> (Policies, Memory<(u32, PolicyKey), u64>) {
        let map = Memory::new(capacity);
        (Policies::new(Table::adopt(map.clone()).unwrap()), map)
    }

    #[test]
    fn peers_with_equal_rules_share_one_policy_and_a_peer_without_rules_needs_none() {
        let ((mut policies, map), rules) = (policies(100), accept("192.0.2.0/24", 80));
        assert_eq!((policies.install(PeerRules::default()), map.changes()), (Ok(UNRESTRICTED), 0));
        assert_eq!(policies.install(only(&rules)), policies.install(only(&rules)));
        assert_eq!((map.entries(), map.changes()), (entries_of(&rules), entries_of(&rules).len()));
    }

    #[test]
    fn pruning_keeps_a_table_of_ports_that_a_remaining_policy_shares() {
        let (mut policies, map) = policies(100);
        let (kept, dropped) = (accept("192.0.2.0/24", 80), accept("198.51.100.0/24", 80));
        let root = policies.install(only(&kept)).unwrap();
        policies.install(only(&dropped)).unwrap();
        policies.prune(BTreeSet::from([root])).unwrap();
        assert_eq!(map.entries(), entries_of(&kept));

        policies.install(only(&dropped)).unwrap();
        assert!(entries_of(&dropped).keys().all(|key| map.entries().contains_key(key)));
    }

    #[test]
    fn a_policy_that_does_not_fit_leaves_nothing_and_is_written_once_there_is_room() {
        let (first, second) = (accept("192.0.2.0/24", 80), accept("198.51.100.0/24", 443));
        let (mut policies, map) = policies(entries_of(&first).len() + 1);
        policies.install(only(&first)).unwrap();
        let error = policies.install(only(&second)).unwrap_err();
        assert!(error.contains("the node's policy map is full"), "{error}");
        assert_eq!(map.entries(), entries_of(&first));

        policies.prune(BTreeSet::from([UNRESTRICTED])).unwrap();
        policies.install(only(&second)).unwrap();
        assert_eq!(map.entries(), entries_of(&second));
    }
}
