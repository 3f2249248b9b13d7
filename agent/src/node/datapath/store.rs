//! One interface to the kinds of BPF map that the agent writes. aya's share no trait, and tests put a
//! map in memory behind it.

use std::collections::HashMap;
use std::hash::Hash;

use anyhow::Result;
use aya::Pod;
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{self, MapData, MapError};
use wgnode_abi::peer::OtherPrefixes;

use super::syscall;

pub trait Store<K, V>: Send + Sync {
    fn read(&self) -> Result<HashMap<K, V>>;
    fn write(&mut self, key: K, value: V) -> Result<()>;
    /// Succeeds if the key is not there.
    fn erase(&mut self, key: K) -> Result<()>;
}

/// A key or a value of a map.
pub trait Plain: Pod + PartialEq + Send + Sync {}

impl<T: Pod + PartialEq + Send + Sync> Plain for T {}

impl<K: Plain + Eq + Hash, V: Plain> Store<K, V> for maps::HashMap<MapData, K, V> {
    fn read(&self) -> Result<HashMap<K, V>> {
        let mut entries = HashMap::new();
        syscall::for_each(self, |key, value| _ = entries.insert(key, value))?;
        Ok(entries)
    }

    fn write(&mut self, key: K, value: V) -> Result<()> {
        Ok(self.insert(key, value, 0)?)
    }

    fn erase(&mut self, key: K) -> Result<()> {
        ignore_missing(self.remove(&key))
    }
}

/// The key is a prefix length and the prefix's bits.
impl<K: Plain + Eq + Hash, V: Pod + Send + Sync> Store<(u32, K), V> for LpmTrie<MapData, K, V> {
    fn read(&self) -> Result<HashMap<(u32, K), V>> {
        let entries = self
            .iter()
            .map(|entry| entry.map(|(key, value)| ((key.prefix_len(), key.data()), value)));
        Ok(entries.collect::<Result<_, _>>()?)
    }

    fn write(&mut self, (bits, data): (u32, K), value: V) -> Result<()> {
        Ok(self.insert(&Key::new(bits, data), value, 0)?)
    }

    fn erase(&mut self, (bits, data): (u32, K)) -> Result<()> {
        ignore_missing(self.remove(&Key::new(bits, data)))
    }
}

/// An array of one element, which cannot be erased.
impl Store<u32, OtherPrefixes> for maps::Array<MapData, OtherPrefixes> {
    fn read(&self) -> Result<HashMap<u32, OtherPrefixes>> {
        Ok(HashMap::from([(0, self.get(&0, 0)?)]))
    }

    fn write(&mut self, key: u32, value: OtherPrefixes) -> Result<()> {
        Ok(self.set(key, value, 0)?)
    }

    fn erase(&mut self, _: u32) -> Result<()> {
        Ok(())
    }
}

fn ignore_missing(removal: Result<(), MapError>) -> Result<()> {
    match removal {
        Err(MapError::SyscallError(error))
            if error.io_error.raw_os_error() == Some(libc::ENOENT) =>
        {
            Ok(())
        }
        result => Ok(result?),
    }
}

#[cfg(test)]
pub mod memory {
    use std::sync::{Arc, Mutex};

    use super::*;

    /// A map in memory. Its clones share the entries, as the handles of a pinned map do.
    #[derive(Clone)]
    pub struct Memory<K, V> {
        /// The entries, and the number of writes and removals so far.
        state: Arc<Mutex<(HashMap<K, V>, usize)>>,
        capacity: usize,
    }

    impl<K: Clone, V: Clone> Memory<K, V> {
        pub fn new(capacity: usize) -> Self {
            Self { state: Arc::default(), capacity }
        }

        pub fn entries(&self) -> HashMap<K, V> {
            self.state.lock().unwrap().0.clone()
        }

        pub fn entry(&self, key: &K) -> Option<V>
        where
            K: Eq + Hash,
        {
            self.state.lock().unwrap().0.get(key).cloned()
        }

        pub fn changes(&self) -> usize {
            self.state.lock().unwrap().1
        }
    }

    impl<K: Clone + Eq + Hash + Send, V: Clone + Send> Store<K, V> for Memory<K, V> {
        fn read(&self) -> Result<HashMap<K, V>> {
            Ok(self.entries())
        }

        fn write(&mut self, key: K, value: V) -> Result<()> {
            let (entries, changes) = &mut *self.state.lock().unwrap();
            anyhow::ensure!(entries.len() < self.capacity || entries.contains_key(&key), "E2BIG");
            entries.insert(key, value);
            *changes += 1;
            Ok(())
        }

        fn erase(&mut self, key: K) -> Result<()> {
            let (entries, changes) = &mut *self.state.lock().unwrap();
            entries.remove(&key);
            *changes += 1;
            Ok(())
        }
    }
}
