//! `cargo xtask chaos`: injects seeded faults into a cluster with a real API server, and into
//! `wgnode up`, while stock clients send. Access that is taken away must be gone, the gateways must
//! match the resources, and clients that a fault was not aimed at must have lost no packet.

mod bystanders;
mod checks;
mod faults;
mod folder;
mod gateways;
mod hindrances;
mod pairs;
mod sequence;
mod takeovers;
mod tally;
mod testbed;
mod victim;

use std::time::Instant;

use anyhow::{Context, Result};
use fastrand::Rng;
use wgnode_lab::tools;
use wgnode_lab::vm::Kernel;

use self::checks::Checker;
use self::faults::Fault;
use self::folder::Folder;
use self::gateways::GatewayKernel;
use self::pairs::Hindrance;
use self::tally::Tally;
use self::testbed::Testbed;
use crate::{cargo, privileged};

#[derive(clap::Args)]
pub struct Args {
    /// How many faults to cause; a pair counts as one. The run begins with one of each kind
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    faults: u32,
    /// The seed of an earlier run, to repeat its faults [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// The kernel of the cluster's gateways
    #[arg(long, value_enum, default_value = "6.12")]
    on: GatewayKernel,
}

/// One fault in this many hits `wgnode up`, and the rest the cluster.
const SHARE_OF_UP: usize = 4;

/// A run of this length has each kind of fault once.
pub const KINDS: usize = (faults::ON_ANY_KERNEL.len()
    + takeovers::ALL.len()
    + faults::WITH_KERNEL_WIREGUARD.len()
    + hindrances::ALL.len())
    * SHARE_OF_UP
    / (SHARE_OF_UP - 1);

#[derive(Clone, Copy)]
enum Kind {
    Single(&'static Fault),
    Pair(&'static Hindrance<Testbed>),
}

pub fn run(args: &Args) -> Result<()> {
    let build = || {
        let guest = Kernel::V6_12.tools().filter(|_| args.on == GatewayKernel::Guest);
        tools::ensure(guest.chain(tools::CONTROL_PLANE))?;
        cargo::release_binary()
    };
    privileged::after_build(build, || {
        let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
        eprintln!("==> Starting a cluster with two gateways, and `wgnode up`; the seed is {seed}");
        let (mut rng, count) = (Rng::with_seed(seed), args.faults as usize);
        let (own_rng, for_up) = (rng.fork(), count / SHARE_OF_UP);
        let tallies = std::thread::scope(|scope| {
            let up =
                scope.spawn(|| hit_up(for_up, own_rng).inspect_err(|error| eprintln!("{error:#}")));
            let cluster = hit_cluster(args.on, count - for_up, rng)?;
            anyhow::Ok([cluster, up.join().ok().context("the thread for `up` panicked")??])
        });
        let tallies = tallies.with_context(|| format!("with the seed {seed}"))?;
        tallies.iter().for_each(Tally::print);
        println!("Survived {count} faults with the seed {seed}.");
        let answers: u64 = tallies.iter().map(|tally| tally.answers).sum();
        println!("Clients that no fault was aimed at got {answers} answers, and lost none.");
        Ok(())
    })
}

fn hit_cluster(kernel: GatewayKernel, count: usize, mut rng: Rng) -> Result<Tally> {
    let (mut testbed, mut tally) = (Testbed::start(kernel)?, Tally::default());
    let in_kernel = faults::WITH_KERNEL_WIREGUARD.iter().filter(|_| kernel == GatewayKernel::Guest);
    let singles = faults::ON_ANY_KERNEL
        .iter()
        .chain(&takeovers::ALL)
        .chain(in_kernel)
        .map(|kind| (Kind::Single(kind), kind.weight));
    let pairs = hindrances::ALL.iter().map(|kind| (Kind::Pair(kind), kind.weight));
    let kinds = sequence::weighted(singles.chain(pairs).collect(), rng.fork());
    let mut revocations = sequence::revocations(rng.fork());
    let inject = || {
        let mut checker = Checker::open(&mut testbed).context("before the first fault")?;
        for (number, kind) in (1..=count).zip(kinds) {
            let started = Instant::now();
            let (name, revocation, outcome) = match kind {
                Kind::Single(fault) => {
                    (fault.name, None, (fault.cause)(&mut testbed, &mut rng.fork()).map(|()| None))
                }
                Kind::Pair(hindrance) => {
                    let revocation = revocations();
                    (
                        hindrance.name,
                        Some(revocation),
                        pairs::cause(&mut testbed, hindrance, revocation).map(Some),
                    )
                }
            };
            let outcome = outcome.and_then(|taken| checker.check(&mut testbed).map(|()| taken));
            tally.note(number, name, revocation, started, outcome)?;
        }
        anyhow::Ok(())
    };
    inject().inspect_err(|_| eprintln!("{}", testbed.logs()))?;
    tally.answers = testbed.bystanders.answered();
    Ok(tally)
}

fn hit_up(count: usize, mut rng: Rng) -> Result<Tally> {
    let (mut folder, mut tally) = (Folder::start()?, Tally::default());
    let kinds = folder::HINDRANCES.iter().map(|kind| (kind, kind.weight)).collect();
    let mut revocations = sequence::revocations(rng.fork());
    for (number, hindrance) in (1..=count).zip(sequence::weighted(kinds, rng)) {
        let (started, revocation) = (Instant::now(), revocations());
        let outcome = pairs::cause(&mut folder, hindrance, revocation)
            .and_then(|taken| folder.check().map(|()| Some(taken)))
            .inspect_err(|_| eprintln!("{}", folder.log()));
        tally.note(number, hindrance.name, Some(revocation), started, outcome)?;
    }
    tally.answers = folder.bystanders.answered();
    Ok(tally)
}
