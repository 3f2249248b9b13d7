//! Measures several loads in short interleaved turns, so that machine noise affects all alike.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::background::{AgentTime, KernelThreads};
use super::devices::Device;
use super::gateway::Gateway;

pub trait Workload {
    fn gateway(&self) -> &Gateway;
    /// The devices on which requests and replies arrive. Each leaves by the other's.
    fn devices(&self) -> [&Device; 2];
    fn turn(&mut self, number: usize) -> Result<Turn>;
}

/// The writers' CPU time and the number of packets, for requests and for replies.
#[derive(Clone, Copy, Default)]
pub struct Turn {
    pub spent: [Duration; 2],
    pub sent: [usize; 2],
}

impl Turn {
    pub fn and(self, other: Self) -> Self {
        Self {
            spent: [0, 1].map(|way| self.spent[way] + other.spent[way]),
            sent: [0, 1].map(|way| self.sent[way] + other.sent[way]),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Schedule {
    /// Turns that are not counted, in which flows are offloaded.
    pub warm_up: usize,
    pub rounds: usize,
    pub turns_in_round: usize,
}

/// One workload in one round. Times are nanoseconds for a round trip, which is two packets.
#[derive(Clone, Copy)]
pub struct Sample {
    /// The writers' time, for requests and for replies.
    pub written: [f64; 2],
    /// The time of the agent and of the kernel's threads.
    pub background: f64,
    /// The share of the sent packets that left by the right device.
    pub delivered: [f64; 2],
}

impl Sample {
    pub const NOTHING: Self = Self { written: [0.0; 2], background: 0.0, delivered: [0.0; 2] };

    /// The cost per delivered packet, less the benchmark's overhead. The cost of dropped packets is
    /// charged to the delivered ones, so dropping cannot make a path look cheaper.
    pub fn net_of(&self, harness: &Self) -> [f64; 2] {
        let background = (self.background - harness.background).max(0.0) / 2.0;
        [0, 1].map(|way| {
            (self.written[way] - harness.written[way] + background) / self.delivered[way].min(1.0)
        })
    }
}

/// What a workload has taken over all rounds.
#[derive(Clone, Default)]
struct Totals {
    round_trips: f64,
    written: Duration,
    kernel_threads: Duration,
}

/// For each workload, one sample per round. Work in the background comes in bursts that a median would
/// hide, so every sample has its mean over all rounds.
pub fn measure(loads: &mut [&mut dyn Workload], schedule: Schedule) -> Result<Vec<Vec<Sample>>> {
    for turn in 0..schedule.warm_up {
        loads.iter_mut().try_for_each(|load| load.turn(turn).map(drop))?;
    }
    let agent_time = |load: &&mut dyn Workload| AgentTime::of(load.gateway());
    let delivered = |load: &&mut dyn Workload| -> Result<[u64; 2]> {
        let [inside, uplink] = load.devices();
        Ok([uplink.sent()?, inside.sent()?])
    };
    let (started, agents) =
        (Instant::now(), loads.iter().map(agent_time).collect::<Result<Vec<_>>>()?);
    let (mut samples, mut totals) =
        (vec![Vec::new(); loads.len()], vec![Totals::default(); loads.len()]);
    for round in 0..schedule.rounds {
        let before = loads.iter().map(delivered).collect::<Result<Vec<_>>>()?;
        let (kernel, mut sums) = (KernelThreads::find()?, vec![Turn::default(); loads.len()]);
        for turn in 0..schedule.turns_in_round {
            for (index, load) in loads.iter_mut().enumerate() {
                let number = schedule.warm_up + round * schedule.turns_in_round + turn;
                let (turn, deferred) = kernel.during(|| load.turn(number));
                sums[index] = sums[index].and(turn?);
                totals[index].kernel_threads += deferred;
            }
        }
        for (index, (load, Turn { spent, sent })) in loads.iter().zip(sums).enumerate() {
            let (after, round_trips) = (delivered(load)?, (sent[0] + sent[1]) as f64 / 2.0);
            samples[index].push(Sample {
                written: spent.map(|time| time.as_nanos() as f64 / round_trips),
                background: 0.0,
                delivered: [0, 1]
                    .map(|way| (after[way] - before[index][way]) as f64 / sent[way] as f64),
            });
            totals[index].round_trips += round_trips;
            totals[index].written += spent[0] + spent[1];
        }
    }
    for (index, (load, totals)) in loads.iter().zip(totals).enumerate() {
        let share = totals.written.div_duration_f64(started.elapsed());
        let time = agent_time(load)?.charged_since(agents[index], share) + totals.kernel_threads;
        let background = time.as_nanos() as f64 / totals.round_trips;
        samples[index].iter_mut().for_each(|sample| sample.background = background);
    }
    Ok(samples)
}

/// Runs `work` on that many threads at once, each pinned to a CPU of its own.
pub fn on_cpus<T: Send>(
    count: usize,
    work: &(impl Fn(usize) -> Result<T> + Sync),
) -> Result<Vec<T>> {
    let (this_thread, mut cpus) = (Pid::from_raw(0), (0..CpuSet::count()).rev());
    let allowed = sched_getaffinity(this_thread)?;
    let pinned = |writer, cpu: Option<usize>| {
        let mut one = CpuSet::new();
        one.set(cpu.ok_or_else(|| anyhow!("this needs {count} CPUs"))?)?;
        sched_setaffinity(this_thread, &one)?;
        work(writer)
    };
    std::thread::scope(|scope| {
        let spawn = |writer| {
            let cpu = cpus.find(|cpu| allowed.is_set(*cpu) == Ok(true));
            scope.spawn(move || pinned(writer, cpu))
        };
        let threads: Vec<_> = (0..count).map(spawn).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a writer panicked"))?)
            .collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cost_is_net_of_the_harness_and_a_path_cannot_win_by_dropping_packets() {
        let harness = Sample { written: [100.0; 2], background: 10.0, delivered: [0.0; 2] };
        let path = Sample { written: [300.0, 150.0], background: 30.0, delivered: [1.0, 0.1] };
        assert_eq!(path.net_of(&harness), [210.0, 600.0]);
    }
}
