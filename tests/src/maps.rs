//! A running gateway's pinned maps.

use anyhow::Result;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, PerCpuArray};
use wgnode_abi::flow::{Flow, Owner, Tuple};
use wgnode_abi::hosts::{HostEntry, HostKey};
use wgnode_abi::{Counter, V4};
use wgnode_lab::site::Site;

fn pinned(site: &Site, name: &str) -> Result<MapData> {
    Ok(MapData::from_pin(site.wgnode.bpf_dir().join("maps").join(name))?)
}

pub fn flows(site: &Site) -> Result<HashMap<MapData, Tuple<V4>, Flow<V4>>> {
    Ok(Map::HashMap(pinned(site, "flows4_1")?).try_into()?)
}

pub fn ports(site: &Site) -> Result<HashMap<MapData, Tuple<V4>, Owner<V4>>> {
    Ok(Map::HashMap(pinned(site, "ports4_1")?).try_into()?)
}

/// Makes the time of every address that a name has opened run out. Returns how many entries there are.
pub fn expire_hosts(site: &Site) -> Result<usize> {
    let mut hosts: LpmTrie<_, HostKey, HostEntry> =
        Map::LpmTrie(pinned(site, "hosts_1")?).try_into()?;
    let entries: Vec<_> = hosts.iter().collect::<Result<_, _>>()?;
    for (key, entry) in &entries {
        hosts.insert(key, HostEntry { expires_at: 0, ..*entry }, 0)?;
    }
    Ok(entries.len())
}

/// How many of the slot's flows the sweep has recorded as ended.
pub fn ended(site: &Site, slot: u32) -> Result<u64> {
    let ended: Array<_, u64> = Map::Array(pinned(site, "ended_1")?).try_into()?;
    Ok(ended.get(&slot, 0)?)
}

pub fn count(site: &Site, counter: Counter) -> Result<u64> {
    let counters: PerCpuArray<_, u64> = Map::PerCpuArray(pinned(site, "counters_1")?).try_into()?;
    Ok(counters.get(&(counter as u32), 0)?.iter().sum())
}
