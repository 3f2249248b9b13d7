//! Loads the eBPF programs, attaches them, and keeps their maps in line with the served networks.

mod addresses;
mod attach;
mod clock;
mod conntrack;
mod failover_maps;
mod flow_log;
mod hosts;
mod mappings;
mod maps;
mod node_maps;
mod offload;
mod offload_table;
mod peer_maps;
mod pins;
mod policies;
mod qdisc;
mod slots;
mod store;
mod sweep;
mod syscall;
mod table;
mod transit;
mod upgrade;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::maps::Array;
use aya::{Ebpf, EbpfLoader};
use rtnetlink::Handle;
use wgnode_abi::{NodeSettings, SECOND, V4, V6};

use self::attach::Attacher;
pub use self::attach::{HookState, Hooks};
pub use self::clock::now;
pub use self::conntrack::Conntrack;
use self::conntrack::ConntrackCleanup;
pub use self::failover_maps::{FailoverEvents, FailoverMaps};
pub use self::flow_log::FlowLog;
pub use self::hosts::{OpenedAddresses, Opening};
pub use self::mappings::{FlowKey, Mapping, Mappings};
pub use self::maps::{HasMaps, Maps};
pub use self::node_maps::Closed;
use self::node_maps::NodeMaps;
use self::offload::{OffloadWatch, OffloadWorker};
use self::peer_maps::PeerMaps;
pub use self::peer_maps::{BlockedPeers, CommonEntry};
pub use self::pins::Pins;
use self::sweep::SweepWorker;
pub use self::transit::{TransitPrograms, remove_transit_filters};
use self::upgrade::Upgrade;
use super::model::BoundNetwork;
use super::options::Options;
use super::topology::Topology;
use super::uplinks;
use crate::history::History;

/// Built by `cargo xtask build-ebpf` and committed, so that installing needs no BPF toolchain.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../ebpf/wgnode.bpf.o");

/// Reading large maps back takes long, so the next check waits this many times as long.
const REPAIR_SPACING: u32 = 100;
const LONGEST_SPACING: Duration = Duration::from_secs(30);
/// Pinning fails while someone is still removing the folder. Policy holds meanwhile, so traffic is
/// stopped only once it has failed for this long.
const UNPINNED_GRACE: Duration = Duration::from_secs(2);

pub struct Datapath {
    pins: Pins,
    loaded: Loaded,
    next_repair: Instant,
    unpinned_since: Option<Instant>,
    uplinks_error: Option<String>,
    /// Programs that are loaded later need these maps to be open.
    failover: Option<Arc<FailoverMaps>>,
}

/// Everything that exists once the object is loaded.
struct Loaded {
    attacher: Attacher,
    node_maps: NodeMaps,
    peer_maps: PeerMaps,
    maps: Arc<Maps>,
    flow_log: Arc<FlowLog>,
    opened: Arc<OpenedAddresses>,
    cleanup: ConntrackCleanup,
    /// `Some` until this process's programs have replaced the previous process's on every hook.
    upgrade: Option<Upgrade>,
}

