//! `cargo xtask test`: installs, builds as the user, runs each tier, and sums up.

mod harness;
mod install;
mod report;
mod suite;
mod tier;

use std::iter::from_fn;
use std::panic::resume_unwind;
use std::sync::Mutex;
use std::thread::ScopedJoinHandle;

use anyhow::{Result, ensure};
use wgnode_lab::{process, root, tools};

use crate::{cargo, ebpf, manifest};
use report::{Report, Row};
use suite::Suite;
use tier::{Place, Step, Tier};

#[derive(clap::Args)]
pub struct Args {
    /// The tiers to run [default: all]
    #[arg(value_name = "TIER")]
    tiers: Vec<Tier>,
    /// Run only what runs on this kernel: host, 6.1 or 6.12
    #[arg(long, value_name = "KERNEL")]
    on: Vec<Place>,
    /// Arguments for the test binaries, such as part of a test's name
    #[arg(last = true)]
    filter: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let steps = tier::plan(&args.tiers, &args.on);
    ensure!(!steps.is_empty(), "none of these tiers runs on that kernel");
    if steps.iter().any(|step| step.tier.needs_root()) {
        root::acquire()?;
    }

    let mut report = Report::new();
    report.prepare("tools", || tools::ensure(steps.iter().flat_map(|step| step.tools())))?;
    let (lints, tests): (Vec<_>, Vec<_>) = steps.into_iter().partition(|s| s.tier == Tier::Lint);
    if !lints.is_empty() {
        report.add([Row::run("lint", || lint().map(|()| None))]);
    }
    if !tests.is_empty() {
        let installs = tests.iter().any(|step| step.tier == Tier::Install);
        let suite = report.prepare("build", || Suite::build(&args.filter, installs))?;
        let needs_release = tests.iter().any(|step| step.needs_release());
        let run = |step: Step| Row::run(&step.to_string(), || suite.run(step).map(Some));
        let (emulated, native): (Vec<_>, Vec<_>) = tests.into_iter().partition(|s| s.is_emulated());
        std::thread::scope(|scope| {
            // The native tests mostly wait, and the build gets the time that they leave.
            let release = needs_release.then(|| {
                scope.spawn(|| {
                    // SAFETY: it takes no pointer. On Linux it acts on this thread and its children.
                    unsafe { libc::nice(19) };
                    Row::run("release build", || suite.release().map(|_| None))
                })
            });
            report.add(native.into_iter().map(run));
            report.add(release.map(joined));
        });
        report.add(two_at_a_time(emulated, run));
    }
    report.finish()
}

/// The longest first, so that both lanes end at about the same time.
fn two_at_a_time(mut steps: Vec<Step>, run: impl Fn(Step) -> Row + Sync) -> Vec<Row> {
    let shortest_first = [Tier::Tunnel, Tier::Chaos, Tier::Kernel, Tier::Datapath, Tier::Cluster];
    steps.sort_by_key(|step| shortest_first.iter().position(|tier| *tier == step.tier));
    let waiting = Mutex::new(steps);
    let next = || waiting.lock().ok()?.pop();
    std::thread::scope(|scope| {
        let lanes = [(); 2].map(|()| scope.spawn(|| from_fn(next).map(&run).collect::<Vec<_>>()));
        lanes.into_iter().flat_map(joined).collect()
    })
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs every lint, so that one run shows all that is wrong.
fn lint() -> Result<()> {
    let cargo = |arguments| process::run_visibly(&mut cargo::command(arguments));
    report::all([
        cargo("fmt --all --check"),
        cargo("clippy --locked --workspace --all-targets -- -D warnings"),
        ebpf::clippy(),
        ebpf::check(),
        manifest::check(),
    ])
    .map(drop)
}
