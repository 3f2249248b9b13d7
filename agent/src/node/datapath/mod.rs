//! Loads the eBPF programs, attaches them, and keeps their maps in line with the served networks.

mod attach;
mod clock;
mod conntrack;
mod maps;
mod node_maps;
mod offload;
mod peer_maps;
mod pins;
mod policies;
mod slots;
mod store;
mod sweep;
mod syscall;
mod table;
mod upgrade;

use std::collections::BTreeSet;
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
pub use self::clock::now;
use self::conntrack::ConntrackCleanup;
pub use self::maps::{HasMaps, Maps};
use self::node_maps::NodeMaps;
use self::offload::OffloadWorker;
use self::peer_maps::{BlockedPeers, PeerMaps};
pub use self::pins::Pins;
use self::sweep::SweepWorker;
use self::upgrade::Upgrade;
use super::model::BoundNetwork;
use super::options::Options;
use super::topology::Topology;
use super::uplinks;

/// Built by `cargo xtask build-ebpf` and committed, so that installing needs no BPF toolchain.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../ebpf/wgnode.bpf.o");

pub struct Datapath {
    pins: Pins,
    loaded: Loaded,
}

/// Everything that exists once the object is loaded.
struct Loaded {
    attacher: Attacher,
    node_maps: NodeMaps,
    peer_maps: PeerMaps,
    maps: Arc<Maps>,
    cleanup: ConntrackCleanup,
    /// `Some` until this process's programs have replaced the previous process's on every hook.
    upgrade: Option<Upgrade>,
}

impl Datapath {
    /// Loads the programs, adopts the maps pinned in `dir`, and starts the offload and sweep threads.
    /// Nothing is attached before [`Self::apply`].
    pub fn open(dir: &Path, options: &Options) -> Result<Self> {
        let pins = Pins::create(dir)?;
        match Loaded::new(&pins, options) {
            Ok(loaded) => Ok(Self { pins, loaded }),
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

    /// Makes the maps and the hooks serve `networks`. Our other devices keep their entries. With
    /// `read_back`, hooks that were attached earlier are checked too.
    pub async fn apply(
        &mut self,
        handle: &Handle,
        topology: &Topology,
        networks: &[&BoundNetwork],
        closed_ranges: &[IpNetwork],
        read_back: bool,
    ) -> Result<BlockedPeers> {
        let Loaded { attacher, node_maps, peer_maps, upgrade, .. } = &mut self.loaded;
        let ours = topology.links.iter().filter(|link| link.is_ours()).map(|link| link.index);
        let is_bound = |device: &u32| networks.iter().any(|bound| bound.device == *device);
        let untouched: BTreeSet<u32> = ours.filter(|device| !is_bound(device)).collect();
        node_maps.apply(topology, networks, closed_ranges, &untouched)?;
        let blocked = peer_maps.apply(networks, &untouched)?;

        upgrade.iter().try_for_each(|upgrade| upgrade.copy_flows(&self.pins))?;
        attacher.apply(handle, topology, &uplinks::hooks(topology), read_back).await?;
        upgrade.take().map(|upgrade| upgrade.finish(&self.pins)).transpose()?;
        Ok(blocked)
    }

    /// Replaces some peers of a network. `None` if that needs a full [`Self::apply`].
    pub fn change(
        &mut self,
        bound: &BoundNetwork,
        old: &[Arc<Member>],
        new: &[Arc<Member>],
    ) -> Option<()> {
        self.loaded.peer_maps.change(bound, old, new)
    }

    pub fn maps(&self) -> &Arc<Maps> {
        &self.loaded.maps
    }

    pub fn hooks(&self) -> Hooks {
        self.loaded.attacher.hooks()
    }

    /// Runs the deferred conntrack cleanup before exit, since the next process would not know of it.
    pub fn finish(&self) {
        self.loaded.cleanup.flush();
    }

    pub async fn remove(self, handle: &Handle) -> Result<()> {
        remove(self.pins, handle).await
    }
}

impl Loaded {
    fn new(pins: &Pins, options: &Options) -> Result<Self> {
        let mut upgrade = Upgrade::begin(pins, options.max_flows)?;
        let mut ebpf = load_maps(&pins.maps(), options.max_flows)?;
        upgrade.note_maps_of(&ebpf);
        let maps = Arc::new(Maps::open(&ebpf, pins)?);
        let cleanup = ConntrackCleanup::new();
        let peer_maps = PeerMaps::open(pins, options, cleanup.clone())?;
        let offload = OffloadWorker::open(&mut ebpf, &maps)?;
        let sweep = SweepWorker::open(pins, Arc::clone(&maps), cleanup.clone())?;
        let attacher = Attacher::new(ebpf, pins.links())?;
        // The benchmark finds these threads by name, to measure their CPU time.
        let thread = |name: &str| std::thread::Builder::new().name(name.to_owned());
        thread("offload").spawn(move || offload.run()).context("starting the offload thread")?;
        thread("sweep").spawn(move || sweep.run()).context("starting the sweep thread")?;
        let node_maps = NodeMaps::open(pins)?;
        Ok(Self { attacher, node_maps, peer_maps, maps, cleanup, upgrade: Some(upgrade) })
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

/// Checks that this kernel can load a tc classifier. It leaves nothing behind.
pub fn probe() -> Result<()> {
    Ok(syscall::load_trivial_classifier()?)
}

/// Detaches every program and frees the maps.
pub async fn remove(pins: Pins, handle: &Handle) -> Result<()> {
    attach::detach_all(&pins.links(), handle, &Topology::read(handle).await?).await?;
    pins.remove()
}