impl Datapath {
    /// Loads the programs, adopts the maps pinned in `dir`, and starts the worker threads.
    /// Nothing is attached before [`Self::apply`].
    pub fn open(dir: &Path, options: &Options, history: &History) -> Result<Self> {
        let pins = Pins::create(dir)?;
        match Loaded::new(&pins, options, history) {
            Ok(loaded) => Ok(Self {
                pins,
                loaded,
                next_repair: Instant::now(),
                unpinned_since: None,
                uplinks_error: None,
                failover: None,
            }),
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

    /// Makes the maps and the hooks serve `networks`. With `read_back`, what was written earlier is
    /// checked too. After an error, policy may not be in force.
    pub async fn apply(
        &mut self,
        handle: &Handle,
        topology: &Topology,
        networks: &[&BoundNetwork],
        closed: &Closed,
        read_back: bool,
    ) -> Result<BlockedPeers> {
        match self.restore_pins() {
            Ok(()) => self.unpinned_since = None,
            Err(error) => {
                if self.unpinned_since.get_or_insert_with(Instant::now).elapsed() > UNPINNED_GRACE {
                    return Err(error);
                }
            }
        }
        if read_back {
            self.repair_maps()?;
        }
        let Loaded { attacher, node_maps, peer_maps, maps, upgrade, .. } = &mut self.loaded;
        let (changes, applied) = (node_maps.changes(), node_maps.apply(networks, closed));
        if node_maps.changes() != changes {
            maps.offloads().invalidate()?;
        }
        applied?;
        let blocked = peer_maps.apply(networks)?;
        // Packets to a device that is missing from this map are dropped, so the others can go on.
        let error =
            node_maps.apply_uplinks(topology, networks).err().map(|error| format!("{error:#}"));
        if let Some(error) = error.as_ref().filter(|_| error != self.uplinks_error) {
            tracing::error!("{error}");
        }
        self.uplinks_error = error;

        upgrade.iter().try_for_each(|upgrade| upgrade.copy_flows(&self.pins))?;
        attacher.apply(handle, topology, &uplinks::hooks(topology), read_back).await?;
        upgrade.take().map(|upgrade| upgrade.finish(&self.pins)).transpose()?;
        Ok(blocked)
    }

    /// Without its pins, the datapath would end with this process and leave the devices unfiltered.
    pub fn restore_pins(&mut self) -> Result<()> {
        let (attacher, dir) = (&mut self.loaded.attacher, self.pins.dir().display().to_string());
        let mut restore =
            || anyhow::Ok(self.pins.restore(attacher.maps())? + attacher.restore_pins()?);
        let restored = restore().with_context(|| format!("restoring the pins in {dir}"))?;
        if restored > 0 {
            tracing::warn!("{restored} pins in {dir} were removed, and have been restored");
        }
        Ok(())
    }

    fn repair_maps(&mut self) -> Result<()> {
        let started = Instant::now();
        if started >= self.next_repair {
            let Loaded { node_maps, peer_maps, .. } = &mut self.loaded;
            let repaired = node_maps.repair()? + peer_maps.repair()?;
            if repaired > 0 {
                tracing::warn!("{repaired} map entries were changed, and have been restored");
            }
            self.next_repair = started + (started.elapsed() * REPAIR_SPACING).min(LONGEST_SPACING);
        }
        Ok(())
    }

    /// Why the packets of the network on `device` may miss one of our programs, there or on an uplink
    /// with a default route. Another uplink's failure harms only the traffic that leaves by it.
    pub fn failure_on(&self, device: u32, topology: &Topology) -> Option<String> {
        [device]
            .into_iter()
            .chain(uplinks::main_devices(topology))
            .find_map(|index| self.loaded.attacher.failure_on(topology.link(index)?))
    }

    pub fn open_failover(&mut self, port: u16) -> Result<(Arc<FailoverMaps>, FailoverEvents)> {
        let Loaded { attacher, maps, opened, .. } = &mut self.loaded;
        let ebpf = attacher.object();
        let failover = FailoverMaps::open(
            ebpf,
            Mappings::open(&self.pins, Arc::clone(maps))?,
            Arc::clone(opened),
            port,
        )?;
        Ok((Arc::clone(self.failover.insert(Arc::new(failover))), FailoverEvents::open(ebpf)?))
    }

    pub fn peer_maps(&mut self) -> &mut PeerMaps {
        &mut self.loaded.peer_maps
    }

    /// Whether an earlier process has left its maps here.
    pub fn was_running(&self) -> bool {
        !self.pins.is_new()
    }

    pub fn maps(&self) -> &Arc<Maps> {
        &self.loaded.maps
    }

    pub fn flow_log(&self) -> &Arc<FlowLog> {
        &self.loaded.flow_log
    }

    pub fn opened(&self) -> &Arc<OpenedAddresses> {
        &self.loaded.opened
    }

    /// Where the transit programs pin what they have learned.
    pub fn transit_pin(&self) -> PathBuf {
        self.pins.transit()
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
    fn new(pins: &Pins, options: &Options, history: &History) -> Result<Self> {
        let mut upgrade = Upgrade::begin(pins, options.max_flows)?;
        let mut ebpf = load_maps(&pins.maps(), options)?;
        upgrade.note_maps_of(&ebpf);
        let maps = Arc::new(Maps::open(&mut ebpf, pins)?);
        let cleanup = ConntrackCleanup::new();
        let opened = Arc::new(OpenedAddresses::open(pins)?);
        let peer_maps =
            PeerMaps::open(&mut ebpf, pins, options, cleanup.clone(), Arc::clone(&opened))?;
        let offload = OffloadWorker::open(&mut ebpf, Arc::clone(&maps), options.max_flows)?;
        let watch = OffloadWatch::open(Arc::clone(&maps))?;
        let sweep =
            SweepWorker::open(pins, Arc::clone(&maps), cleanup.clone(), options.flows_per_peer)?;
        let flow_log =
            Arc::new(FlowLog::open(&mut ebpf, pins, history.clone(), Arc::clone(&opened))?);
        let attacher = Attacher::new(ebpf, pins.links())?;
        // The benchmark finds these threads by name, to measure their CPU time.
        let thread = |name: &str| std::thread::Builder::new().name(name.to_owned());
        thread("offload").spawn(move || offload.run()).context("starting the offload thread")?;
        thread("watch").spawn(move || watch.run()).context("starting the watch thread")?;
        thread("sweep").spawn(move || sweep.run()).context("starting the sweep thread")?;
        let log = Arc::clone(&flow_log);
        thread("flow-log").spawn(move || log.run()).context("starting the flow log's thread")?;
        let node_maps = NodeMaps::open(pins)?;
        Ok(Self {
            attacher,
            node_maps,
            peer_maps,
            maps,
            flow_log,
            opened,
            cleanup,
            upgrade: Some(upgrade),
        })
    }
}

fn load_maps(folder: &Path, options: &Options) -> Result<Ebpf> {
    let sized = [pins::flow_maps::<V4>(), pins::flow_maps::<V6>()].concat();
    let mut loader = EbpfLoader::new();
    // The programs read no kernel structures, so the kernel's BTF is not needed.
    loader.btf(None).default_map_pin_directory(folder);
    sized.iter().for_each(|name| _ = loader.map_max_entries(name, options.max_flows));
    loader.map_max_entries(flow_log::MAP, options.max_flows);
    if options.cluster.is_none() {
        failover_maps::LARGE.iter().for_each(|name| _ = loader.map_max_entries(name, 1));
    }
    let mut ebpf = loader.load(OBJECT)?;
    let settings = NodeSettings {
        dns_interval: SECOND as u32 / options.dns_queries_per_peer,
        transit_port: options.transit_port().unwrap_or(0).to_be(),
        padding: 0,
    };
    let map = ebpf.map_mut("settings").context("the eBPF object has no settings")?;
    Array::try_from(map)?.set(0, settings, 0)?;
    Ok(ebpf)
}

/// Checks that this kernel can load a tc classifier. It leaves nothing behind.
pub fn probe() -> Result<()> {
    Ok(syscall::load_trivial_classifier()?)
}

/// Detaches every program and frees the maps.
pub async fn remove(pins: Pins, handle: &Handle) -> Result<()> {
    let topology = Topology::read()?;
    attach::detach_all(&pins.links(), handle, &topology).await?;
    pins.remove()
}
