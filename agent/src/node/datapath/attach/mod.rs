//! Keeps the programs attached to devices: with tcx links on Linux 6.6 and later, and as clsact
//! filters before that. An earlier process's program is replaced atomically.

mod clsact;
mod records;
mod state;
mod tcx;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fs, io};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::Map;
use aya::programs::SchedClassifier;
use rtnetlink::Handle;

use self::records::{Attached, program_path, qdisc_path};
use self::state::{Displacements, Found, next_state, was_attached};
pub use self::state::{HookState, Hooks};
use super::syscall::pin;
use crate::node::datapath::qdisc::remove_qdisc_if_empty;
use crate::node::topology::{Link, Topology, has_tcx};
use crate::node::uplinks::{Program, main_devices};

pub struct Attacher {
    ebpf: Ebpf,
    folder: PathBuf,
    has_tcx: bool,
    /// The hooks that this process has attached to, or tried to.
    hooks: Hooks,
    /// The tcx links. A link ends with its last pin or handle, so these keep policy in force while
    /// the pins are gone.
    links: BTreeMap<(u32, Program), Option<OwnedFd>>,
    displacements: BTreeMap<(u32, Program), Displacements>,
    /// The devices whose clsact qdisc wgnode has added.
    own_qdiscs: BTreeSet<u32>,
}

impl Attacher {
    pub fn new(mut ebpf: Ebpf, folder: PathBuf) -> Result<Self> {
        // The two programs for devices without a link header are loaded when one needs them.
        for program in
            [Program::FromPeer, Program::ToPeer, Program::FromEthernet, Program::ToEthernet]
        {
            loaded(&mut ebpf, program)?;
        }
        Ok(Self {
            ebpf,
            folder,
            has_tcx: has_tcx(),
            hooks: Hooks::new(),
            links: BTreeMap::new(),
            displacements: BTreeMap::new(),
            own_qdiscs: BTreeSet::new(),
        })
    }

    pub fn object(&mut self) -> &mut Ebpf {
        &mut self.ebpf
    }

    /// Attaches the `wanted` programs, then detaches all others of ours. It checks the hooks of the
    /// tunnels and the main uplinks each time, since all traffic depends on them, and the others with `read_back`.
    pub async fn apply(
        &mut self,
        handle: &Handle,
        topology: &Topology,
        wanted: &BTreeSet<(u32, Program)>,
        read_back: bool,
    ) -> Result<()> {
        let has_changed = !self.hooks.keys().eq(wanted);
        let main = main_devices(topology);
        for hook @ (index, program) in wanted {
            let before = self.hooks.get(hook).cloned();
            let Some(link) = topology.link(*index).filter(|link| {
                read_back || link.is_ours() || main.contains(index) || before.is_none()
            }) else {
                continue;
            };
            let was_attached = was_attached(before.as_ref());
            let found = self.attach(handle, link, *program, was_attached).await;
            let what = format!("{} on {}", program.name(), link.name);
            let state = match found.with_context(|| format!("attaching {what}")) {
                Ok(found) => {
                    if found != Found::InPlace && was_attached && before != Some(HookState::Behind)
                    {
                        tracing::warn!("{what} was removed or displaced, and has been restored");
                    }
                    match self.displacements.entry(*hook).or_default().note(found, Instant::now()) {
                        true => HookState::Behind,
                        false => next_state(before.as_ref(), found, Instant::now()),
                    }
                }
                // A device can be deleted at any moment, which must not hold up the others.
                Err(error) => {
                    let is_new_failure = !matches!(before, Some(HookState::Failed(_)));
                    if is_new_failure
                        && !link.is_ours()
                        && nix::net::if_::if_indextoname(*index).is_ok()
                    {
                        tracing::error!(
                            "{error:#}; peers' packets are not translated on that device"
                        );
                    }
                    HookState::Failed(format!("{error:#}"))
                }
            };
            self.hooks.insert(*hook, state);
        }
        self.hooks.retain(|hook, _| wanted.contains(hook));
        self.links.retain(|hook, _| wanted.contains(hook));
        self.displacements.retain(|hook, _| wanted.contains(hook));
        self.own_qdiscs.retain(|device| wanted.iter().any(|hook| hook.0 == *device));
        match read_back || has_changed {
            true => detach_except(&self.folder, handle, topology, wanted).await,
            false => Ok(()),
        }
    }

