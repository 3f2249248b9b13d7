//! The opened addresses as the rest of the process sees them.

use std::collections::HashSet;
use std::net::IpAddr;

use anyhow::{Context, Result};
use aya::maps::MapData;
use aya::maps::lpm_trie::LpmTrie;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast;
use wgnode_abi::SECOND;
use wgnode_api::ObjectId;
use wgnode_core::desired::{Member, Network};
use wgnode_core::keys::number;

use super::book::{Book, Holder, HostMap, Lookup};
use crate::node::datapath::clock::now;
use crate::node::datapath::pins::Pins;

/// Many clients keep an answer for a minute, whatever its TTL.
const LEAST_SECONDS: u32 = 60;
/// An address is opened for this much longer, so that repeated queries need not each write the map.
const SLACK: u64 = SECOND;
/// How many openings the replication may be behind. Its next snapshot has those that it misses.
const BACKLOG: usize = 1024;

pub struct OpenedAddresses {
    book: Mutex<Book>,
    /// Each new opening, with its network's device.
    changes: broadcast::Sender<(u32, Opening)>,
}

/// An opened address, in a form that holds on any gateway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    pub asker: u64,
    pub name: String,
    pub address: IpAddr,
    /// Negative once it has expired.
    pub seconds_left: i32,
    pub used_seconds_ago: Option<u32>,
}

impl OpenedAddresses {
    pub(in crate::node::datapath) fn open(pins: &Pins) -> Result<Self> {
        Self::adopt(pins.map::<LpmTrie<MapData, _, _>>("hosts")?)
    }

    pub(super) fn adopt(map: impl HostMap + 'static) -> Result<Self> {
        Ok(Self { book: Mutex::new(Book::adopt(map)?), changes: broadcast::channel(BACKLOG).0 })
    }

    /// Whose lookups open addresses for the peer.
    pub fn asker_for(network: &Network, member: &Member) -> u64 {
        match network.settings.peer_domain {
            Some(_) => network.id_of(member),
            None => Self::gateway_of(&network.id),
        }
    }

    /// The asker of the lookups that a gateway makes for a network.
    pub fn gateway_of(ObjectId { namespace, name }: &ObjectId) -> u64 {
        number(&[namespace.as_bytes(), b"/", name.as_bytes()])
    }

    /// Opens what the asker's rules say of `name`. Call it before the answer leaves.
    pub fn note_answer(
        &self,
        asker: u64,
        name: &str,
        addresses: impl Iterator<Item = (IpAddr, u32)>,
    ) -> Result<()> {
        let mut book = self.book.lock();
        let Some(device) = book.device_for(asker, name) else { return Ok(()) };
        for (address, ttl) in addresses {
            let seconds = ttl.max(LEAST_SECONDS);
            let until = now() + u64::from(seconds) * SECOND;
            if !book.is_open_until(asker, address, name, until) {
                let lookup = Lookup { name: name.to_owned(), expires_at: until + SLACK };
                book.open(asker, address, lookup.clone(), 0).context("the map of hosts is full")?;
                self.changes.send((device, Opening::of(asker, (address, lookup, 0)))).ok();
            }
        }
        Ok(())
    }

    /// The names that have led to `address`, each with whether new connections may still be opened.
    pub fn names(&self, asker: u64, address: IpAddr) -> Vec<(String, bool)> {
        let (book, now) = (self.book.lock(), now());
        let named = |lookup: &Lookup| (lookup.name.clone(), lookup.expires_at > now);
        book.lookups(asker, address).iter().map(named).collect()
    }

    pub fn subscribe(&self) -> broadcast::Receiver<(u32, Opening)> {
        self.changes.subscribe()
    }

    /// The openings of the network on `device`. It takes the lock anew for each asker.
    pub fn on_device(&self, device: u32) -> impl Iterator<Item = Opening> {
        let askers = self.book.lock().askers_on(device);
        askers.into_iter().flat_map(|asker| {
            let all = self.book.lock().all_of(asker);
            all.into_iter().map(move |one| Opening::of(asker, one))
        })
    }

    /// Takes another gateway's opening, as far as this one's rules for the network on `device` allow it.
    pub fn replicate(&self, device: u32, opening: Opening) -> Result<()> {
        let Opening { asker, name, address, seconds_left, used_seconds_ago } = opening;
        let (mut book, now) = (self.book.lock(), now());
        if book.device_for(asker, &name) != Some(device) {
            return Ok(());
        }
        let expires_at = now.saturating_add_signed(i64::from(seconds_left) * SECOND as i64);
        let used_at =
            used_seconds_ago.map(|ago| now.saturating_sub(u64::from(ago) * SECOND).max(1));
        book.open(asker, address, Lookup { name, expires_at }, used_at.unwrap_or(0))
    }

    pub(in crate::node::datapath) fn set_holder(&self, asker: u64, holder: Holder) -> Result<()> {
        self.book.lock().set_holder(asker, holder)
    }

    pub(in crate::node::datapath) fn remove_peer(&self, id: u64) -> Result<()> {
        self.book.lock().remove_asker(id)
    }

    pub(in crate::node::datapath) fn prune(&self, owners: &HashSet<u64>) -> Result<()> {
        self.book.lock().prune(owners, now())
    }

    #[cfg(test)]
    pub fn in_memory() -> Self {
        Self::adopt(crate::node::datapath::store::memory::Memory::new(1024)).unwrap()
    }
}

impl Opening {
    fn of(
        asker: u64,
        (address, Lookup { name, expires_at }, used_at): (IpAddr, Lookup, u64),
    ) -> Self {
        let since = |time: u64| (now() as i64 - time as i64) / SECOND as i64;
        let used_seconds_ago = (used_at != 0).then(|| since(used_at).max(0) as u32);
        Self { asker, name, address, seconds_left: -since(expires_at) as i32, used_seconds_ago }
    }
}
