//! Removes the conntrack entries of addresses that peers have given up. Through one that kube-proxy
//! translates, the next holder of the address would get the last one's replies.
//!
//! That takes a walk through all of conntrack, so it is put off until the next sweep or until the
//! address is given out again.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ipnetwork::IpNetwork;
use wgnode_core::pool::overlaps;

use super::conntrack::Conntrack;

#[derive(Clone, Default)]
pub struct Departures(Arc<Mutex<Pending>>);

#[derive(Default)]
struct Pending {
    addresses: HashSet<IpAddr>,
    prefixes: Vec<IpNetwork>,
}

impl Departures {
    pub fn add(&self, prefix: IpNetwork) {
        let mut pending = self.lock();
        match is_lone(prefix) {
            true => _ = pending.addresses.insert(prefix.ip()),
            false => pending.prefixes.push(prefix),
        }
    }

    /// Before `prefix` is given to a peer.
    pub fn make_way_for(&self, prefix: IpNetwork) {
        let mut pending = self.lock();
        let has_address = match is_lone(prefix) {
            true => pending.addresses.contains(&prefix.ip()),
            false => pending.addresses.iter().any(|address| prefix.contains(*address)),
        };
        if has_address || pending.prefixes.iter().any(|other| overlaps(*other, prefix)) {
            pending.purge();
        }
    }

    pub fn settle(&self) {
        self.lock().purge();
    }

    fn lock(&self) -> MutexGuard<'_, Pending> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pending {
    fn purge(&mut self) {
        let Self { addresses, prefixes } = std::mem::take(self);
        let has_left = |address: IpAddr| {
            addresses.contains(&address) || prefixes.iter().any(|prefix| prefix.contains(address))
        };
        if !(addresses.is_empty() && prefixes.is_empty())
            && let Err(error) = Conntrack::default().forget(has_left)
        {
            tracing::warn!(
                "the connections of removed peers stay in conntrack until they expire: {error}"
            );
        }
    }
}

fn is_lone(prefix: IpNetwork) -> bool {
    prefix == IpNetwork::from(prefix.ip())
}
