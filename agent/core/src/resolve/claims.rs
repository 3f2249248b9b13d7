//! Tracks which peer holds each public key and address, and allocates free addresses.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::net::IpAddr;

use crate::pool::Pool;

/// Maps each key or address to its one holder, given as an index into the input's peers.
pub(super) struct Claims<T>(HashMap<T, usize>);

impl<T: Eq + Hash> Claims<T> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// Gives `item` to `peer`, or returns the peer that already holds it.
    pub fn claim(&mut self, item: T, peer: usize) -> Result<(), usize> {
        match self.0.entry(item) {
            Entry::Occupied(holder) if *holder.get() != peer => Err(*holder.get()),
            entry => {
                entry.or_insert(peer);
                Ok(())
            }
        }
    }

    pub fn holder(&self, item: &T) -> Option<usize> {
        self.0.get(item).copied()
    }
}

/// Hands out a pool's addresses, lowest first, in one pass however many peers ask.
pub(super) struct Allocator<'a> {
    pub pool: Pool,
    free: Box<dyn Iterator<Item = IpAddr> + 'a>,
}

impl<'a> Allocator<'a> {
    pub fn new(pool: Pool, gateway: IpAddr, in_use: &'a HashSet<IpAddr>) -> Self {
        Self {
            pool,
            free: Box::new(pool.hosts_beside(gateway).filter(|host| !in_use.contains(host))),
        }
    }

    pub fn take(&mut self) -> Option<IpAddr> {
        self.free.next()
    }
}