    /// Records the attached programs again whose files are missing. Returns how many that were.
    pub fn restore_pins(&mut self) -> Result<usize> {
        let mut restored = 0;
        for device in &self.own_qdiscs {
            fs::create_dir_all(qdisc_path(&self.folder, *device))?;
        }
        for (hook @ (device, program), state) in &mut self.hooks {
            let path = program_path(&self.folder, *device, *program);
            match self.links.get(hook) {
                _ if path.exists() => continue,
                Some(Some(link)) => pin(link, &path)?,
                None if !self.has_tcx && was_attached(Some(state)) => fs::create_dir_all(path)?,
                _ => continue,
            }
            if matches!(state, HookState::First | HookState::Repaired(_)) {
                *state = HookState::Repaired(Instant::now());
            }
            restored += 1;
        }
        Ok(restored)
    }

    /// Why one of our programs is not the first on the device, if one is not.
    pub fn failure_on(&self, device: &Link) -> Option<String> {
        let mut hooks = self.hooks.iter().filter(|((index, _), _)| *index == device.index);
        hooks.find_map(|((_, program), state)| match state {
            HookState::Failed(cause) => Some(cause.clone()),
            HookState::Behind => Some(format!(
                "another program keeps getting before {} on {}",
                program.name(),
                device.name
            )),
            HookState::First | HookState::Repaired(_) => None,
        })
    }

    pub fn maps(&self) -> impl Iterator<Item = (&str, &Map)> {
        self.ebpf.maps()
    }

    pub fn hooks(&self) -> Hooks {
        self.hooks.clone()
    }

    async fn attach(
        &mut self,
        handle: &Handle,
        link: &Link,
        program: Program,
        was_attached: bool,
    ) -> Result<Found> {
        let (classifier, folder) = (loaded(&mut self.ebpf, program)?, &self.folder);
        if !self.has_tcx {
            let found =
                clsact::attach(classifier, handle, folder, link, program, was_attached).await;
            self.own_qdiscs.extend(qdisc_path(folder, link.index).exists().then_some(link.index));
            return found;
        }
        let held = self.links.entry((link.index, program)).or_default();
        tcx::attach(classifier, folder, link, program, held)
    }
}

/// The program, loaded into the kernel if it is not yet.
fn loaded(ebpf: &mut Ebpf, program: Program) -> Result<&mut SchedClassifier> {
    let name = program.name();
    let found =
        ebpf.program_mut(name).with_context(|| format!("the eBPF object has no program {name}"))?;
    let classifier: &mut SchedClassifier = found.try_into()?;
    if classifier.fd().is_err() {
        classifier.load().with_context(|| format!("loading {name}"))?;
    }
    Ok(classifier)
}

pub async fn detach_all(folder: &Path, handle: &Handle, topology: &Topology) -> Result<()> {
    detach_except(folder, handle, topology, &BTreeSet::new()).await
}

async fn detach_except(
    folder: &Path,
    handle: &Handle,
    topology: &Topology,
    wanted: &BTreeSet<(u32, Program)>,
) -> Result<()> {
    let files = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        files => files?,
    };
    let names = files
        .map(|file| Ok(file?.file_name().to_string_lossy().into_owned()))
        .collect::<io::Result<Vec<_>>>()?;
    for record in records::unwanted(names, wanted) {
        let path = folder.join(&record.name);
        // Unpinning a tcx link detaches its program.
        if !path.is_dir() {
            fs::remove_file(path)?;
            continue;
        }
        // Errors are ignored: the device may have been deleted since it was listed, filters and all.
        match (topology.link(record.device), record.what) {
            (Some(link), Attached::Program(program)) => _ = clsact::detach(link, program),
            (Some(link), Attached::Qdisc) => _ = remove_qdisc_if_empty(handle, link.index).await,
            _ => {}
        }
        fs::remove_dir(path)?;
    }
    Ok(())
}
