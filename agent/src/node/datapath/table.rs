//! A map that only the agent writes, with a copy in memory so that an unchanged entry costs no system
//! call.

use std::collections::HashMap;
use std::hash::Hash;

use anyhow::Result;
use aya::maps::lpm_trie::LpmTrie;
use aya::maps::{self, MapData};

use super::store::{Plain, Store};

pub struct Table<K, V> {
    map: Box<dyn Store<K, V>>,
    entries: HashMap<K, V>,
    changes: u64,
}

/// Its keys are a prefix length and the prefix's bits.
pub type PrefixTable<K, V> = Table<(u32, K), V>;

impl<K: Plain + Eq + Hash, V: Plain> Table<K, V> {
    pub fn of_hash_map(map: maps::HashMap<MapData, K, V>) -> Result<Self> {
        Self::adopt(map)
    }
}

impl<K: Plain + Eq + Hash, V: Plain> PrefixTable<K, V> {
    pub fn of_trie(map: LpmTrie<MapData, K, V>) -> Result<Self> {
        Self::adopt(map)
    }
}

impl<K: Copy + Eq + Hash, V: Copy + PartialEq> Table<K, V> {
    /// Starts from the entries that the map has, which an earlier process may have written.
    pub fn adopt(map: impl Store<K, V> + 'static) -> Result<Self> {
        Ok(Self { entries: map.read()?, map: Box::new(map), changes: 0 })
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        self.entries.iter()
    }

    /// How many entries have been set to a new value or removed.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    pub fn set(&mut self, key: K, value: V) -> Result<()> {
        if self.entries.get(&key) != Some(&value) {
            self.map.write(key, value)?;
            self.entries.insert(key, value);
            self.changes += 1;
        }
        Ok(())
    }

    pub fn remove(&mut self, key: &K) -> Result<()> {
        self.map.erase(*key)?;
        self.entries.remove(key);
        self.changes += 1;
        Ok(())
    }

    /// Writes `wanted`, and then removes every other entry. In that order
    /// no packet finds neither the old entry nor the new one.
    pub fn replace(&mut self, wanted: HashMap<K, V>) -> Result<()> {
        wanted.iter().try_for_each(|(key, value)| self.set(*key, *value))?;
        self.retain(|key| wanted.contains_key(key)).map(drop)
    }

    /// Reads the map back, and undoes what someone else has changed. Returns how many entries that were.
    pub fn repair(&mut self) -> Result<usize> {
        let (mut found, mut repaired) = (self.map.read()?, 0);
        let mut foreign = found.keys().filter(|key| !self.entries.contains_key(key));
        foreign.try_for_each(|key| self.map.erase(*key))?;
        for (key, value) in &self.entries {
            if found.remove(key) != Some(*value) {
                self.map.write(*key, *value)?;
                repaired += 1;
            }
        }
        Ok(repaired + found.len())
    }

    /// Returns how many entries it removed.
    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) -> Result<usize> {
        let unwanted: Vec<K> = self.entries.keys().filter(|key| !keep(key)).copied().collect();
        unwanted.iter().try_for_each(|key| self.remove(key))?;
        Ok(unwanted.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::datapath::store::memory::Memory;

    #[test]
    fn a_new_process_writes_only_what_differs_from_the_adopted_map() {
        let map = Memory::new(10);
        let first = HashMap::from([(1, 'a'), (2, 'b'), (3, 'c'), (4, 'd')]);
        Table::adopt(map.clone()).unwrap().replace(first).unwrap();
        let second = HashMap::from([(1, 'a'), (2, 'x')]);
        Table::adopt(map.clone()).unwrap().replace(second).unwrap();
        assert_eq!(map.entries(), HashMap::from([(1, 'a'), (2, 'x')]));
        assert_eq!(map.changes(), 4 + 3);
    }

    #[test]
    fn entries_that_someone_else_has_removed_changed_or_added_are_repaired() {
        let (mut map, wanted) = (Memory::new(10), HashMap::from([(1, 'a'), (2, 'b'), (3, 'c')]));
        let mut table = Table::adopt(map.clone()).unwrap();
        table.replace(wanted.clone()).unwrap();
        map.erase(1).and(map.write(2, 'x')).and(map.write(4, 'd')).unwrap();
        assert_eq!([(); 2].map(|()| table.repair().unwrap()), [3, 0]);
        assert_eq!(map.entries(), wanted);
    }

    #[test]
    fn a_write_that_failed_is_tried_again() {
        let map = Memory::new(1);
        let mut table = Table::adopt(map.clone()).unwrap();
        table.set(1, 'a').unwrap();
        assert!(table.set(2, 'b').is_err() && table.get(&2).is_none());
        table.remove(&1).and_then(|()| table.set(2, 'b')).unwrap();
        assert_eq!(map.entries(), HashMap::from([(2, 'b')]));
    }
}
