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

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use wgnode_lab::tools;
use wgnode_lab::vm::Kernel;

use self::checks::Checker;
use self::faults::Fault;
use self::folder::Folder;
use self::gateways::GatewayKernel;
use self::pairs::Hindrance;
use self::sequence::Weighted;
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
    /// Cause only the kinds of fault whose names contain this text. May be repeated
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
}

impl Args {
    fn includes(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|text| name.contains(text))
    }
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
    let (in_cluster, under_up) = (cluster_kinds(args), up_kinds(args));
    ensure!(
        in_cluster.len() + under_up.len() > 0,
        "no fault's name contains any of {:?}",
        args.only
    );
    let build = || {
        let guest = Kernel::V6_12.tools().filter(|_| args.on == GatewayKernel::Guest);
        tools::ensure(guest.chain(tools::CONTROL_PLANE))?;
        cargo::release_binary()
    };
    privileged::after_build(build, || {
        let seed = args.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
        eprintln!("==> Starting a cluster with two gateways, and `wgnode up`; the seed is {seed}");
        let (mut rng, count) = (Rng::with_seed(seed), args.faults as usize);
        let own_rng = rng.fork();
        let for_up = match (in_cluster.is_empty(), under_up.is_empty()) {
            (true, _) => count,
            (_, true) => 0,
            _ => count / SHARE_OF_UP,
        };
        let tallies = std::thread::scope(|scope| {
            let up = scope.spawn(|| {
                hit_up(under_up, for_up, own_rng).inspect_err(|error| eprintln!("{error:#}"))
            });
            let cluster = hit_cluster(args.on, in_cluster, count - for_up, rng)?;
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

fn cluster_kinds(args: &Args) -> Weighted<Kind> {
    let in_kernel =
        faults::WITH_KERNEL_WIREGUARD.iter().filter(|_| args.on == GatewayKernel::Guest);
    let singles = faults::ON_ANY_KERNEL
        .iter()
        .chain(&takeovers::ALL)
        .chain(in_kernel)
        .filter(|kind| args.includes(kind.name))
        .map(|kind| (Kind::Single(kind), kind.weight));
    let pairs = hindrances::ALL.iter().filter(|kind| args.includes(kind.name));
    singles.chain(pairs.map(|kind| (Kind::Pair(kind), kind.weight))).collect()
}

fn up_kinds(args: &Args) -> Weighted<&'static Hindrance<Folder>> {
    let kinds = folder::HINDRANCES.iter().filter(|kind| args.includes(kind.name));
    kinds.map(|kind| (kind, kind.weight)).collect()
}

fn hit_cluster(
    kernel: GatewayKernel,
    kinds: Weighted<Kind>,
    count: usize,
    mut rng: Rng,
) -> Result<Tally> {
    let (mut testbed, mut tally) = (Testbed::start(kernel)?, Tally::default());
    let kinds = sequence::weighted(kinds, rng.fork());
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

fn hit_up(
    kinds: Weighted<&'static Hindrance<Folder>>,
    count: usize,
    mut rng: Rng,
) -> Result<Tally> {
    let (mut folder, mut tally) = (Folder::start()?, Tally::default());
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
