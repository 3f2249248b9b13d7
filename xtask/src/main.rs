//! Development commands, run as `cargo xtask COMMAND`. Each installs what it needs.

mod arm64;
mod bench;
mod cargo;
mod chaos;
mod demo;
mod ebpf;
mod image;
mod imports;
mod manifest;
mod privileged;
mod test;
mod troubleshoot;
mod vm;
mod web;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Development commands for wgnode. Each installs what it needs.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Show networks, programs and peers
    Status(troubleshoot::Args),
    /// Check a node or a peer, and print the cause and the fix of each problem
    Doctor(troubleshoot::Args),
    /// Say what would happen to a peer's packet
    Trace(troubleshoot::Args),
    /// List the peers that may reach a destination
    WhoCan(troubleshoot::Args),
    /// Show who had access and who was connected
    History(troubleshoot::Args),
    /// List the NAT's flows
    Flows(troubleshoot::Args),
    /// Follow dropped packets
    Drops(troubleshoot::Args),
    /// Write one archive for a bug report
    Bundle(troubleshoot::Args),
    /// Print what manifest files would change
    Plan(troubleshoot::Args),
    /// Print a peer's client config
    Config(troubleshoot::Args),
    /// Show a gateway or the portal at work, in throwaway network namespaces
    Demo {
        /// What to show
        #[arg(value_enum, default_value = "gateway")]
        subject: demo::Subject,
    },
    /// Format the portal's page and the lab's JavaScript, as `cargo fmt` does the Rust
    FormatWeb,
    /// Benchmark packets, tunnels and peer changes against netfilter and wireguard-operator's
    /// design
    Bench(bench::Args),
    /// Inject seeded faults into a throwaway cluster under traffic, and check that it recovers
    Chaos(chaos::Args),
    /// Run the lints and the tests
    Test(test::Args),
    /// Check that no files import each other in a cycle, or against the agent's layers
    CheckImports(imports::Args),
    /// Compile the eBPF programs into the committed object
    BuildEbpf(ebpf::Args),
    /// Render the chart into deploy/wgnode.yaml
    Manifest,
    /// Write container image archives of the release build, for amd64 and arm64
    Image(image::Args),
    /// Run a command as root in an emulated kernel that has WireGuard
    Vm(vm::Args),
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Status(args) => troubleshoot::run("status", &args)?,
        Task::Doctor(args) => troubleshoot::run("doctor", &args)?,
        Task::Trace(args) => troubleshoot::run("trace", &args)?,
        Task::WhoCan(args) => troubleshoot::run("who-can", &args)?,
        Task::History(args) => troubleshoot::run("history", &args)?,
        Task::Flows(args) => troubleshoot::run("flows", &args)?,
        Task::Drops(args) => troubleshoot::run("drops", &args)?,
        Task::Bundle(args) => troubleshoot::run("bundle", &args)?,
        Task::Plan(args) => troubleshoot::run("plan", &args)?,
        Task::Config(args) => troubleshoot::run("config", &args)?,
        Task::Manifest => manifest::run()?,
        Task::Demo { subject } => demo::run(subject)?,
        Task::FormatWeb => web::format_and_lint(true)?,
        Task::Bench(args) => bench::run(&args)?,
        Task::Chaos(args) => chaos::run(&args)?,
        Task::Test(args) => return test::run(&args),
        Task::CheckImports(args) => imports::run(&args)?,
        Task::BuildEbpf(args) => ebpf::run(&args)?,
        Task::Image(args) => image::run(&args)?,
        Task::Vm(args) => return vm::run(&args),
    }
    Ok(ExitCode::SUCCESS)
}
