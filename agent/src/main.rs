//! wgnode makes Kubernetes nodes, or any Linux machine, WireGuard VPN gateways.

mod cli;
mod cluster;
mod entropy;
mod inspect;
mod kernel;
mod memory;
mod relay;
mod signals;
mod standalone;
mod telemetry;

use std::process::ExitCode;

use nix::sys::stat::{Mode, umask};

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = cli::parse();
    // Whatever this process creates may hold or show a key.
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    telemetry::init_logging(arguments.log_format);
    cli::run(arguments).await.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
