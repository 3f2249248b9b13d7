//! The map of compiled policies. A policy is whole before a peer refers to it, and stays until none does.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result};
use wgnode_abi::policy::{PolicyKey, UNRESTRICTED};
use wgnode_core::policy::{Rule, compile};

use super::pins::Pins;
use super::table::{PrefixTable, Table};

pub struct Policies {
    map: PrefixTable<PolicyKey, u64>,
    /// The first table of each policy that was asked for, and whether it was asked for again.
    installed: HashMap<Vec<Rule>, (Result<u64, String>, bool)>,
    in_use: BTreeSet<u64>,
}

impl Policies {
    pub fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            map: Table::adopt(pins.map("policy")?)?,
            installed: HashMap::new(),
            in_use: BTreeSet::new(),
        })
    }

    /// Returns the policy's first table, or why the peer must get no traffic.
    pub fn install(&mut self, rules: Option<Vec<Rule>>) -> Result<u64, String> {
        let Some(rules) = rules else { return Ok(UNRESTRICTED) };
        if let Some((root, is_wanted)) = self.installed.get_mut(&rules) {
            *is_wanted = true;
            return root.clone();
        }
        let root =
            self.write(&rules).map_err(|error| format!("spec.egressNetworkPolicies: {error:#}"));
        self.in_use.clear();
        self.installed.insert(rules, (root.clone(), true));
        root
    }

    fn write(&mut self, rules: &[Rule]) -> Result<u64> {
        let compiled = compile(rules)?;
        let mut added = Vec::new();
        for (bits, key, value) in compiled.entries {
            added.extend(self.map.get(&(bits, key)).is_none().then_some((bits, key)));
            if let Err(error) = self.map.set((bits, key), value) {
                // Half a policy would take the room of others' smaller ones.
                added.iter().try_for_each(|key| self.map.remove(key))?;
                return Err(error).context("the node's policy map is full");
            }
        }
        Ok(compiled.root)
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
        if self.map.retain(|key, _| reachable.contains(&table(key)))? > 0 {
            // There may be room now for a policy that found none.
            self.installed.retain(|_, (root, _)| root.is_ok());
        }
        self.in_use = roots;
        Ok(())
    }
}
