//! A gateway's tables of flows: what it costs to empty them, and how many packets went direct.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, Map, MapData, PerCpuArray};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use wgnode_abi::flow::{Flow, Owner, RESET, Tuple};
use wgnode_abi::flow_log::{LogKey, LoggedFlow};
use wgnode_abi::{Counter, V4};
use wgnode_lab::wait;

use super::background::{AgentTime, KernelThreads};
use super::gateway::{Gateway, Path};

const EXIST: u64 = 2;

fn pinned(gateway: &Gateway, name: &str) -> Result<MapData> {
    let wgnode = gateway.wgnode.as_ref().context("the gateway does not run wgnode")?;
    Ok(MapData::from_pin(wgnode.bpf_dir().join("maps").join(name))?)
}

pub fn count(gateway: &Gateway, counter: Counter) -> Result<u64> {
    let counters: PerCpuArray<_, u64> =
        Map::PerCpuArray(pinned(gateway, "counters_1")?).try_into()?;
    Ok(counters.get(&(counter as u32), 0)?.iter().sum())
}

/// The result of `work`, and the percentage of the packets meanwhile that took the direct path.
pub fn direct_percent<T>(gateway: &Gateway, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let counts =
        || anyhow::Ok([count(gateway, Counter::Direct)?, count(gateway, Counter::Kernel)?]);
    let (before, result, after) = (counts()?, work()?, counts()?);
    let [direct, kernel] = [0, 1].map(|path| (after[path] - before[path]) as f64);
    Ok((result, 100.0 * direct / (direct + kernel)))
}

pub fn nat_flows(gateway: &Gateway) -> Result<HashMap<MapData, Tuple<V4>, Flow<V4>>> {
    Ok(Map::HashMap(pinned(gateway, "flows4_1")?).try_into()?)
}

/// With `flowLog`, makes the agent write the flows that are still open, and returns the CPU time that
/// this took. Fails unless each of the `expected` flows then has one record.
pub fn write_logged_flows(gateway: &Gateway, expected: usize) -> Result<Duration> {
    let Some(wgnode) = gateway.wgnode.as_ref().filter(|_| gateway.path == Path::WgnodeWithFlowLog)
    else {
        return Ok(Duration::ZERO);
    };
    let mut flows: HashMap<_, LogKey, LoggedFlow> =
        Map::HashMap(pinned(gateway, "logged_flows_1")?).try_into()?;
    let (all, before): (Vec<_>, _) = (flows.iter().flatten().collect(), AgentTime::of(gateway)?);
    for (key, flow) in all {
        flows.insert(key, LoggedFlow { ended: [RESET; 2], ..flow }, EXIST).ok();
    }
    wait::until("the agent to write the flows", Duration::from_secs(60), || {
        Ok(flows.keys().next().is_none().then_some(()))
    })?;
    std::thread::sleep(Duration::from_millis(500));
    let (spent, mut stored) = (AgentTime::of(gateway)?.charged_since(before, 0.0), 0);
    for file in std::fs::read_dir(wgnode.state_dir().join("history"))? {
        stored += std::fs::read_to_string(file?.path())?.matches(r#""event":"flow""#).count();
    }
    ensure!(stored == expected, "{stored} of {expected} flows have a record");
    Ok(spent)
}

/// Removes every flow now, rather than in minutes, and returns the CPU time that this took. Conntrack
/// is flushed. wgnode's own flows are made to look old, so that the agent removes them.
pub fn remove_flows(gateway: &Gateway) -> Result<Duration> {
    let flush = || {
        let children = || {
            let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
            let time = usage.user_time() + usage.system_time();
            anyhow::Ok(Duration::from_micros(time.num_microseconds() as u64))
        };
        let (kernel, before) = (KernelThreads::find()?, children()?);
        let (flushed, deferred) = kernel.during(|| gateway.node.run("conntrack --flush"));
        flushed.and_then(|_| Ok(children()? - before + deferred))
    };
    // The second flush finds nothing, and so measures the command's own cost.
    let conntrack = flush()?.saturating_sub(flush()?);
    ensure!(gateway.conntrack_entries()? < 100, "conntrack was not flushed");
    if gateway.wgnode.is_none() {
        return Ok(conntrack);
    }
    let mut flows = nat_flows(gateway)?;
    let ports: HashMap<_, Tuple<V4>, Owner<V4>> =
        Map::HashMap(pinned(gateway, "ports4_1")?).try_into()?;
    let (all, before): (Vec<_>, _) = (flows.iter().flatten().collect(), AgentTime::of(gateway)?);
    for (key, flow) in all {
        // Times wrap, so that these lie far enough back on a machine that has only just started.
        let long_ago =
            0u64.wrapping_sub(Flow { sent_at: 0, answered_at: 0, ..flow }.expires_at(key.protocol));
        flows.insert(key, Flow { sent_at: long_ago, answered_at: 0, ..flow }, EXIST).ok();
    }
    wait::until("the agent to remove the flows", Duration::from_secs(60), || {
        Ok((flows.keys().next().is_none() && ports.keys().next().is_none()).then_some(()))
    })?;
    // The sweep goes on to correct the peers' quotas.
    std::thread::sleep(Duration::from_millis(500));
    Ok(conntrack + AgentTime::of(gateway)?.charged_since(before, 0.0))
}
