//! Checks the process's capabilities up front, so that a missing one is named before anything is
//! changed.

use anyhow::{Context, Result, bail};

const NET_ADMIN: u32 = 12;
const SYS_ADMIN: u32 = 21;
const PERFMON: u32 = 38;
const BPF: u32 = 39;

pub fn require_privileges() -> Result<()> {
    let status =
        std::fs::read_to_string("/proc/self/status").context("reading /proc/self/status")?;
    let missing = missing(&status).context("/proc/self/status lists no capabilities")?;
    if !missing.is_empty() {
        bail!(
            "missing {}, needed to program WireGuard and eBPF: run as root, or grant them",
            missing.join(", ")
        );
    }
    Ok(())
}

/// The needed capabilities that a process lacks, from the text of its /proc/PID/status.
fn missing(status: &str) -> Option<Vec<&'static str>> {
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())?;
    let has = |capability: u32| effective >> capability & 1 == 1;
    let needed = [
        ("CAP_NET_ADMIN", has(NET_ADMIN)),
        ("CAP_BPF", has(BPF) || has(SYS_ADMIN)),
        ("CAP_PERFMON", has(PERFMON) || has(SYS_ADMIN)),
    ];
    Some(needed.into_iter().filter_map(|(name, present)| (!present).then_some(name)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sys_admin_stands_in_for_the_two_bpf_capabilities_but_not_for_net_admin() {
        let lacks = |hex| missing(&format!("CapPrm:\t1ffffffffff\nCapEff:\t{hex}\n")).unwrap();
        assert_eq!(lacks("0"), ["CAP_NET_ADMIN", "CAP_BPF", "CAP_PERFMON"]);
        assert_eq!(lacks("200000"), ["CAP_NET_ADMIN"]);
        assert_eq!(lacks("8000001000"), ["CAP_PERFMON"]);
        assert!(lacks("c000001000").is_empty());
    }
}
