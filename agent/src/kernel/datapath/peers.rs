//! The maps of peers, of the prefixes behind them, and of uplinks, for one family.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use wgnode_abi::{Address, Peer, Uplink};
use wgnode_core::alias::Alias;
use wgnode_core::desired::{Member, Network};
use wgnode_core::pool::Family;

use super::pins::Pins;
use super::table::{HashTable, PrefixTable, Store, Table};
use crate::kernel::topology::Topology;
use crate::kernel::uplinks::{takes_redirects, uplinks};

/// A peer whose policy is in place.
pub struct Entry<'a> {
    pub device: u32,
    pub network: &'a Network,
    pub alias: Option<Alias>,
    pub member: &'a Member,
    pub policy: u64,
}

pub struct FamilyTables<A: Address + aya::Pod> {
    peers: HashTable<A, Peer<A>>,
    sites: PrefixTable<A, Peer<A>>,
    uplinks: HashTable<u32, Uplink<A>>,
}

impl<A: Address + aya::Pod> FamilyTables<A> {
    pub fn open(pins: &Pins) -> Result<Self> {
        Ok(Self {
            peers: Table::adopt(pins.hash_map::<A, _, _>("peers")?)?,
            sites: Table::adopt(pins.sites()?)?,
            uplinks: Table::adopt(pins.hash_map::<A, _, _>("uplinks")?)?,
        })
    }

    /// The policies that peers in the map refer to.
    pub fn policies(&self) -> impl Iterator<Item = u64> {
        let sites = self.sites.iter().map(|(_, peer)| peer);
        self.peers.iter().map(|(_, peer)| peer).chain(sites).map(|peer| peer.policy)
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

        let addresses = entries.iter().flat_map(|entry| {
            let on_node =
                |address: &IpAddr| entry.alias.map_or(*address, |alias| alias.on_node(*address));
            entry
                .member
                .addresses
                .iter()
                .filter_map(move |address| Some((A::from_ip(on_node(address))?, entry)))
        });
        write(&mut self.peers, addresses.collect(), 0, untouched, close)?;
        let sites = entries.iter().flat_map(|entry| {
            let key = |route: &IpNetwork| Some((route.prefix().into(), A::from_ip(route.ip())?));
            entry.member.routes.iter().filter_map(move |route| Some((key(route)?, entry)))
        });
        write(&mut self.sites, sites.collect(), Peer::<A>::SITE, untouched, close)
    }
}

fn write<A: Address, M: Store<Value = Peer<A>>>(
    table: &mut Table<M>,
    mut wanted: HashMap<M::Key, &Entry<'_>>,
    flags: u32,
    untouched: &BTreeSet<u32>,
    close: &mut dyn FnMut(u32, &str, String),
) -> Result<()> {
    let keep_only = |table: &mut Table<M>, wanted: &HashMap<M::Key, _>| {
        table.retain(|key, peer| wanted.contains_key(key) || untouched.contains(&peer.device))
    };
    keep_only(table, &wanted)?;
    let before = wanted.len();
    wanted.retain(|key, entry| {
        let written = table.set(*key, value(entry, flags));
        if let Err(error) = &written {
            close(
                entry.device,
                &entry.member.name,
                format!("the node has no room for more peers or routes: {error}"),
            );
        }
        written.is_ok()
    });
    // What could not be written must not go on under its old policy.
    if wanted.len() < before {
        keep_only(table, &wanted)?;
    }
    Ok(())
}

fn value<A: Address>(entry: &Entry<'_>, flags: u32) -> Peer<A> {
    let family = Family::of(A::default().ip());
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
        flags: flags
            | flag(entry.alias.is_some() && family == Family::V4, Peer::<A>::ALIASED)
            | flag(settings.direct_path, Peer::<A>::DIRECT_PATH)
            | flag(serves_dns, Peer::<A>::GATEWAY_DNS),
        gateway: gateway.and_then(A::from_ip).unwrap_or_default(),
        padding: A::default(),
    }
}
