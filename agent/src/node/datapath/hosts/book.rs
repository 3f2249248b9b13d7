//! Who has looked up which names, and the map entries that follow from that and from their rules.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use aya::maps::MapData;
use aya::maps::lpm_trie::{Key, LpmTrie};
use wgnode_abi::flow::TCP_ESTABLISHED_SECONDS;
use wgnode_abi::hosts::{HostEntry, HostKey, LATER_FRAGMENT};
use wgnode_abi::{Address, SECOND};
use wgnode_core::policy::HostRules;

use crate::node::datapath::addresses::widened;
use crate::node::datapath::store::Store;

/// The most addresses for one peer, and for a network whose gateway resolves names by itself. One
/// more replaces the address that was needed least lately.
pub const MOST_OF_A_PEER: usize = 1024;
const MOST_OF_A_NETWORK: usize = 16_384;
/// How long an expired address stays, if no packet has used it. A standby learns of its use only with
/// the next snapshot.
pub const UNUSED_GRACE: u64 = 150 * SECOND;
/// And how long after its last packet, which is as long as the NAT keeps an idle connection.
pub const USED_GRACE: u64 = TCP_ESTABLISHED_SECONDS as u64 * SECOND;

/// A prefix length and the key.
pub type Prefix = (u32, HostKey);

pub trait HostMap: Store<Prefix, HostEntry> {
    fn used_at(&self, key: &Prefix) -> u64;
}

impl HostMap for LpmTrie<MapData, HostKey, HostEntry> {
    fn used_at(&self, (bits, key): &Prefix) -> u64 {
        self.get(&Key::new(*bits, *key), 0).map_or(0, |entry| entry.used_at)
    }
}

/// A name that has led to an address. Times are those of the programs' clock.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lookup {
    pub name: String,
    pub expires_at: u64,
}

/// The peers for which an asker's lookups open addresses.
#[derive(Clone)]
pub struct Holder {
    /// See [`wgnode_abi::hosts::owner`].
    pub owner: u64,
    /// The id of their compiled policy, which changes with `rules`.
    pub policy: u64,
    pub device: u32,
    pub rules: Arc<HostRules>,
}

/// A peer, by its id, or the gateway on behalf of a network.
#[derive(Default)]
struct Asker {
    holders: Vec<Holder>,
    addresses: HashMap<IpAddr, Opened>,
}

#[derive(Default)]
struct Opened {
    /// The latest to expire comes first.
    lookups: Vec<Lookup>,
    keys: Vec<Prefix>,
    /// As last read from the map.
    used_at: u64,
}

impl Opened {
    fn expires_at(&self) -> u64 {
        self.lookups.first().map_or(0, |lookup| lookup.expires_at)
    }

    fn kept_until(&self) -> u64 {
        let used = if self.used_at == 0 { 0 } else { self.used_at + USED_GRACE };
        (self.expires_at() + UNUSED_GRACE).max(used)
    }

    fn add(&mut self, lookup: Lookup) {
        let is_outdone =
            |old: &Lookup| old.name == lookup.name && old.expires_at >= lookup.expires_at;
        if !self.lookups.iter().any(is_outdone) {
            self.lookups.retain(|old| old.name != lookup.name);
            let place = self.lookups.partition_point(|old| old.expires_at > lookup.expires_at);
            self.lookups.insert(place, lookup);
        }
    }

    fn read_use(&mut self, map: &dyn HostMap) {
        self.used_at = self.keys.iter().map(|key| map.used_at(key)).fold(self.used_at, u64::max);
    }

    fn erase(&mut self, map: &mut dyn HostMap, is_gone: impl Fn(&Prefix) -> bool) -> Result<()> {
        self.keys.iter().filter(|key| is_gone(key)).try_for_each(|key| map.erase(*key))?;
        self.keys.retain(|key| !is_gone(key));
        Ok(())
    }

