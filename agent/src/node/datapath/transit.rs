//! Loads and attaches the transit programs. They are filters of clsact on every kernel, since those need no pin to
//! outlive the process, and run after all of tcx's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail};
use aya::maps::{Array, MapData};
use aya::programs::tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle};
use aya::programs::{Link as _, SchedClassifier, TcAttachType};
use aya::{Ebpf, EbpfLoader};
use ipnetwork::IpNetwork;
use rtnetlink::Handle;
use wgnode_abi::V6;
use wgnode_abi::transit::{Destination, kind};
use wgnode_core::cluster_routes::Target;

use super::addresses::widened;
use super::pins::take_unpinned;
use super::qdisc::{filters, qdisc};
use super::table::{PrefixTable, Table};
use crate::node::topology::Link;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../ebpf/transit.bpf.o");

const RECEIVE: &str = "wgt_receive";
const SEND: &str = "wgt_send";
const DIVERT: &str = "wgt_divert";
/// Right behind the NAT's filters.
const PRIORITY: u16 = 2;
/// "wgt" in ASCII.
const FILTER: TcHandle = TcHandle::new(0x77, 0x6774);

pub struct TransitPrograms {
    ebpf: Ebpf,
    prefixes: PrefixTable<V6, Destination>,
    tunnels: Table<u32, u32>,
    device: Array<MapData, u32>,
    /// The hooks that have this process's programs, and not an earlier one's.
    attached: BTreeSet<(u32, &'static str)>,
}

impl TransitPrograms {
    /// Only a gateway learns addresses, and keeps them at `pin` over a restart.
    pub fn load(pin: Option<&Path>) -> Result<Self> {
        let mut loader = EbpfLoader::new();
        match pin {
            Some(pin) => loader.btf(None).map_pin_path("learned", pin),
            None => loader.btf(None).map_max_entries("learned", 1),
        };
        let mut ebpf = loader.load(OBJECT)?;
        for name in [RECEIVE, SEND, DIVERT] {
            program(&mut ebpf, name)?.load().with_context(|| format!("loading {name}"))?;
        }
        Ok(Self {
            prefixes: Table::of_trie(take_unpinned(&mut ebpf, "prefixes")?)?,
            tunnels: Table::of_hash_map(take_unpinned(&mut ebpf, "tunnels")?)?,
            device: take_unpinned(&mut ebpf, "device")?,
            ebpf,
            attached: BTreeSet::new(),
        })
    }

    pub fn write(
        &mut self,
        device: u32,
        targets: &BTreeMap<IpNetwork, Target>,
        tunnels: impl Iterator<Item = u32>,
    ) -> Result<()> {
        self.device.set(0, device, 0)?;
        self.tunnels.replace(tunnels.map(|device| (device, 1)).collect())?;
        let entries = targets.iter().map(|(prefix, target)| {
            let bits = u32::from(prefix.prefix()) + if prefix.is_ipv4() { 96 } else { 0 };
            ((bits, widened(prefix.ip())), destination(*target))
        });
        self.prefixes.replace(entries.collect()).context("writing the map of prefixes")
    }

    /// Filters the transit device, and diverts packets from the `uplinks`.
    pub async fn attach(
        &mut self,
        handle: &Handle,
        device: &Link,
        uplinks: &[&Link],
    ) -> Result<()> {
        self.attach_one(handle, device, RECEIVE, TcAttachType::Ingress).await?;
        self.attach_one(handle, device, SEND, TcAttachType::Egress).await?;
        for uplink in uplinks {
            self.attach_one(handle, uplink, DIVERT, TcAttachType::Egress).await?;
        }
        Ok(())
    }

    async fn attach_one(
        &mut self,
        handle: &Handle,
        link: &Link,
        name: &'static str,
        direction: TcAttachType,
    ) -> Result<()> {
        let attach = async {
            let exists = has_filter(handle, link, direction).await?;
            if exists && self.attached.contains(&(link.index, name)) {
                return Ok(());
            }
            match qdisc(handle, link.index).await?.as_deref() {
                None => tc::qdisc_add_clsact(&link.name)?,
                Some("ingress") => bail!("it has an ingress qdisc: replace that by clsact"),
                Some(_) => {}
            }
            let classifier = program(&mut self.ebpf, name)?;
            let id = if exists {
                classifier.attach_to_link(filter_on(link, direction)?)?
            } else {
                let options = NlOptions { priority: PRIORITY, handle: FILTER, classid: None };
                let options = TcAttachOptions::Netlink(options);
                classifier.attach_with_options(&link.name, direction, options)?
            };
            // aya removes a filter when its link is dropped. The link holds no resources.
            std::mem::forget(classifier.take_link(id)?);
            self.attached.insert((link.index, name));
            Ok(())
        };
        attach.await.with_context(|| format!("attaching {name} to {}", link.name))
    }
}

/// Takes the diverting filter off those of the `links` that have it.
pub async fn remove_transit_filters(handle: &Handle, links: &[Link]) -> Result<()> {
    for link in links {
        if has_filter(handle, link, TcAttachType::Egress).await.unwrap_or(false) {
            filter_on(link, TcAttachType::Egress)?.detach()?;
        }
    }
    Ok(())
}

fn destination(target: Target) -> Destination {
    let (kind, node) = match target {
        Target::Served => (kind::SERVED, None),
        Target::Remote(gateway) => (kind::REMOTE, gateway),
        Target::Tunnel => (kind::TUNNEL, None),
        Target::Node(node) => (kind::NODE, Some(node)),
        Target::Pods(node) => (kind::PODS, Some(node)),
    };
    Destination { kind, node: node.map(widened).unwrap_or_default() }
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier> {
    let found = ebpf.program_mut(name).with_context(|| format!("the eBPF object has no {name}"))?;
    Ok(found.try_into()?)
}

fn filter_on(link: &Link, direction: TcAttachType) -> Result<SchedClassifierLink> {
    Ok(SchedClassifierLink::attached(&link.name, direction, PRIORITY, FILTER, None)?)
}

async fn has_filter(handle: &Handle, link: &Link, direction: TcAttachType) -> Result<bool> {
    let all = filters(handle, link.index, direction).await?;
    Ok(all.iter().any(|filter| u32::from(filter.header.handle) == u32::from(FILTER)))
}
