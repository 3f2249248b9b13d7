//! wgnode makes Kubernetes nodes, or any Linux machine, WireGuard VPN gateways.

mod cli;
mod cluster;
mod entropy;
mod kernel;
mod signals;
mod standalone;
mod telemetry;

use std::process::ExitCode;

use clap::Parser;
use nix::sys::stat::{Mode, umask};

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = cli::Arguments::parse();
    // Whatever this process creates may hold or show a key.
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    telemetry::init_logging();
    cli::run(arguments).await.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
