//! Loads the eBPF programs, attaches them, and keeps their maps true.

mod aliases;
mod attach;
mod conntrack;
mod leases;
mod peers;
mod pins;
mod policies;
mod sweep;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use aya::{Ebpf, EbpfLoader};
use rtnetlink::Handle;
use wgnode_abi::{V4, V6};
use wgnode_core::alias::Alias;

use self::aliases::Aliases;
use self::attach::Attacher;
use self::peers::FamilyTables;
pub use self::pins::{Pins, mount_bpffs};
use self::policies::Policies;
use super::admission::Admitted;
use super::topology::Topology;
use super::uplinks::{self, Program};

/// Built by `cargo xtask build-ebpf` and committed, so that installing needs no BPF toolchain.
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../ebpf/wgnode.bpf.o");

/// For each device, the peers that get no traffic, by name, and why.
pub type Closed = BTreeMap<u32, BTreeMap<String, String>>;

pub struct Datapath {
    pins: Pins,
    attacher: Attacher,
    policies: Policies,
    aliases: Aliases,
    v4: FamilyTables<V4>,
    v6: FamilyTables<V6>,
}

impl Datapath {
    pub fn open(dir: &Path) -> Result<Self> {
        let pins = Pins::create(dir)?;
        match load(&pins) {
            Ok((attacher, policies, v4, v6)) => {
                Ok(Self { aliases: Aliases::open(&pins)?, pins, attacher, policies, v4, v6 })
            }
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

    /// Makes the maps and the hooks serve these networks, each with its device's index. The entries
    /// of our other devices stay. `read_back` also checks hooks that are believed to be in place.
    pub async fn apply(
        &mut self,
        handle: &Handle,
        topology: &Topology,
        served: &[(u32, &Admitted)],
        read_back: bool,
    ) -> Result<Closed> {
        let ours: BTreeSet<u32> =
            topology.links.iter().filter(|link| link.is_ours()).map(|link| link.index).collect();
        let is_served = |device: &u32| served.iter().any(|(index, _)| index == device);
        let untouched: BTreeSet<u32> =
            ours.iter().copied().filter(|device| !is_served(device)).collect();

        let mut closed = Closed::new();
        let mut close = |device: u32, peer: &str, cause: String| {
            closed.entry(device).or_default().insert(peer.to_owned(), cause);
        };
        let mut open = Vec::new();
        for (device, Admitted { network, alias, .. }) in served {
            for peer in &network.peers {
                match self.policies.install(network.rules_for(&peer.member)) {
                    Ok(policy) => open.push(peers::Entry {
                        device: *device,
                        network,
                        alias: *alias,
                        member: &peer.member,
                        policy,
                    }),
                    Err(cause) => close(*device, &peer.member.name, cause),
                }
            }
        }
        self.aliases.apply(served, &untouched)?;
        self.v4.apply(topology, &open, &untouched, &mut close)?;
        self.v6.apply(topology, &open, &untouched, &mut close)?;
        self.policies.prune(self.v4.policies().chain(self.v6.policies()).collect())?;

        // A node that serves nothing pays nothing for each packet.
        let mut hooks = if ours.is_empty() { BTreeSet::new() } else { uplinks::hooks(topology) };
        hooks.extend(
            ours.iter()
                .flat_map(|device| [(*device, Program::FromPeer), (*device, Program::ToPeer)]),
        );
        self.attacher.apply(handle, topology, &hooks, read_back).await?;
        Ok(closed)
    }

    /// The alias that the network on `device` was last given, also by an earlier process.
    pub fn alias_on(&self, device: u32) -> Option<Alias> {
        self.aliases.on(device)
    }

    pub async fn remove(self, handle: &Handle) -> Result<()> {
        remove(self.pins, handle).await
    }
}

/// Detaches every program and frees the maps.
pub async fn remove(pins: Pins, handle: &Handle) -> Result<()> {
    attach::detach_all(&pins.links(), handle, &Topology::read(handle).await?).await?;
    pins.remove()
}

fn load(pins: &Pins) -> Result<(Attacher, Policies, FamilyTables<V4>, FamilyTables<V6>)> {
    // The programs read no kernel structures, so the kernel's BTF is not needed.
    let mut ebpf: Ebpf =
        EbpfLoader::new().btf(None).default_map_pin_directory(pins.maps()).load(OBJECT)?;
    let (policies, v4, v6) =
        (Policies::open(&mut ebpf)?, FamilyTables::open(pins)?, FamilyTables::open(pins)?);
    let (approver, sweeper) =
        (leases::Approver::open(&mut ebpf, pins)?, sweep::Sweeper::open(pins)?);
    let attacher = Attacher::new(ebpf, pins.links())?;
    let thread = |name: &str| std::thread::Builder::new().name(name.to_owned());
    thread("leases").spawn(move || approver.run()).context("starting a thread")?;
    thread("sweep").spawn(move || sweeper.run()).context("starting a thread")?;
    Ok((attacher, policies, v4, v6))
}

/// The clock of the programs, in nanoseconds.
fn now() -> u64 {
    let time = nix::time::clock_gettime(nix::time::ClockId::CLOCK_MONOTONIC_COARSE);
    time.map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}
