//! Loads the eBPF programs, attaches them, and keeps their maps true.

mod attach;
mod conntrack;
mod departures;
mod maps;
mod node;
mod offload;
mod peer_maps;
mod pins;
mod policies;
mod slots;
mod sweep;
mod syscall;
mod table;
mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use aya::{Ebpf, EbpfLoader};
use ipnetwork::IpNetwork;
use rtnetlink::Handle;
use wgnode_abi::{V4, V6};
use wgnode_core::desired::Member;

use self::attach::Attacher;
pub use self::attach::{HookState, Hooks};
use self::departures::Departures;
pub use self::maps::{HasMaps, Maps};
use self::node::NodeTables;
use self::peer_maps::PeerMaps;
pub use self::pins::Pins;
use self::upgrade::Upgrade;
use super::topology::Topology;
use super::uplinks::{self, Program};
use super::{BoundNetwork, Options};

/// Built by `cargo xtask build-ebpf` and committed, so that installing needs no BPF toolchain.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../ebpf/wgnode.bpf.o");

/// For each device, the peers that get no traffic, by name, and why.
pub type Closed = BTreeMap<u32, BTreeMap<String, String>>;

pub struct Datapath {
    pins: Pins,
    tables: Tables,
}

struct Tables {
    attacher: Attacher,
    node: NodeTables,
    roster: PeerMaps,
    maps: Arc<Maps>,
    departures: Departures,
    /// Until this process's programs have replaced the last one's.
    upgrade: Option<Upgrade>,
}

impl Datapath {
    pub fn open(dir: &Path, options: &Options) -> Result<Self> {
        let pins = Pins::create(dir)?;
        match Tables::load(&pins, options) {
            Ok(tables) => Ok(Self { pins, tables }),
            Err(error) => {
                if pins.is_new() {
                    pins.remove().ok();
                }
                Err(error.context(
                    "cannot load the eBPF programs: wgnode needs Linux 6.1 or later, with the \
                     bpf() system call allowed and tc's BPF classifier built in",
                ))
            }
        }
    }

    /// Makes the maps and the hooks serve these networks. The entries of our other devices stay.
    /// `read_back` also checks hooks that are believed to be in place.
    pub async fn apply(
        &mut self,
        handle: &Handle,
        topology: &Topology,
        networks_bound: &[&BoundNetwork],
        closed_ranges: &[IpNetwork],
        read_back: bool,
    ) -> Result<Closed> {
        let Tables { attacher, node, roster, upgrade, .. } = &mut self.tables;
        let ours: BTreeSet<u32> =
            topology.links.iter().filter(|link| link.is_ours()).map(|link| link.index).collect();
        let is_placed = |device: &u32| networks_bound.iter().any(|bound| bound.device == *device);
        let untouched: BTreeSet<u32> =
            ours.iter().copied().filter(|device| !is_placed(device)).collect();
        node.apply(topology, networks_bound, closed_ranges, &untouched)?;
        let closed = roster.apply(networks_bound, &untouched)?;

        // A node that serves nothing pays nothing for each packet.
        let mut hooks = if ours.is_empty() { BTreeSet::new() } else { uplinks::hooks(topology) };
        hooks.extend(
            ours.iter()
                .flat_map(|device| [(*device, Program::FromPeer), (*device, Program::ToPeer)]),
        );
        upgrade.iter().try_for_each(|upgrade| upgrade.copy_flows(&self.pins))?;
        attacher.apply(handle, topology, &hooks, read_back).await?;
        upgrade.take().map(|upgrade| upgrade.finish(&self.pins)).transpose()?;
        Ok(closed)
    }

    /// Replaces some peers of a network. `None` if that takes a whole [`Self::apply`].
    pub fn change(
        &mut self,
        bound: &BoundNetwork,
        old: &[Arc<Member>],
        new: &[Arc<Member>],
    ) -> Option<()> {
        self.tables.roster.change(bound, old, new)
    }

    pub fn maps(&self) -> &Arc<Maps> {
        &self.tables.maps
    }

    pub fn hooks(&self) -> Hooks {
        self.tables.attacher.hooks()
    }

    /// Does what was put off, since the next process would not know of it.
    pub fn finish(&self) {
        self.tables.departures.settle();
    }

    pub async fn remove(self, handle: &Handle) -> Result<()> {
        remove(self.pins, handle).await
    }
}

impl Tables {
    fn load(pins: &Pins, options: &Options) -> Result<Self> {
        let mut upgrade = Upgrade::begin(pins, options.max_flows)?;
        let mut ebpf = load_maps(&pins.maps(), options.max_flows)?;
        upgrade.note_maps_of(&ebpf);
        let maps = Arc::new(Maps::open(&ebpf, pins)?);
        let departures = Departures::default();
        let roster = PeerMaps::open(pins, options, departures.clone())?;
        let approver = offload::Approver::open(&mut ebpf, &maps)?;
        let sweeper = sweep::Sweeper::open(pins, Arc::clone(&maps), departures.clone())?;
        let attacher = Attacher::new(ebpf, pins.links())?;
        let thread = |name: &str| std::thread::Builder::new().name(name.to_owned());
        thread("leases").spawn(move || approver.run()).context("starting a thread")?;
        thread("sweep").spawn(move || sweeper.run()).context("starting a thread")?;
        Ok(Self {
            attacher,
            node: NodeTables::open(pins)?,
            roster,
            maps,
            departures,
            upgrade: Some(upgrade),
        })
    }
}

fn load_maps(folder: &Path, max_flows: u32) -> Result<Ebpf> {
    let sized = [pins::flow_maps::<V4>(), pins::flow_maps::<V6>()].concat();
    let mut loader = EbpfLoader::new();
    // The programs read no kernel structures, so the kernel's BTF is not needed.
    loader.btf(None).default_map_pin_directory(folder);
    sized.iter().for_each(|name| _ = loader.map_max_entries(name, max_flows));
    Ok(loader.load(OBJECT)?)
}

/// Whether this kernel takes a program of the kind that wgnode has. Nothing stays.
pub fn probe() -> Result<()> {
    Ok(syscall::load_trivial_classifier()?)
}

/// Detaches every program and frees the maps.
pub async fn remove(pins: Pins, handle: &Handle) -> Result<()> {
    attach::detach_all(&pins.links(), handle, &Topology::read(handle).await?).await?;
    pins.remove()
}

/// The clock of the programs, in nanoseconds.
pub fn now() -> u64 {
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC_COARSE);
    time.map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}
