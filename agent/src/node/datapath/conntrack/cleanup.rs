//! Deletes the conntrack entries of addresses that peers have released. Otherwise an entry that
//! kube-proxy translates would deliver the old peer's replies to the next holder of the address.
//!
//! Deleting takes a dump of the whole table, so it is deferred for some seconds, or until the
//! address is assigned again.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ipnetwork::IpNetwork;
use parking_lot::Mutex;
use wgnode_core::pool::{is_single_address, overlaps};

use super::client::Conntrack;

/// Shared by the gateway's task and the sweep's thread.
#[derive(Clone)]
pub struct ConntrackCleanup {
    pending: Arc<Mutex<Released>>,
    releases: Arc<AtomicU64>,
    delete: Arc<dyn Fn(&Released) + Send + Sync>,
}

impl ConntrackCleanup {
    pub fn new() -> Self {
        Self::with(|released| {
            let deleted = Conntrack::default().delete_from(|address| released.contains(address));
            if let Err(error) = deleted {
                tracing::warn!(
                    "cannot delete removed peers' conntrack entries, which stay until they \
                     expire: {error}"
                );
            }
        })
    }

    /// `delete` removes the entries of the addresses that it is given.
    pub fn with(delete: impl Fn(&Released) + Send + Sync + 'static) -> Self {
        Self { pending: Arc::default(), releases: Arc::default(), delete: Arc::new(delete) }
    }

    pub fn schedule(&self, prefix: IpNetwork) {
        self.pending.lock().insert(prefix);
        self.releases.fetch_add(1, Relaxed);
    }

    /// How many prefixes have ever been scheduled.
    pub fn releases(&self) -> u64 {
        self.releases.load(Relaxed)
    }

    /// Call this before `prefix` is assigned to a peer.
    pub fn flush_if_overlapping(&self, prefix: IpNetwork) {
        self.flush_if(|released| released.overlaps(prefix));
    }

    pub fn flush(&self) {
        self.flush_if(|released| !released.is_empty());
    }

    /// Holds the lock while it deletes, so that no address is assigned before its entries are gone.
    fn flush_if(&self, is_needed: impl FnOnce(&Released) -> bool) {
        let mut pending = self.pending.lock();
        if is_needed(&pending) {
            (self.delete)(&std::mem::take(&mut pending));
        }
    }
}

/// A set of addresses. Single ones are hashed, since thousands of peers may be removed at once.
#[derive(Default)]
pub struct Released {
    addresses: HashSet<IpAddr>,
    prefixes: Vec<IpNetwork>,
}

impl Released {
    pub fn contains(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address)
            || self.prefixes.iter().any(|prefix| prefix.contains(address))
    }

    fn insert(&mut self, prefix: IpNetwork) {
        match is_single_address(prefix) {
            true => _ = self.addresses.insert(prefix.ip()),
            false => self.prefixes.push(prefix),
        }
    }

    fn overlaps(&self, prefix: IpNetwork) -> bool {
        if is_single_address(prefix) {
            return self.contains(prefix.ip());
        }
        self.addresses.iter().any(|address| prefix.contains(*address))
            || self.prefixes.iter().any(|other| overlaps(*other, prefix))
    }

    fn is_empty(&self) -> bool {
        self.addresses.is_empty() && self.prefixes.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::node::testing::{ip, prefix};

    #[test]
    fn a_prefix_overlaps_released_addresses_and_prefixes_in_either_direction() {
        let mut released = Released::default();
        released.insert(prefix("10.8.0.2/32"));
        released.insert(prefix("172.16.5.0/24"));
        for text in
            ["10.8.0.2/32", "10.8.0.0/24", "172.16.5.9/32", "172.16.5.0/25", "172.16.0.0/16"]
        {
            assert!(released.overlaps(prefix(text)), "{text}");
        }
        for text in ["10.8.0.3/32", "10.8.1.0/24", "172.16.6.0/24", "::/0"] {
            assert!(!released.overlaps(prefix(text)), "{text}");
        }
    }

    #[test]
    fn one_dump_serves_all_released_addresses_and_none_is_made_without_need() {
        let (sender, dumps) = mpsc::channel();
        let cleanup = ConntrackCleanup::with(move |released| {
            sender.send(["10.8.0.2", "10.8.0.3"].map(|text| released.contains(ip(text)))).unwrap()
        });
        cleanup.flush();
        cleanup.schedule(prefix("10.8.0.2/32"));
        cleanup.schedule(prefix("10.8.0.3/32"));
        cleanup.flush_if_overlapping(prefix("10.8.0.4/32"));
        assert_eq!(dumps.try_iter().count(), 0);

        cleanup.flush_if_overlapping(prefix("10.8.0.2/32"));
        assert!(dumps.try_iter().eq([[true, true]]));
        cleanup.schedule(prefix("10.8.0.3/32"));
        cleanup.flush();
        cleanup.flush();
        assert!(dumps.try_iter().eq([[false, true]]));
    }
}
