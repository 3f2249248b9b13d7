//! Measures several loads in short interleaved turns, so that machine noise affects all alike.

use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::load::Load;

/// Packets each way in one turn, and turns in a round.
const BURST: usize = 1600;
const TURNS: usize = 16;

/// One load in one round, for each direction.
#[derive(Clone, Copy)]
pub struct Sample {
    /// CPU time for each packet that was sent.
    pub nanoseconds: [f64; 2],
    /// The share of the sent packets that left by the right device.
    pub delivered: [f64; 2],
}

impl Sample {
    /// The cost per delivered packet, less the benchmark's overhead. The cost of dropped packets is
    /// charged to the delivered ones, so dropping cannot make a path look cheaper.
    pub fn net_of(&self, harness: &Self) -> [f64; 2] {
        [0, 1].map(|direction| {
            (self.nanoseconds[direction] - harness.nanoseconds[direction])
                / self.delivered[direction].min(1.0)
        })
    }
}

/// For each load, one sample per round. A warm-up round, in which flows are offloaded, is not
/// counted.
pub fn measure(loads: &[Load<'_>], rounds: u32, writers: usize) -> Result<Vec<Vec<Sample>>> {
    let mut samples = vec![Vec::new(); loads.len()];
    for round in 0..=rounds as usize {
        let before: Vec<_> = loads.iter().map(Load::delivered).collect::<Result<_>>()?;
        let mut spent = vec![[Duration::ZERO; 2]; loads.len()];
        for turn in round * TURNS..(round + 1) * TURNS {
            for (load, spent) in loads.iter().zip(&mut spent) {
                let flows = load.packets[0].len();
                // Two writers share no flow, as two queues of a network card do not.
                let burst = |writer| {
                    load.burst(
                        (turn * BURST..(turn + 1) * BURST)
                            .map(move |n| (n * writers + writer) % flows),
                    )
                };
                for time in on_cpus(writers, &burst)? {
                    *spent = [spent[0] + time[0], spent[1] + time[1]];
                }
            }
        }
        let sent = (BURST * TURNS * writers) as f64;
        for (((load, before), spent), samples) in
            loads.iter().zip(before).zip(spent).zip(&mut samples).filter(|_| round > 0)
        {
            let after = load.delivered()?;
            let delivered =
                [0, 1].map(|direction| (after[direction] - before[direction]) as f64 / sent);
            samples.push(Sample {
                nanoseconds: spent.map(|time| time.as_nanos() as f64 / sent),
                delivered,
            });
        }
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
        let harness = Sample { nanoseconds: [100.0; 2], delivered: [0.0; 2] };
        let path = Sample { nanoseconds: [300.0, 150.0], delivered: [1.0, 0.1] };
        assert_eq!(path.net_of(&harness), [200.0, 500.0]);
    }
}
