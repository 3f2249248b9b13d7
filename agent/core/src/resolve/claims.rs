//! Who gets a key or an address that several peers want: the holder, and else the older peer.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::net::IpAddr;

use crate::pool::Pool;

/// Things that one peer at most may have. Peers are known by their place in the input.
pub(super) struct Claims<T>(HashMap<T, usize>);

impl<T: Eq + Hash> Claims<T> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// Gives `thing` to `peer`, or names the peer that has it.
    pub fn claim(&mut self, thing: T, peer: usize) -> Result<(), usize> {
        match self.0.entry(thing) {
            Entry::Occupied(holder) if *holder.get() != peer => Err(*holder.get()),
            entry => {
                entry.or_insert(peer);
                Ok(())
            }
        }
    }

    pub fn holder(&self, thing: &T) -> Option<usize> {
        self.0.get(thing).copied()
    }
}

/// Hands out a pool's addresses, lowest first, in one pass however many peers ask.
pub(super) struct Allocator<'a> {
    pub pool: Pool,
    free: Box<dyn Iterator<Item = IpAddr> + 'a>,
}

impl<'a> Allocator<'a> {
    pub fn new(pool: Pool, spoken_for: &'a HashSet<IpAddr>) -> Self {
        Self { pool, free: Box::new(pool.hosts().filter(|host| !spoken_for.contains(host))) }
    }

    pub fn take(&mut self) -> Option<IpAddr> {
        self.free.next()
    }
}
