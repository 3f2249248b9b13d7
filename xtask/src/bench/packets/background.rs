//! The CPU time that packets cost outside the thread that writes them.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;

use super::gateway::Gateway;
use crate::bench::procfs::{FLOW_THREADS, thread_time};

/// The CPU time so far of a gateway's agent.
#[derive(Clone, Copy, Default)]
pub struct AgentTime {
    /// That of the threads whose work grows with the traffic.
    for_flows: Duration,
    all: Duration,
}

impl AgentTime {
    pub fn of(gateway: &Gateway) -> Result<Self> {
        let Some(agent) = gateway.agent()? else { return Ok(Self::default()) };
        let for_flows = thread_time(agent, &FLOW_THREADS)?;
        Ok(Self { for_flows, all: clock_getcpuclockid(Pid::from_raw(agent as i32))?.now()?.into() })
    }

    /// What the gateway's packets are charged, if they took `share` of the time since `earlier`. The
    /// threads that work for flows count whole. The others run on timers, also while a rival has its
    /// turn, so they count for that share.
    pub fn charged_since(self, earlier: Self, share: f64) -> Duration {
        let for_flows = self.for_flows - earlier.for_flows;
        for_flows + (self.all - earlier.all).saturating_sub(for_flows).mul_f64(share.min(1.0))
    }
}

/// The kernel's own threads, which run deferred work: softirqs, RCU callbacks and conntrack's expiry.
pub struct KernelThreads(Vec<ClockId>);

impl KernelThreads {
    pub fn find() -> Result<Self> {
        let names = ["ksoftirqd", "kworker", "rcu", "irq_work"];
        let clock = |entry: fs::DirEntry| {
            let name = fs::read_to_string(entry.path().join("comm")).ok()?;
            let id = entry.file_name().to_str()?.parse().ok()?;
            names.iter().find(|start| name.starts_with(**start))?;
            clock_getcpuclockid(Pid::from_raw(id)).ok()
        };
        Ok(Self(fs::read_dir("/proc")?.flatten().filter_map(clock).collect()))
    }

    /// The result of `work`, and the time that the threads took meanwhile.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> (T, Duration) {
        // A worker may exit at any time.
        let now = |clock: &ClockId| clock.now().ok().map(Duration::from);
        let before: Vec<_> = self.0.iter().map(now).collect();
        let result = work();
        let spent = |(clock, before): (&ClockId, Option<_>)| now(clock)?.checked_sub(before?);
        (result, self.0.iter().zip(before).filter_map(spent).sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_for_flows_is_charged_whole_and_timers_for_the_gateways_own_turns() {
        let time = |for_flows, all| AgentTime {
            for_flows: Duration::from_secs(for_flows),
            all: Duration::from_secs(all),
        };
        assert_eq!(time(4, 21).charged_since(time(1, 10), 0.25), Duration::from_secs(3 + 2));
    }
}
