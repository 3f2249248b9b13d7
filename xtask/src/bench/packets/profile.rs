//! The run time of each eBPF program, from the kernel's BPF statistics.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::loaded_programs;
use aya::sys::{Stats, enable_stats};

use super::gateway::Gateway;
use super::load::{Load, Traffic};
use super::results::Results;

/// Nanoseconds per packet, by program, including the kernel's reads of the clock. Empty on a kernel
/// without tcx.
pub fn profile(gateway: &Gateway) -> Result<BTreeMap<String, f64>> {
    let links = gateway
        .wgnode
        .as_ref()
        .context("the gateway to profile does not run wgnode")?
        .bpf_dir()
        .join("links");
    let id = |file: std::fs::DirEntry| {
        Some(FdLink::from(PinnedLink::from_pin(file.path()).ok()?).info().ok()?.program_id())
    };
    let ours: Vec<u32> = std::fs::read_dir(links)?.flatten().filter_map(id).collect();
    let _counting = enable_stats(Stats::RunTime)?;
    Results::of_loads(vec![Load::open(gateway, Traffic::DEFAULT)?], 3)?;
    let programs = loaded_programs()
        .flatten()
        .filter(|program| ours.contains(&program.id()) && program.run_count() > 0);
    let cost = |program: aya::programs::ProgramInfo| {
        (
            program.name_as_str().unwrap_or_default().to_owned(),
            program.run_time().as_nanos() as f64 / program.run_count() as f64,
        )
    };
    Ok(programs.map(cost).collect())
}
