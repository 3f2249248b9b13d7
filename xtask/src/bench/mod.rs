//! `cargo xtask bench`: what one packet costs a gateway, beside netfilter in the same run.
//! docs/performance.md has the method.

mod devices;
mod packets;
mod report;
mod rig;
mod rules;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use self::report::Report;
use self::rig::{Path, Rig};
use crate::{cargo, privileged};

#[derive(clap::Args)]
pub struct Args {
    /// How often each path is measured
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

pub fn run(args: &Args) -> Result<()> {
    privileged::after_build(cargo::release_binary, || {
        eprintln!("==> Building {} gateways", Path::ALL.len());
        let rigs = Path::ALL.map(Rig::build).into_iter().collect::<Result<Vec<_>>>()?;
        // After the agents have started, which would inherit it.
        stay_on_one_cpu()?;
        let mut report = Report::default();
        for round in 1..=args.rounds {
            eprintln!("==> Round {round} of {}", args.rounds);
            for rig in &rigs {
                report.add(rig.path, rig.measure()?);
            }
        }
        match args.output {
            Format::Table => print!("{}", report.table()),
            Format::Json => println!("{:#}", report.json()),
        }
        report.ensure_direct_path_is_cheaper()
    })
}

fn stay_on_one_cpu() -> Result<()> {
    let (this_thread, mut one) = (Pid::from_raw(0), CpuSet::new());
    let allowed = sched_getaffinity(this_thread)?;
    one.set((0..CpuSet::count()).rfind(|cpu| allowed.is_set(*cpu) == Ok(true)).unwrap_or(0))?;
    Ok(sched_setaffinity(this_thread, &one)?)
}
