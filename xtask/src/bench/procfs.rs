//! Reads a process's CPU time and memory from `/proc`.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

/// The agent's thread that approves offloads.
pub const OFFLOAD_THREAD: &str = "offload";
/// The agent's threads whose work grows with the number of flows.
pub const FLOW_THREADS: [&str; 3] = [OFFLOAD_THREAD, "sweep", "flow-log"];

/// The CPU time so far of a process's threads with these names.
pub fn thread_time(process: u32, names: &[&str]) -> Result<Duration> {
    let mut total = Duration::ZERO;
    for thread in fs::read_dir(format!("/proc/{process}/task"))? {
        let read = |file| fs::read_to_string(thread.as_ref().ok()?.path().join(file)).ok();
        if read("comm").is_some_and(|name| names.contains(&name.trim())) {
            let statistics =
                read("schedstat").context("this kernel keeps no scheduler statistics")?;
            total +=
                Duration::from_nanos(statistics.split(' ').next().unwrap_or_default().parse()?);
        }
    }
    Ok(total)
}

/// The resident memory in the text of `/proc/PID/status`.
pub fn resident_mib(status: &str) -> Result<f64> {
    mebibytes(status, "VmRSS:")
}

pub fn mebibytes(status: &str, field: &str) -> Result<f64> {
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .with_context(|| format!("the process status has no {field}"))?;
    Ok(line.trim().trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}

/// The memory of all BPF maps that the process has open, as the kernel accounts it.
pub fn maps_mib(process: u32) -> Result<f64> {
    let map = |entry: fs::DirEntry| {
        let text = fs::read_to_string(entry.path()).ok()?;
        let number =
            |field| text.lines().find_map(|line| line.strip_prefix(field))?.trim().parse().ok();
        number("map_id:").zip(number("memlock:"))
    };
    let entries = fs::read_dir(format!("/proc/{process}/fdinfo"))?;
    let maps: HashMap<u64, u64> = entries.flatten().filter_map(map).collect();
    Ok(maps.values().sum::<u64>() as f64 / f64::from(1 << 20))
}
