//! wgnode makes Kubernetes nodes, or any Linux machine, WireGuard VPN gateways.

mod admin;
mod agent;
mod cli;
mod connections;
mod controller;
mod entropy;
mod failover;
mod history;
mod inspect;
mod kube;
mod memory;
mod node;
mod portal;
mod relay;
mod route_agent;
mod signals;
mod standalone;
mod stored_file;
mod telemetry;
mod text;
mod tls;

use std::process::ExitCode;

use nix::sys::stat::{Mode, umask};

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = cli::parse();
    // Any file that this process creates may contain a key, so only its owner may read it.
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    telemetry::init_logging(arguments.log_format);
    cli::run(arguments).await.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}
