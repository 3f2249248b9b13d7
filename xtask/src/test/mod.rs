//! `cargo xtask test`: installs, builds as the user, runs each tier, and sums up.

mod harness;
mod install;
mod report;
mod suite;
mod tier;

use anyhow::{Result, ensure};
use wgnode_lab::vm::Kernel;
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
        let suite = report.prepare("build", || Suite::build(&args.filter))?;
        // Last, because it discards the release build that the guests run.
        let (install, tests): (Vec<_>, Vec<_>) =
            tests.into_iter().partition(|step| step.tier == Tier::Install);
        let run = |step: &Step| Row::run(&step.to_string(), || suite.run(*step).map(Some));
        let run_on = |place: Place| -> Vec<Row> {
            tests.iter().filter(|step| step.place == place).map(run).collect()
        };
        report.add(run_on(Place::Host));
        // A guest keeps one of the host's processors busy, so the kernels run side by side.
        std::thread::scope(|scope| {
            for guest in Kernel::ALL.map(|kernel| scope.spawn(move || run_on(Place::Guest(kernel))))
            {
                report.add(guest.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
        });
        report.add(install.iter().map(run));
    }
    report.finish()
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
