//! `cargo xtask test`: installs the tools, builds without root, runs each tier, and prints a
//! summary.

mod build;
mod harness;
mod install;
mod outcome;
mod report;
mod suite;
mod tier;

use std::iter::from_fn;
use std::panic::resume_unwind;
use std::process::ExitCode;
use std::sync::Mutex;
use std::thread::{self, ScopedJoinHandle};
use std::time::Instant;

use anyhow::{Result, ensure};
use wgnode_lab::{paths, process, root, tools};

use crate::{cargo, ebpf, imports, manifest, web};
use build::Build;
use outcome::Outcome;
use report::Row;
use suite::Suite;
use tier::{Place, Step, Tier};

#[derive(clap::Args)]
pub struct Args {
    /// The tiers to run [default: all]
    #[arg(value_name = "TIER")]
    tiers: Vec<Tier>,
    /// Run only what runs on this kernel: host, 6.1, 6.12 or arm64
    #[arg(long, value_name = "KERNEL")]
    on: Vec<Place>,
    /// Arguments for the test binaries, such as part of a test's name
    #[arg(last = true)]
    filter: Vec<String>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let steps = tier::plan(&args.tiers, &args.on);
    ensure!(!steps.is_empty(), "none of these tiers runs on that kernel");
    if steps.iter().any(|step| step.tier.needs_root()) {
        root::acquire()?;
    }

    let start = Instant::now();
    let (mut rows, suite) = prepare(&steps, &args.filter);
    if let Some(suite) = suite {
        rows.extend(run_tests(&suite, &steps));
    }
    print!("{}", report::summary(&rows, start.elapsed()));
    Ok(if rows.iter().all(Row::is_ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Installs the tools, lints and builds. Returns the suite if there are tests and they can run.
fn prepare<'a>(steps: &[Step], filter: &'a [String]) -> (Vec<Row>, Option<Suite<'a>>) {
    let build = Build::for_steps(steps);
    let is_lint = |step: &Step| step.tier == Tier::Lint;
    let mut suite = None;
    let (tools, lint, compiled) = thread::scope(|scope| {
        // Installs mostly wait for apt and the network, and the build needs none of the tools.
        let beside = scope.spawn(|| {
            let tools = Row::run("tools", || tools::ensure(steps.iter().flat_map(|s| s.tools())));
            let lints = tools.is_ok() && steps.iter().any(is_lint);
            (tools, lints.then(|| Row::run("lint", || lint(build))))
        });
        let compiled = (!steps.iter().all(is_lint)).then(|| {
            Row::run("build", || Suite::build(build, filter).map(|built| suite = Some(built)))
        });
        let (tools, lint) = joined(beside);
        (tools, lint, compiled)
    });
    let clippy = suite.as_ref().filter(|_| build.runs_clippy());
    let clippy = clippy.map(|suite| Row::run("clippy", || suite.check_warnings()));
    let suite = suite.filter(|_| tools.is_ok());
    ([Some(tools), lint, compiled, clippy].into_iter().flatten().collect(), suite)
}

/// Runs every lint even if one fails, so that one run shows all that is wrong.
fn lint(build: Build) -> Outcome {
    let cargo = |arguments| process::run_visibly(&mut cargo::command(arguments));
    let clippy = "clippy --locked --workspace --all-targets -- -D warnings";
    let results = [
        cargo("fmt --all --check"),
        imports::check(paths::workspace()),
        if build.runs_clippy() { Ok(()) } else { cargo(clippy) },
        ebpf::clippy(),
        ebpf::check(),
        manifest::check(),
        web::format_and_lint(false),
        web::check_types(),
    ];
    results.into_iter().map(Outcome::from).sum()
}

/// Runs the native steps one after another beside the release build, then the emulated steps, and
/// chaos last and alone: a gateway that gets no processor for 400 ms has failed.
fn run_tests(suite: &Suite, steps: &[Step]) -> Vec<Row> {
    let tests = steps.iter().copied().filter(|step| step.tier != Tier::Lint);
    let (chaos, others): (Vec<_>, Vec<_>) = tests.partition(|step| step.tier == Tier::Chaos);
    let (emulated, native): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|step| step.is_emulated());
    let run = |step: Step| Row::run(&step.to_string(), || suite.run(step));
    let mut rows = Vec::new();
    if steps.iter().any(|step| step.tier == Tier::Unit) {
        rows.push(Row::run("doc tests", || suite.doc_tests()));
    }
    thread::scope(|scope| {
        // The native tests mostly wait. At the lowest priority, the build uses only idle time.
        let release = steps.iter().any(|step| step.needs_release()).then(|| {
            scope.spawn(|| {
                // SAFETY: `nice` takes no pointer. On Linux it affects this thread and its children.
                unsafe { libc::nice(19) };
                Row::run("release build", || suite.release().map(drop))
            })
        });
        rows.extend(native.into_iter().map(run));
        rows.extend(release.map(joined));
    });
    if steps.iter().any(|step| step.is_on_arm64()) {
        rows.push(Row::run("arm64 build", || suite.arm64().map(drop)));
    }
    rows.extend(two_at_a_time(emulated, run));
    rows.extend(chaos.into_iter().map(run));
    rows
}

/// The longest first, so that both lanes end at about the same time.
fn two_at_a_time(mut steps: Vec<Step>, run: impl Fn(Step) -> Row + Sync) -> Vec<Row> {
    let shortest_first = [Tier::Tunnel, Tier::Kernel, Tier::Datapath, Tier::Cluster];
    steps.sort_by_key(|step| shortest_first.iter().position(|tier| *tier == step.tier));
    let waiting = Mutex::new(steps);
    let next = || waiting.lock().ok()?.pop();
    thread::scope(|scope| {
        let lanes = [(); 2].map(|()| scope.spawn(|| from_fn(next).map(&run).collect::<Vec<_>>()));
        lanes.into_iter().flat_map(joined).collect()
    })
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
