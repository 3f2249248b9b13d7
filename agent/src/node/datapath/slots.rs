//! Gives each peer a place in the arrays, and writes its terms there.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use aya::maps::{Array, MapData};
use wgnode_abi::maps::PEERS;
use wgnode_abi::peer::PeerLimits;

use super::pins::Pins;
use super::syscall;

pub struct Slots {
    map: Array<MapData, PeerLimits>,
    /// By the peer's id.
    held: HashMap<u64, (u32, PeerLimits)>,
    taken: HashSet<u32>,
    /// Slots are given out in a circle, so that one is empty of old flows before it is used again.
    last: u32,
}

impl Slots {
    pub fn open(pins: &Pins, max_flows: u32) -> Result<Self> {
        let (mut map, mut held): (Array<MapData, PeerLimits>, _) =
            (pins.map("terms")?, HashMap::new());
        // A busy server on one of the NAT's ports must leave the table to the peers.
        map.set(0, PeerLimits { flows: (max_flows / 4).into(), ..PeerLimits::default() }, 0)?;
        syscall::for_each(&map, |slot, terms: PeerLimits| {
            held.extend((terms.id != 0).then_some((terms.id, (slot, terms))))
        })?;
        let taken: HashSet<u32> = held.values().map(|(slot, _)| *slot).collect();
        Ok(Self { last: taken.iter().copied().max().unwrap_or(0), map, held, taken })
    }

    /// Returns the peer's slot. A new stamp ends its leases.
    pub fn set(&mut self, terms: PeerLimits) -> Result<u32> {
        let slot = match self.held.get(&terms.id) {
            Some((slot, before)) if *before == terms => return Ok(*slot),
            Some((slot, _)) => *slot,
            None => {
                let mut circle = (self.last + 1..PEERS).chain(1..=self.last);
                self.last = circle
                    .find(|slot| !self.taken.contains(slot))
                    .context("every slot is taken")?;
                self.last
            }
        };
        self.map.set(slot, terms, 0)?;
        self.taken.insert(slot);
        self.held.insert(terms.id, (slot, terms));
        Ok(slot)
    }

    pub fn free(&mut self, id: u64) -> Result<()> {
        if let Some((slot, _)) = self.held.get(&id).copied() {
            self.map.set(slot, PeerLimits::default(), 0)?;
            self.held.remove(&id);
            self.taken.remove(&slot);
        }
        Ok(())
    }

    pub fn keep_only(&mut self, ids: &HashSet<u64>) -> Result<()> {
        let unused: Vec<u64> = self.held.keys().copied().filter(|id| !ids.contains(id)).collect();
        unused.into_iter().try_for_each(|id| self.free(id))
    }
}
