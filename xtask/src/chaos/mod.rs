//! `cargo xtask chaos`: injects seeded faults into a cluster with a real API server and the
//! kernel's WireGuard, while stock clients send. After each fault the gateways must match the
//! resources, and clients that the fault was not aimed at must have lost no packet.

mod bystanders;
mod checks;
mod faults;
mod gateways;
mod testbed;

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result};
use fastrand::Rng;
use wgnode_lab::tools;
use wgnode_lab::vm::Kernel;

use self::checks::Checker;
use self::testbed::Testbed;
use crate::{cargo, privileged};

#[derive(clap::Args)]
pub struct Args {
    /// How many faults to cause. The run begins with one of each kind
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    faults: u32,
    /// The seed of an earlier run, to repeat its faults [default: random]
    #[arg(long)]
    seed: Option<u64>,
}

/// A run of this length has each kind of fault once.
pub const KINDS: usize = faults::ALL.len();

pub fn run(args: &Args) -> Result<()> {
    let build = || {
        tools::ensure(Kernel::V6_12.tools().chain(tools::CONTROL_PLANE))?;
        cargo::release_binary()
    };
    privileged::after_build(build, || {
        let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
        eprintln!("==> Starting a cluster with two gateways; the seed is {seed}");
        let mut testbed = Testbed::start()?;
        let survived = inject_faults(&mut testbed, args.faults, &mut Rng::with_seed(seed))
            .inspect_err(|_| eprintln!("{}", testbed.logs()))
            .with_context(|| format!("with the seed {seed}"))?;
        survived.iter().for_each(|(name, count)| println!("{count:>5}  {name}"));
        println!("Survived {} faults with the seed {seed}.", args.faults);
        println!(
            "Clients that no fault was aimed at got {} answers, and lost none.",
            testbed.bystanders.answered()
        );
        Ok(())
    })
}

fn inject_faults(
    testbed: &mut Testbed,
    count: u32,
    rng: &mut Rng,
) -> Result<BTreeMap<&'static str, u32>> {
    let mut checker = Checker::open(testbed).context("before the first fault")?;
    let mut survived = BTreeMap::new();
    for (number, fault) in (1..=count).zip(faults::sequence(rng.fork())) {
        let started = Instant::now();
        (fault.cause)(testbed, &mut rng.fork())
            .and_then(|()| checker.check(testbed))
            .with_context(|| format!("fault {number}, {}", fault.name))?;
        eprintln!("{number:>5}  {} ({:.1?})", fault.name, started.elapsed());
        *survived.entry(fault.name).or_default() += 1;
    }
    Ok(survived)
}
