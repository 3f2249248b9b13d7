//! Holds a million flows open on one gateway.

use std::fs;

use anyhow::{Context, Result, ensure};
use wgnode_abi::Counter;

use super::gateway::{Gateway, Path};
use super::load::{Between, Load, Traffic};
use super::measure::Workload;
use super::rig::PEERS;
use super::tables;
use crate::bench::procfs::{maps_mib, resident_mib};
use crate::bench::report::Report;

const FLOWS: u32 = 1_000_000;
const MAX_FLOWS: u32 = 1 << 20;

pub fn run(report: &mut Report) -> Result<()> {
    eprintln!("==> A million open flows");
    // Conntrack's limit is the machine's, and not a test's to raise. A full table would drop new flows.
    let limit = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_max").unwrap_or_default();
    let has_room = limit.trim().parse().is_ok_and(|limit: u32| limit >= MAX_FLOWS);
    let path =
        if has_room { Path::WgnodeWithRoom(MAX_FLOWS) } else { Path::WgnodeAlone(MAX_FLOWS) };
    let gateway = Gateway::build(path, PEERS)?;
    let agent = gateway.agent()?.context("the gateway does not run wgnode")?;
    let resident = || resident_mib(&fs::read_to_string(format!("/proc/{agent}/status"))?);

    let traffic =
        Traffic { flows: FLOWS, between: Between::PeersAndAllDestinations, ..Traffic::DEFAULT };
    let (empty, mut load) = (resident()?, Load::open(&gateway, traffic)?);
    let (before, mut replies) = (gateway.tunnel.sent()?, 0);
    for turn in 0..load.turns_for_all() {
        replies += load.turn(turn)?.sent[1] as u64;
    }
    let (delivered, opened) =
        (gateway.tunnel.sent()? - before, tables::count(&gateway, Counter::Opened)?);
    ensure!(delivered >= replies, "only {delivered} of {replies} replies reached their peers");
    ensure!(opened == u64::from(FLOWS), "{opened} flows were opened for {FLOWS}");

    report.add("million_flows_maps_mib", "All maps with a million open flows", maps_mib(agent)?);
    report.add(
        "million_flows_agent_growth_mib",
        "What they add to the agent's memory",
        resident()? - empty,
    );
    let tracked = gateway.conntrack_entries().unwrap_or(0) as f64;
    report.add("million_flows_conntrack_entries", "How many of them conntrack tracked", tracked);
    Ok(())
}
