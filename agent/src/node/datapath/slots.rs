//! Assigns each peer a slot, its index in the arrays of limits and meters, and writes its limits.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use aya::maps::{Array, MapData};
use wgnode_abi::maps::PEERS;
use wgnode_abi::peer::PeerLimits;

use super::pins::Pins;
use super::store::Store;
use super::syscall;

const NODE_SLOT: u32 = 0;

pub struct Slots {
    map: Box<dyn Store<u32, PeerLimits>>,
    /// Each peer's slot and limits, by its id.
    held: HashMap<u64, (u32, PeerLimits)>,
    taken: HashSet<u32>,
    /// The slot that was assigned last.
    last: u32,
}

impl Slots {
    pub fn open(pins: &Pins, max_flows: u32) -> Result<Self> {
        // The limits map is pinned under the name "terms".
        Self::adopt(pins.map::<Array<MapData, PeerLimits>>("terms")?, max_flows)
    }

    pub fn adopt(mut map: impl Store<u32, PeerLimits> + 'static, max_flows: u32) -> Result<Self> {
        // The node's own flows get a quarter of the table, so that a busy server on one of the NAT's
        // ports leaves the rest to the peers.
        map.write(
            NODE_SLOT,
            PeerLimits { flows: (max_flows / 4).into(), ..PeerLimits::default() },
        )?;
        let peers = map.read()?.into_iter().filter(|(slot, _)| *slot != NODE_SLOT);
        let held: HashMap<_, _> = peers.map(|(slot, limits)| (limits.id, (slot, limits))).collect();
        let taken: HashSet<u32> = held.values().map(|(slot, _)| *slot).collect();
        let last = taken.iter().copied().max().unwrap_or(NODE_SLOT);
        Ok(Self { map: Box::new(map), held, taken, last })
    }

    /// Writes the peer's limits, and returns its slot. A new config hash invalidates its offloads.
    pub fn set(&mut self, limits: PeerLimits) -> Result<u32> {
        let slot = match self.held.get(&limits.id) {
            Some((slot, before)) if *before == limits => return Ok(*slot),
            Some((slot, _)) => *slot,
            None => {
                self.last = next_free(self.last, &self.taken)
                    .with_context(|| format!("a node serves at most {} peers", PEERS - 1))?;
                self.last
            }
        };
        self.map.write(slot, limits)?;
        self.taken.insert(slot);
        self.held.insert(limits.id, (slot, limits));
        Ok(slot)
    }

    pub fn free(&mut self, id: u64) -> Result<()> {
        if let Some((slot, _)) = self.held.get(&id).copied() {
            self.map.erase(slot)?;
            self.held.remove(&id);
            self.taken.remove(&slot);
        }
        Ok(())
    }

    /// Writes the limits again that someone else has changed. Returns how many that were.
    pub fn repair(&mut self) -> Result<usize> {
        let found = self.map.read()?;
        let mut changed =
            self.held.values().filter(|(slot, limits)| found.get(slot) != Some(limits));
        changed
            .try_fold(0, |count, (slot, limits)| self.map.write(*slot, *limits).map(|()| count + 1))
    }

    pub fn keep_only(&mut self, ids: &HashSet<u64>) -> Result<()> {
        let unused: Vec<u64> = self.held.keys().copied().filter(|id| !ids.contains(id)).collect();
        unused.into_iter().try_for_each(|id| self.free(id))
    }
}

/// Slots are assigned round-robin, so that the sweep has removed a freed slot's flows before they
/// could count against another peer's quota.
fn next_free(last: u32, taken: &HashSet<u32>) -> Option<u32> {
    (last + 1..PEERS).chain(1..=last).find(|slot| !taken.contains(slot))
}

/// An array has an element for every slot. A free slot's is all zeros.
impl Store<u32, PeerLimits> for Array<MapData, PeerLimits> {
    fn read(&self) -> Result<HashMap<u32, PeerLimits>> {
        let mut used = HashMap::new();
        syscall::for_each(self, |slot, limits: PeerLimits| {
            used.extend((limits.id != 0).then_some((slot, limits)))
        })?;
        Ok(used)
    }

    fn write(&mut self, slot: u32, limits: PeerLimits) -> Result<()> {
        Ok(self.set(slot, limits, 0)?)
    }

    fn erase(&mut self, slot: u32) -> Result<()> {
        self.write(slot, PeerLimits::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::datapath::store::memory::Memory;

    fn peer(id: u64) -> PeerLimits {
        PeerLimits { id, config_hash: 1, ..PeerLimits::default() }
    }

    #[test]
    fn the_nodes_own_flows_get_a_quarter_of_the_table() {
        let map = Memory::new(10);
        Slots::adopt(map.clone(), 64).unwrap().keep_only(&HashSet::new()).unwrap();
        assert_eq!(map.entries()[&NODE_SLOT].flows, 16);
    }

    #[test]
    fn a_peer_keeps_its_slot_over_a_restart_and_a_change_of_limits() {
        let map = Memory::new(10);
        let mut slots = Slots::adopt(map.clone(), 64).unwrap();
        assert_eq!([11, 13].map(|id| slots.set(peer(id)).unwrap()), [1, 2]);

        let mut slots = Slots::adopt(map.clone(), 64).unwrap();
        let changes = map.changes();
        assert_eq!((slots.set(peer(13)).unwrap(), map.changes()), (2, changes));
        assert_eq!(slots.set(PeerLimits { flows: 9, ..peer(11) }).unwrap(), 1);
        assert_eq!((map.entries()[&1].flows, slots.set(peer(15)).unwrap()), (9, 3));
    }

    #[test]
    fn a_freed_slot_is_cleared_and_not_reused_at_once() {
        let map = Memory::new(10);
        let mut slots = Slots::adopt(map.clone(), 64).unwrap();
        assert_eq!([11, 13].map(|id| slots.set(peer(id)).unwrap()), [1, 2]);
        slots.keep_only(&HashSet::from([13])).unwrap();
        assert!(!map.entries().contains_key(&1));
        assert_eq!(slots.set(peer(15)).unwrap(), 3);
    }

    #[test]
    fn the_search_wraps_around_past_the_nodes_slot_until_all_are_taken() {
        assert_eq!(next_free(PEERS - 1, &HashSet::from([1])), Some(2));
        let mut taken: HashSet<u32> = (1..PEERS).collect();
        assert_eq!(next_free(7, &taken), None);
        taken.remove(&7);
        assert_eq!(next_free(7, &taken), Some(7));
    }
}
