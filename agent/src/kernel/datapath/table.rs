//! A hash map that only the agent writes, with a copy in memory so that unchanged entries cost nothing.

use std::collections::HashMap;
use std::hash::Hash;

use anyhow::Result;
use aya::Pod;
use aya::maps::{MapData, MapError};

pub struct Table<K, V> {
    map: aya::maps::HashMap<MapData, K, V>,
    entries: HashMap<K, V>,
}

impl<K: Pod + Eq + Hash, V: Pod + PartialEq> Table<K, V> {
    pub fn adopt(map: aya::maps::HashMap<MapData, K, V>) -> Result<Self> {
        Ok(Self { entries: map.iter().collect::<Result<_, _>>()?, map })
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.values()
    }

    pub fn set(&mut self, key: K, value: V) -> Result<(), MapError> {
        if self.entries.get(&key) != Some(&value) {
            self.map.insert(key, value, 0)?;
            self.entries.insert(key, value);
        }
        Ok(())
    }

    pub fn retain(&mut self, keep: impl Fn(&K, &V) -> bool) -> Result<()> {
        let unwanted = self.entries.iter().filter(|(key, value)| !keep(key, value));
        for key in unwanted.map(|(key, _)| *key).collect::<Vec<K>>() {
            unless_gone(self.map.remove(&key))?;
            self.entries.remove(&key);
        }
        Ok(())
    }
}

/// An entry that is gone already needs no removing.
pub fn unless_gone(removal: Result<(), MapError>) -> Result<(), MapError> {
    match removal {
        Err(MapError::SyscallError(error))
            if error.io_error.raw_os_error() == Some(libc::ENOENT) =>
        {
            Ok(())
        }
        result => result,
    }
}
