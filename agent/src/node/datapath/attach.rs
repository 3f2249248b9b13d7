//! Puts programs on devices: tcx links on Linux 6.6 and later, clsact filters before that.
//!
//! The folder of links lists what is attached, as `<device index>-<program>`: a pinned link for tcx,
//! an empty folder for a filter. A program that is there already is replaced in one step.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use aya::util::KernelVersion;
use futures::TryStreamExt;
use netlink_packet_route::tc::{self as netlink_tc, TcAttribute, TcFilterBpfOption, TcOption};
use rtnetlink::Handle;

use super::syscall::tcx_programs;
use crate::node::topology::{Link, Topology};
use crate::node::uplinks::Program;

/// Our filters run first, and hand on what is not theirs. The handle spells "wgn".
const PRIORITY: u16 = 1;
const HANDLE: TcHandle = TcHandle::new(0x77, 0x676e);
/// In place of a program's name: we added the device's clsact qdisc.
const QDISC: &str = "clsact";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HookState {
    First,
    /// Someone had removed it or put a program before it, and it was put back then.
    Repaired(Instant),
    /// Another filter runs before it, and may keep packets from it.
    Behind,
    Failed(String),
}

/// By device index.
pub type Hooks = BTreeMap<(u32, Program), HookState>;

pub struct Attacher {
    ebpf: Ebpf,
    folder: PathBuf,
    has_tcx: bool,
    /// The hooks that this process has dealt with.
    hooks: Hooks,
}

impl Attacher {
    pub fn new(ebpf: Ebpf, folder: PathBuf) -> Result<Self> {
        let has_tcx =
            KernelVersion::current().is_ok_and(|found| found >= KernelVersion::new(6, 6, 0));
        let mut attacher = Self { ebpf, folder, has_tcx, hooks: Hooks::new() };
        // The pair for devices without a link header is loaded if the node has one.
        for program in
            [Program::FromPeer, Program::ToPeer, Program::FromEthernet, Program::ToEthernet]
        {
            attacher.loaded(program)?;
        }
        Ok(attacher)
    }