    /// Makes the map hold just what the lookups open for `holder`. Returns the names that open anything.
    fn write(
        &mut self,
        map: &mut dyn HostMap,
        (asker, address): (u64, IpAddr),
        holder: &Holder,
    ) -> Result<HashSet<usize>> {
        let names: Vec<&str> = self.lookups.iter().map(|lookup| lookup.name.as_str()).collect();
        let key = |protocol, port: u16, bits| {
            let key = HostKey::new(holder.owner, widened(address), protocol, port.to_be());
            (HostKey::PROTOCOL_BITS + bits, key)
        };
        let open = holder.rules.open_ports(address, &names);
        let fragments = open.iter().map(|ports| ports.name).min();
        let wanted: HashMap<Prefix, usize> = (open.iter())
            .map(|ports| (key(ports.protocol, ports.first, ports.bits), ports.name))
            .chain(fragments.map(|name| (key(LATER_FRAGMENT, 0, 0), name)))
            .collect();

        // The new entries come first, so that an open connection always finds one.
        let written = wanted.iter().try_for_each(|(key, index)| {
            let Lookup { name: text, expires_at } = &self.lookups[*index];
            let mut name = [0; 256];
            name.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte);
            map.write(
                *key,
                HostEntry { expires_at: *expires_at, used_at: self.used_at, asker, name },
            )?;
            if !self.keys.contains(key) {
                self.keys.push(*key);
            }
            anyhow::Ok(())
        });
        self.erase(map, |key| key.1.owner() == holder.owner && !wanted.contains_key(key))?;
        written.map(|()| wanted.into_values().collect())
    }
}

pub struct Book {
    map: Box<dyn HostMap>,
    askers: HashMap<u64, Asker>,
}

impl Book {
    /// Starts from the entries of an earlier process.
    pub fn adopt(map: impl HostMap + 'static) -> Result<Self> {
        let mut askers = HashMap::<u64, Asker>::new();
        for (key, HostEntry { expires_at, used_at, asker, name }) in map.read()? {
            let address = key.1.address.ip().to_canonical();
            let opened = askers.entry(asker).or_default().addresses.entry(address).or_default();
            let name = String::from_utf8_lossy(&name).trim_end_matches('\0').to_owned();
            opened.add(Lookup { name, expires_at });
            opened.keys.push(key);
            opened.used_at = opened.used_at.max(used_at);
        }
        Ok(Self { map: Box::new(map), askers })
    }

    /// Puts a holder's rules in force for the names that were looked up before.
    pub fn set_holder(&mut self, asker: u64, holder: Holder) -> Result<()> {
        let Asker { holders, addresses } = self.askers.entry(asker).or_default();
        let identity = |one: &Holder| (one.owner, one.policy, one.device);
        if holders.iter().any(|known| identity(known) == identity(&holder)) {
            return Ok(());
        }
        holders.retain(|known| known.owner != holder.owner);
        for (address, opened) in addresses {
            opened.read_use(&*self.map);
            // In a full map the address is closed, and the peer keeps its other access.
            if opened.write(&mut *self.map, (asker, *address), &holder).is_err() {
                opened.erase(&mut *self.map, |key| key.1.owner() == holder.owner)?;
            }
        }
        holders.push(holder);
        Ok(())
    }

    /// Closes all that a peer has opened.
    pub fn remove_asker(&mut self, asker: u64) -> Result<()> {
        let all =
            self.askers.get_mut(&asker).into_iter().flat_map(|one| one.addresses.values_mut());
        all.into_iter().try_for_each(|opened| opened.erase(&mut *self.map, |_| true))?;
        self.askers.remove(&asker);
        Ok(())
    }

