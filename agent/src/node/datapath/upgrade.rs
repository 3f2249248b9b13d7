//! Takes over from a previous process whose maps differ in size or layout. Its programs keep
//! running with their own maps until ours replace them, so policy is enforced throughout.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use aya::maps::{HashMap, Map, MapData};
use aya::{Ebpf, Pod};
use wgnode_abi::flow::{Flow, Owner, Tuple};
use wgnode_abi::{Address, V4, V6};

use super::pins::{Pins, flow_maps};
use super::syscall::{self, NO_EXIST};

pub struct Upgrade {
    v4: Option<Resized<V4>>,
    v6: Option<Resized<V6>>,
    /// The names of this release's maps.
    known: BTreeSet<String>,
}

/// A flow table whose size differs from `--max-flows`, kept until its flows are copied.
struct Resized<A: Address> {
    flows: HashMap<MapData, Tuple<A>, Flow<A>>,
    ports: HashMap<MapData, Tuple<A>, Owner<A>>,
}

impl Upgrade {
    /// Renames flow tables of another size, so that loading creates new ones. The old ones stay
    /// pinned, in case this process exits before it has copied them.
    pub fn begin(pins: &Pins, max_flows: u32) -> Result<Self> {
        Ok(Self {
            v4: Resized::set_aside(pins, max_flows)?,
            v6: Resized::set_aside(pins, max_flows)?,
            known: BTreeSet::new(),
        })
    }

    pub fn note_maps_of(&mut self, ebpf: &Ebpf) {
        self.known = ebpf.maps().map(|(name, _)| name.to_owned()).collect();
    }

    pub fn copy_flows(&self, pins: &Pins) -> Result<()> {
        self.v4.iter().try_for_each(|old| old.copy(pins))?;
        self.v6.iter().try_for_each(|old| old.copy(pins))
    }

    /// Removes the old maps. Call it once our programs are on every hook.
    pub fn finish(self, pins: &Pins) -> Result<()> {
        // Copy again: the old programs opened more flows while they were being replaced.
        self.copy_flows(pins)?;
        let mut had_flows = false;
        for file in fs::read_dir(pins.maps())? {
            let file = file?;
            let name = file.file_name().to_string_lossy().into_owned();
            if !self.known.contains(&name) {
                had_flows |= name.starts_with("flows");
                fs::remove_file(file.path()).with_context(|| format!("removing the map {name}"))?;
            }
        }
        if had_flows {
            tracing::warn!(
                "flows were reset: the previous release's maps have another layout; \
                 tunnels stay up, but open connections through the NAT must be reopened"
            );
        }
        Ok(())
    }
}

impl<A: Address> Resized<A> {
    fn set_aside(pins: &Pins, max_flows: u32) -> Result<Option<Self>> {
        let paths = flow_maps::<A>().map(|name| pins.maps().join(name));
        let aside = flow_maps::<A>().map(|name| pins.maps().join(format!("resized_{name}")));
        for (path, aside) in paths.iter().zip(&aside) {
            let size = MapData::from_pin(path).and_then(|map| Ok(map.info()?.max_entries()));
            match size.is_ok_and(|size| size != max_flows) {
                true if aside.exists() => fs::remove_file(path)?,
                true => fs::rename(path, aside)?,
                false => {}
            }
        }
        let [Ok(flows), Ok(ports)] = aside.each_ref().map(MapData::from_pin) else {
            return Ok(None);
        };
        Ok(Some(Self {
            flows: Map::HashMap(flows).try_into()?,
            ports: Map::HashMap(ports).try_into()?,
        }))
    }

    fn copy(&self, pins: &Pins) -> Result<()> {
        let (mut flows, mut ports): (HashMap<MapData, _, _>, HashMap<MapData, _, Owner<A>>) =
            (pins.map_of::<A, _>("flows")?, pins.map_of::<A, _>("ports")?);
        let mut lost = 0;
        syscall::for_each(&self.flows, |key: Tuple<A>, flow: Flow<A>| {
            let reply = key.reply_to(flow.address, flow.port);
            if let Ok(owner) = self.ports.get(&reply, 0) {
                insert(&mut ports, reply, owner);
            }
            lost += u32::from(!insert(&mut flows, key, flow));
        })?;
        if lost > 0 {
            tracing::warn!("{lost} flows were reset, since they do not fit the new --max-flows");
        }
        Ok(())
    }
}

/// Returns whether the map has the key afterwards.
fn insert<K: Pod, V: Pod>(map: &mut HashMap<MapData, K, V>, key: K, value: V) -> bool {
    map.insert(key, value, NO_EXIST).is_ok() || map.get(&key, 0).is_ok()
}
