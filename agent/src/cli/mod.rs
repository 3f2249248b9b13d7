//! Parses the command line, and starts the role or the command that it names.

mod arguments;
mod check;
mod config;
mod import;
mod output;
mod peer;
mod plan;
mod troubleshoot;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, FromArgMatches};
use wgnode_core::bounds::Bounds;
use wgnode_core::pool::Family;

use self::arguments::{Arguments, Command};
use self::output::print;
use crate::inspect::{DEFAULT_STATE_DIR, Paths, Socket};
use crate::text::count;
use crate::{
    admin, agent, controller, memory, node, portal, relay, route_agent, standalone, telemetry,
};

/// kubectl runs a binary named `kubectl-wgnode` as `kubectl wgnode`, so the usage text follows that name.
pub fn parse() -> Arguments {
    let is_plugin = std::env::args_os()
        .next()
        .is_some_and(|name| name.as_encoded_bytes().ends_with(b"kubectl-wgnode"));
    let command =
        Arguments::command().bin_name(if is_plugin { "kubectl wgnode" } else { "wgnode" });
    Arguments::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { command, state_dir: given_state_dir, bpf_dir, .. } = arguments;
    let state_dir = given_state_dir.clone().unwrap_or(DEFAULT_STATE_DIR.into());
    let paths = |metrics| Paths { state_dir: state_dir.clone(), bpf_dir: bpf_dir.clone(), metrics };
    if matches!(command, Command::Up { .. } | Command::Agent { .. }) {
        memory::configure();
    }
    match command {
        Command::Up { manifests, metrics_address, gateway } => {
            standalone::up(manifests.paths, &paths(metrics_address), gateway).await?
        }
        Command::Check(manifests) => {
            return check::run(manifests.paths, given_state_dir.as_deref());
        }
        Command::Plan { manifests, common } => {
            return plan::run(manifests.paths, &common, &state_dir, given_state_dir.is_some())
                .await;
        }
        Command::Config(options) => config::run(options, given_state_dir).await?,
        Command::Peer(options) => peer::run(options, state_dir).await?,
        Command::Troubleshoot(command) => return troubleshoot::run(command, &state_dir).await,
        Command::Migrate(options) => admin::migrate::run(options).await?,
        Command::Import(options) => import::run(options)?,
        Command::Failover(options) => print(&admin::failover::run(options).await?)?,
        Command::Down => {
            node::require_privileges()?;
            let removed = node::down(&bpf_dir).await?;
            let programs = match removed.programs {
                true => "the eBPF programs and maps".to_owned(),
                false => format!("found no eBPF programs in {}", bpf_dir.display()),
            };
            print(&format!(
                "removed {}, and {programs}; the keys stay\n",
                count(removed.devices, "device")
            ))?;
        }
        Command::Crds => print(&serde_saphyr::to_string_multiple(&wgnode_api::all_crds())?)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "wgnode", &mut script);
            print(&String::from_utf8(script)?)?;
        }
        Command::Agent {
            node_name,
            daemon_set,
            pod,
            install,
            mut gateway,
            floating,
            failover,
            portal,
            routes,
        } => {
            let (floating_ranges, failover_port) =
                (floating.floating_ranges, failover.failover_port);
            gateway.cluster = Some(node::ClusterOptions { floating_ranges, failover_port, routes });
            let options = agent::Options {
                node: node_name,
                namespace: install.namespace,
                daemon_set,
                pod,
                failover,
                portal,
                gateway,
            };
            agent::run(options, &paths(install.metrics_address)).await?;
        }
        Command::Routes { node_name: node, daemon_set, install, routes } => {
            tokio::spawn(telemetry::serve(install.metrics_address, None));
            let namespace = install.namespace;
            route_agent::run(route_agent::Options { node, namespace, daemon_set, routes }).await?;
        }
        Command::Controller { install, image, cluster_assigns_users, bounds, floating, routes } => {
            tokio::spawn(telemetry::serve(install.metrics_address, None));
            let options = controller::Options {
                namespace: install.namespace,
                image,
                assigns_users: cluster_assigns_users,
                bounds: Bounds { floating: Some(floating.floating_ranges), ..(&bounds).into() },
                cluster_route_ranges: routes.cluster_route_ranges,
            };
            controller::run(options).await?;
        }
        Command::Portal { options, install } => {
            tokio::spawn(telemetry::serve(install.metrics_address, None));
            portal::run(options, install.namespace).await?;
        }
        Command::Prepare { ipv6 } => {
            node::bpffs::provide(&bpf_dir)?;
            let families = [Some(Family::V4), ipv6.then_some(Family::V6)];
            families.into_iter().flatten().try_for_each(node::forwarding::enable)?;
        }
        Command::Relay { listen, to } => relay::run(listen, to).await?,
        Command::Ask { question } => {
            let socket =
                Socket::find(&state_dir)?.context("no agent is listening on the control socket")?;
            print(&String::from_utf8(socket.ask(&question).await?)?)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
