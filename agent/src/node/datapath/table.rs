//! A map that only the agent writes, with a copy in memory so that unchanged entries cost nothing.

use std::collections::HashMap;
use std::hash::Hash;

use anyhow::Result;
use aya::Pod;
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{self, MapData, MapError};

pub type HashTable<K, V> = Table<maps::HashMap<MapData, K, V>>;
/// Its keys are a prefix length and an address.
pub type PrefixTable<K, V> = Table<LpmTrie<MapData, K, V>>;

/// What aya's maps have in common without sharing a trait.
pub trait Store {
    type Key: Copy + Eq + Hash;
    type Value: Copy + PartialEq;

    fn read(&self) -> Result<HashMap<Self::Key, Self::Value>, MapError>;
    fn write(&mut self, key: Self::Key, value: Self::Value) -> Result<(), MapError>;
    fn erase(&mut self, key: Self::Key) -> Result<(), MapError>;
}

impl<K: Pod + Eq + Hash, V: Pod + PartialEq> Store for maps::HashMap<MapData, K, V> {
    type Key = K;
    type Value = V;

    fn read(&self) -> Result<HashMap<K, V>, MapError> {
        self.iter().collect()
    }

    fn write(&mut self, key: K, value: V) -> Result<(), MapError> {
        self.insert(key, value, 0)
    }

    fn erase(&mut self, key: K) -> Result<(), MapError> {
        self.remove(&key)
    }
}

impl<K: Pod + Eq + Hash, V: Pod + PartialEq> Store for LpmTrie<MapData, K, V> {
    type Key = (u32, K);
    type Value = V;

    fn read(&self) -> Result<HashMap<(u32, K), V>, MapError> {
        self.iter()
            .map(|entry| entry.map(|(key, value)| ((key.prefix_len(), key.data()), value)))
            .collect()
    }

    fn write(&mut self, (bits, data): (u32, K), value: V) -> Result<(), MapError> {
        self.insert(&Key::new(bits, data), value, 0)
    }

    fn erase(&mut self, (bits, data): (u32, K)) -> Result<(), MapError> {
        self.remove(&Key::new(bits, data))
    }
}

pub struct Table<M: Store> {
    map: M,
    entries: HashMap<M::Key, M::Value>,
}

impl<M: Store> Table<M> {
    pub fn adopt(map: M) -> Result<Self> {
        Ok(Self { entries: map.read()?, map })
    }

    pub fn get(&self, key: &M::Key) -> Option<&M::Value> {
        self.entries.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&M::Key, &M::Value)> {
        self.entries.iter()
    }

    pub fn set(&mut self, key: M::Key, value: M::Value) -> Result<(), MapError> {
        if self.entries.get(&key) != Some(&value) {
            self.map.write(key, value)?;
            self.entries.insert(key, value);
        }
        Ok(())
    }

    pub fn remove(&mut self, key: &M::Key) -> Result<()> {
        match self.map.erase(*key) {
            Err(MapError::SyscallError(error))
                if error.io_error.raw_os_error() == Some(libc::ENOENT) => {}
            result => result?,
        }
        self.entries.remove(key);
        Ok(())
    }

    /// Makes it hold `wanted`, and of the rest only what `keep` says. New entries come first.
    pub fn replace(
        &mut self,
        wanted: HashMap<M::Key, M::Value>,
        keep: impl Fn(&M::Key) -> bool,
    ) -> Result<()> {
        wanted.iter().try_for_each(|(key, value)| self.set(*key, *value))?;
        self.retain(|key, _| wanted.contains_key(key) || keep(key)).map(drop)
    }

    /// Returns how many entries it removed.
    pub fn retain(&mut self, keep: impl Fn(&M::Key, &M::Value) -> bool) -> Result<usize> {
        let unwanted: Vec<M::Key> =
            self.iter().filter(|(key, value)| !keep(key, value)).map(|(key, _)| *key).collect();
        unwanted.iter().try_for_each(|key| self.remove(key))?;
        Ok(unwanted.len())
    }
}
