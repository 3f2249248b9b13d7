//! The maps of peers and of uplinks, for one family.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use wgnode_abi::{Address, Peer, Uplink, maps};
use wgnode_core::desired::{Member, Network};
use wgnode_core::pool::Family;

use super::pins::Pins;
use super::table::Table;
use crate::kernel::topology::Topology;
use crate::kernel::uplinks::{takes_redirects, uplinks};

/// A peer whose policy is in place.
pub struct Entry<'a> {
    pub device: u32,
    pub network: &'a Network,
    pub member: &'a Member,
    pub policy: u64,
}

pub struct FamilyTables<A: Address> {
    peers: Table<A, Peer<A>>,
    uplinks: Table<u32, Uplink<A>>,
}

impl<A: Address + aya::Pod> FamilyTables<A> {
    pub fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            peers: Table::adopt(pins.hash_map::<A, _, _>("peers")?)?,
            uplinks: Table::adopt(pins.hash_map::<A, _, _>("uplinks")?)?,
        })
    }

    /// The policies that peers in the map refer to.
    pub fn policies(&self) -> impl Iterator<Item = u64> {
        self.peers.values().map(|peer| peer.policy)
    }

    pub fn apply(
        &mut self,
        topology: &Topology,
        entries: &[Entry<'_>],
        untouched: &BTreeSet<u32>,
        close: &mut dyn FnMut(u32, &str, String),
    ) -> Result<()> {
        let family = Family::of(A::default().ip());
        let fallback = topology.main_address(family);
        let wanted: HashMap<u32, Uplink<A>> = uplinks(topology)
            .filter_map(|link| {
                let address = A::from_ip(topology.source_on(link.index, family).or(fallback)?)?;
                Some((
                    link.index,
                    Uplink { address, takes_redirects: takes_redirects(link).into() },
                ))
            })
            .collect();
        self.uplinks.retain(|device, _| wanted.contains_key(device))?;
        for (device, uplink) in wanted {
            self.uplinks.set(device, uplink).context("entering an uplink")?;
        }

        let mut wanted: HashMap<A, &Entry<'_>> = entries
            .iter()
            .flat_map(|entry| entry.member.addresses.iter().map(move |address| (*address, entry)))
            .filter_map(|(address, entry)| Some((A::from_ip(address)?, entry)))
            .collect();
        let keep = |wanted: &HashMap<A, _>, address: &A, peer: &Peer<A>| {
            wanted.contains_key(address) || untouched.contains(&peer.device)
        };
        self.peers.retain(|address, peer| keep(&wanted, address, peer))?;
        let before = wanted.len();
        wanted.retain(|address, entry| {
            let written = self.peers.set(*address, value(entry, family));
            if let Err(error) = &written {
                let cause = format!("no room among the node's {} peers: {error}", maps::PEERS);
                close(entry.device, &entry.member.name, cause);
            }
            written.is_ok()
        });
        // What could not be written must not go on under its old policy.
        if wanted.len() < before {
            self.peers.retain(|address, peer| keep(&wanted, address, peer))?;
        }
        Ok(())
    }
}

fn value<A: Address>(entry: &Entry<'_>, family: Family) -> Peer<A> {
    let settings = &entry.network.settings;
    let gateway = settings.pool(family).map(|pool| pool.gateway());
    let serves_dns = match &entry.member.dns {
        Some(servers) => servers.iter().any(|server| Some(*server) == gateway),
        None => entry.network.dns_servers().any(|server| Some(server) == gateway),
    };
    let flag = |set: bool, flag: u32| if set { flag } else { 0 };
    // A public key is as good as random, and no one can choose one whose private key they have.
    let id =
        entry.member.public_key.0.iter().take(8).fold(0, |id, byte| id << 8 | u64::from(*byte));
    Peer {
        id: id | 1,
        policy: entry.policy,
        device: entry.device,
        flags: flag(settings.direct_path, Peer::<A>::DIRECT_PATH)
            | flag(serves_dns, Peer::<A>::GATEWAY_DNS),
        gateway: gateway.and_then(A::from_ip).unwrap_or_default(),
        padding: A::default(),
    }
}
