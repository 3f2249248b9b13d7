//! Removes flows that have expired or whose peer is gone, and frees their ports.

use std::time::Duration;

use anyhow::Result;
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{HashMap, MapData};
use wgnode_abi::flow::{Flow, NODE, Owner, Tuple};
use wgnode_abi::{Address, Peer, SECOND, V4, V6, maps};

use super::now;
use super::pins::Pins;

const INTERVAL: Duration = Duration::from_secs(5);
/// A port with no flow is left by a kill between two removals, so it is rarely worth a search.
const ROUNDS_BETWEEN_ORPHAN_SEARCHES: u32 = 60;
const ORPHAN_AGE_SECONDS: u32 = 5;

pub struct Sweeper(Tables<V4>, Tables<V6>);

impl Sweeper {
    pub fn open(pins: &Pins) -> Result<Self> {
        Ok(Self(Tables::open(pins)?, Tables::open(pins)?))
    }

    pub fn run(mut self) {
        for round in 0u32.. {
            std::thread::sleep(INTERVAL);
            self.0.expire();
            self.1.expire();
            if round % ROUNDS_BETWEEN_ORPHAN_SEARCHES == 0 {
                self.0.free_orphans();
                self.1.free_orphans();
            }
        }
    }
}

struct Tables<A: Address> {
    flows: HashMap<MapData, Tuple<A>, Flow<A>>,
    ports: HashMap<MapData, Tuple<A>, Owner<A>>,
    peers: HashMap<MapData, A, Peer<A>>,
    sites: LpmTrie<MapData, A, Peer<A>>,
}

impl<A: Address + aya::Pod> Tables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            flows: pins.hash_map::<A, _, _>("flows")?,
            ports: pins.hash_map::<A, _, _>("ports")?,
            peers: pins.hash_map::<A, _, _>("peers")?,
            sites: pins.sites()?,
        })
    }

    fn expire(&mut self) {
        let time = now();
        let is_over = |key: &Tuple<A>, flow: &Flow<A>, peer: Option<u64>| {
            flow.expires_at(key.protocol) < time || flow.peer != NODE && peer != Some(flow.peer)
        };
        let mut peers = std::collections::HashMap::new();
        let suspects: Vec<_> = walk(&self.flows)
            .filter(|(key, flow)| {
                is_over(
                    key,
                    flow,
                    *peers.entry(key.source).or_insert_with(|| self.peer_at(key.source)),
                )
            })
            .collect();
        for (key, _) in suspects {
            // The walk took a while, in which the flow may have woken or its peer have come.
            let Ok(flow) = self.flows.get(&key, 0) else { continue };
            // Whoever removes the flow removes its port, here as in the programs.
            if is_over(&key, &flow, self.peer_at(key.source)) && self.flows.remove(&key).is_ok() {
                self.ports.remove(&key.reply_to(flow.address, flow.port)).ok();
            }
        }
    }

    fn peer_at(&self, address: A) -> Option<u64> {
        let site = |_| self.sites.get(&Key::new(8 * size_of::<A>() as u32, address), 0);
        self.peers.get(&address, 0).or_else(site).ok().map(|peer| peer.id)
    }

    fn free_orphans(&mut self) {
        let seconds = (now() / SECOND) as u32;
        let is_orphan = |reply: &Tuple<A>, owner: &Owner<A>| {
            let flow = self.flows.get(&owner.flow(reply), 0);
            owner.taken_at + ORPHAN_AGE_SECONDS < seconds
                && !flow.is_ok_and(|flow| {
                    (flow.address, flow.port) == (reply.destination, reply.destination_port)
                })
        };
        let orphans: Vec<_> =
            walk(&self.ports).filter(|(reply, owner)| is_orphan(reply, owner)).collect();
        for (reply, owner) in orphans {
            if self.ports.get(&reply, 0).is_ok_and(|current| current == owner) {
                self.ports.remove(&reply).ok();
            }
        }
    }
}

/// The kernel starts a walk over when its last key has been removed, so a walk needs a bound.
fn walk<K: aya::Pod, V: aya::Pod>(map: &HashMap<MapData, K, V>) -> impl Iterator<Item = (K, V)> {
    map.iter().take(2 * maps::FLOWS as usize).flatten()
}