    /// Removes the entries of every other owner, and the addresses that no connection can need any more.
    pub fn prune(&mut self, owners: &HashSet<u64>, now: u64) -> Result<()> {
        for Asker { holders, addresses } in self.askers.values_mut() {
            holders.retain(|holder| owners.contains(&holder.owner));
            for opened in addresses.values_mut() {
                if opened.kept_until() <= now {
                    opened.read_use(&*self.map);
                }
                let is_over = opened.kept_until() <= now;
                let is_held = |owner| holders.iter().any(|holder| holder.owner == owner);
                opened.erase(&mut *self.map, |key| is_over || !is_held(key.1.owner()))?;
            }
            addresses.retain(|_, opened| !opened.keys.is_empty());
        }
        self.askers.retain(|_, asker| !asker.holders.is_empty());
        Ok(())
    }

    /// The asker's device, if one of its rules names `name`.
    pub fn device_for(&self, asker: u64, name: &str) -> Option<u32> {
        let holders = &self.askers.get(&asker)?.holders;
        holders.iter().find(|holder| holder.rules.names(name)).map(|holder| holder.device)
    }

    pub fn is_open_until(&self, asker: u64, address: IpAddr, name: &str, time: u64) -> bool {
        self.lookups(asker, address).iter().any(|one| one.name == name && one.expires_at >= time)
    }

    /// `used_at` is 0 unless another gateway has seen packets for the address.
    pub fn open(
        &mut self,
        asker: u64,
        address: IpAddr,
        lookup: Lookup,
        used_at: u64,
    ) -> Result<()> {
        let Some(Asker { holders, addresses }) = self.askers.get_mut(&asker) else { return Ok(()) };
        let is_a_peer = holders.iter().any(|holder| holder.owner == asker);
        let most = if is_a_peer { MOST_OF_A_PEER } else { MOST_OF_A_NETWORK };
        while addresses.len() >= most && !addresses.contains_key(&address) {
            let needed_at = |opened: &Opened| opened.expires_at().max(opened.used_at);
            let oldest = addresses.iter_mut().min_by_key(|(_, opened)| needed_at(opened));
            let Some((&oldest, opened)) = oldest else { break };
            let known = needed_at(opened);
            opened.read_use(&*self.map);
            if needed_at(opened) <= known + SECOND {
                opened.erase(&mut *self.map, |_| true)?;
                addresses.remove(&oldest);
            }
        }

        let opened = addresses.entry(address).or_default();
        opened.used_at = opened.used_at.max(used_at);
        opened.read_use(&*self.map);
        opened.add(lookup.clone());
        let mut needed = HashSet::new();
        let written = holders.iter().try_for_each(|holder| {
            opened.write(&mut *self.map, (asker, address), holder).map(|names| needed.extend(names))
        });
        // A name that adds nothing to the later ones is forgotten, since a wildcard matches any number.
        let mut indexes = 0..;
        opened.lookups.retain(|kept| match (indexes.next(), &written) {
            (index, Ok(())) => index.is_some_and(|index| needed.contains(&index)),
            (_, Err(_)) => *kept != lookup,
        });
        if opened.keys.is_empty() {
            addresses.remove(&address);
        }
        written
    }

    pub fn lookups(&self, asker: u64, address: IpAddr) -> &[Lookup] {
        let opened = self.askers.get(&asker).and_then(|asker| asker.addresses.get(&address));
        opened.map_or(&[], |opened| &opened.lookups)
    }

    /// The askers of one device.
    pub fn askers_on(&self, device: u32) -> Vec<u64> {
        let is_on_it = |asker: &Asker| {
            !asker.addresses.is_empty() && asker.holders.iter().any(|one| one.device == device)
        };
        self.askers.iter().filter(|(_, asker)| is_on_it(asker)).map(|(id, _)| *id).collect()
    }

    /// Each of the asker's lookups, with its address and when that was last used.
    pub fn all_of(&mut self, asker: u64) -> Vec<(IpAddr, Lookup, u64)> {
        let mut all = Vec::new();
        for (address, opened) in
            self.askers.get_mut(&asker).into_iter().flat_map(|one| &mut one.addresses)
        {
            opened.read_use(&*self.map);
            all.extend(opened.lookups.iter().map(|one| (*address, one.clone(), opened.used_at)));
        }
        all
    }
}