    pub async fn apply(
        &mut self,
        handle: &Handle,
        topology: &Topology,
        wanted: &BTreeSet<(u32, Program)>,
        read_back: bool,
    ) -> Result<()> {
        if !read_back && self.hooks.keys().eq(wanted) {
            return Ok(());
        }
        for hook @ (index, program) in wanted {
            let before = self.hooks.get(hook).cloned();
            let Some(link) = topology.link(*index).filter(|_| read_back || before.is_none()) else {
                continue;
            };
            let is_current =
                before.as_ref().is_some_and(|state| !matches!(state, HookState::Failed(_)));
            let attached = match self.has_tcx {
                true => self.attach_link(link, *program),
                false => self.attach_filter(handle, link, *program, is_current).await,
            };
            let what = format!("{} on {}", program.name(), link.name);
            let state = match (attached.with_context(|| format!("attaching {what}")), before) {
                (Ok(Found::Missing), _) if is_current => {
                    tracing::warn!("{what} had been removed or displaced, and is back");
                    HookState::Repaired(Instant::now())
                }
                (Ok(Found::Behind), _) => HookState::Behind,
                (Ok(_), Some(repaired @ HookState::Repaired(_))) => repaired,
                (Ok(_), _) => HookState::First,
                (Err(error), _) if link.is_ours() => return Err(error),
                // A pod's device may vanish at any moment, and must not stop the others.
                (Err(error), before) => {
                    let is_news = !matches!(before, Some(HookState::Failed(_)));
                    if is_news && nix::net::if_::if_indextoname(*index).is_ok() {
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
        detach_except(&self.folder, handle, topology, wanted).await
    }

    pub fn hooks(&self) -> Hooks {
        self.hooks.clone()
    }

    fn loaded(&mut self, program: Program) -> Result<&mut SchedClassifier> {
        let found = self.ebpf.program_mut(program.name()).context("a program is missing")?;
        let classifier: &mut SchedClassifier = found.try_into()?;
        if classifier.fd().is_err() {
            classifier.load().with_context(|| format!("loading {}", program.name()))?;
        }
        Ok(classifier)
    }

    fn attach_link(&mut self, device: &Link, program: Program) -> Result<Found> {
        let path = entry(&self.folder, device.index, program.name());
        let classifier = self.loaded(program)?;
        // This fails if the link has lost its device, and does nothing if it has our program.
        if let Ok(pinned) = PinnedLink::from_pin(&path)
            && let Ok(id) = classifier.attach_to_link(FdLink::from(pinned).try_into()?)
        {
            classifier.take_link(id)?;
            if tcx_programs(device.index, program.is_ingress())?.first()
                == Some(&classifier.info()?.id())
            {
                return Ok(Found::InPlace);
            }
            // A hook takes a program only once, so a second copy goes in front before this one goes.
            classifier.unload()?;
            classifier.load()?;
        }
        let first = TcAttachOptions::TcxOrder(LinkOrder::first());
        let id = classifier.attach_with_options(&device.name, direction(program), first)?;
        let link = FdLink::try_from(classifier.take_link(id)?)?;
        fs::remove_file(&path).ok();
        link.pin(path)?;
        Ok(Found::Missing)
    }

    /// `is_current` says that a filter with our program's name has this process's program.
    async fn attach_filter(
        &mut self,
        handle: &Handle,
        device: &Link,
        program: Program,
        is_current: bool,
    ) -> Result<Found> {
        match qdisc(handle, device.index).await?.as_deref() {
            None => {
                fs::create_dir_all(entry(&self.folder, device.index, QDISC))?;
                tc::qdisc_add_clsact(&device.name)?;
            }
            // The kernel would put an egress filter on that qdisc's ingress.
            Some("ingress") if !program.is_ingress() => {
                bail!("it has an ingress qdisc in place of clsact")
            }
            Some(_) => {}
        }
        let mut all = filters(handle, device.index, direction(program)).await?;
        // Each priority is listed too, with no handle.
        all.retain(|filter| u32::from(filter.header.handle) != 0);
        let place =
            all.iter().position(|filter| u32::from(filter.header.handle) == u32::from(HANDLE));
        let is_there = place.is_some();
        if let Some(place) = place.filter(|place| is_current && runs(&all[*place], program)) {
            return Ok(if place == 0 { Found::InPlace } else { Found::Behind });
        }
        fs::create_dir_all(entry(&self.folder, device.index, program.name()))?;
        let classifier = self.loaded(program)?;
        let id = if is_there {
            let filter = SchedClassifierLink::attached(
                &device.name,
                direction(program),
                PRIORITY,
                HANDLE,
                None,
            )?;
            classifier.attach_to_link(filter)?
        } else {
            let options = NlOptions { priority: PRIORITY, handle: HANDLE, classid: None };
            classifier.attach_with_options(
                &device.name,
                direction(program),
                TcAttachOptions::Netlink(options),
            )?
        };
        // aya removes a filter when its link is dropped. The link holds no resources.
        std::mem::forget(classifier.take_link(id)?);
        Ok(Found::Missing)
    }
}

/// How a hook was found. Afterwards it has our program.
enum Found {
    InPlace,
    Behind,
    Missing,
}

fn runs(filter: &netlink_tc::TcMessage, program: Program) -> bool {
    let is_its_name = |option: &TcOption| matches!(option, TcOption::Bpf(TcFilterBpfOption::ProgName(name)) if name.starts_with(program.name()));
    let mut attributes = filter.attributes.iter();
    attributes.any(
        |attribute| matches!(attribute, TcAttribute::Options(all) if all.iter().any(is_its_name)),
    )
}

pub async fn detach_all(folder: &Path, handle: &Handle, topology: &Topology) -> Result<()> {
    match folder.exists() {
        true => detach_except(folder, handle, topology, &BTreeSet::new()).await,
        false => Ok(()),
    }
}

async fn detach_except(
    folder: &Path,
    handle: &Handle,
    topology: &Topology,
    wanted: &BTreeSet<(u32, Program)>,
) -> Result<()> {
    let mut listed = Vec::new();
    for file in fs::read_dir(folder)? {
        let file = file?;
        let name = file.file_name().to_string_lossy().into_owned();
        let Some((Ok(index), what)) =
            name.split_once('-').map(|(index, what)| (index.parse::<u32>(), what))
        else {
            continue;
        };
        let program = Program::ALL.into_iter().find(|program| program.name() == what);
        listed.push((what == QDISC, index, program, file.path()));
    }
    // A qdisc goes after its filters.
    listed.sort();
    for (is_qdisc, index, program, path) in listed {
        let is_wanted = match program {
            Some(program) => wanted.contains(&(index, program)),
            None => is_qdisc && wanted.iter().any(|(device, _)| *device == index),
        };
        if is_wanted {
            continue;
        }
        if !path.is_dir() {
            fs::remove_file(path)?;
            continue;
        }
        // The device may have gone since it was listed, and its filters with it.
        match (topology.link(index), program) {
            (Some(link), Some(program)) => {
                _ = tc::qdisc_detach_program(&link.name, direction(program), program.name())
            }
            (Some(_), None) if is_qdisc => _ = remove_qdisc_if_empty(handle, index).await,
            _ => {}
        }
        fs::remove_dir(path)?;
    }
    Ok(())
}

fn entry(folder: &Path, device: u32, what: &str) -> PathBuf {
    folder.join(format!("{device}-{what}"))
}

fn direction(program: Program) -> TcAttachType {
    if program.is_ingress() { TcAttachType::Ingress } else { TcAttachType::Egress }
}

/// The kind of the qdisc that holds the device's filters.
async fn qdisc(handle: &Handle, device: u32) -> Result<Option<String>> {
    let all: Vec<_> = handle.qdisc().get().execute().try_collect().await?;
    let found = all.into_iter().find(|qdisc| {
        qdisc.header.index as u32 == device && qdisc.header.parent == netlink_tc::TcHandle::CLSACT
    });
    Ok(found.into_iter().flat_map(|qdisc| qdisc.attributes).find_map(|attribute| match attribute {
        TcAttribute::Kind(kind) => Some(kind),
        _ => None,
    }))
}

async fn filters(
    handle: &Handle,
    device: u32,
    direction: TcAttachType,
) -> Result<Vec<netlink_tc::TcMessage>> {
    let request = handle.traffic_filter(device as i32).get();
    let request =
        if direction == TcAttachType::Ingress { request.ingress() } else { request.egress() };
    Ok(request.execute().try_collect().await?)
}

async fn remove_qdisc_if_empty(handle: &Handle, device: u32) -> Result<()> {
    for direction in [TcAttachType::Ingress, TcAttachType::Egress] {
        if !filters(handle, device, direction).await?.is_empty() {
            return Ok(());
        }
    }
    let mut request = handle.qdisc().del(device as i32);
    request.message_mut().header.parent = netlink_tc::TcHandle::CLSACT;
    Ok(request.execute().await?)
}
