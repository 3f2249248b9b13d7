//! The command line.

mod check;
mod config;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use wgnode_core::pool::Family;

use crate::{cluster, kernel, standalone};

const DEFAULT_STATE_DIR: &str = "/var/lib/wgnode";

/// WireGuard VPN gateways on Kubernetes nodes, with the kernel's WireGuard and eBPF NAT.
#[derive(Parser)]
#[command(name = "wgnode", version)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Where `up` keeps keys, addresses and client configs [default: /var/lib/wgnode]
    #[arg(long, global = true, env = "WGNODE_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// Where eBPF maps and links are pinned; a BPF file system is mounted there if need be
    #[arg(
        long,
        global = true,
        env = "WGNODE_BPF_DIR",
        value_name = "DIR",
        default_value = "/sys/fs/bpf/wgnode"
    )]
    bpf_dir: PathBuf,
}

#[derive(Subcommand)]
enum Command {
    /// Serve manifest files from this machine, with no cluster, and follow their changes
    #[command(after_help = "Example:\n  sudo wgnode up -f vpn.yaml")]
    Up(Manifests),
    /// Validate manifest files; needs no root and changes nothing
    #[command(after_help = "Example:\n  wgnode check -f manifests/")]
    Check(Manifests),
    /// Print a peer's client config, from the state folder or else from the cluster
    #[command(after_help = "Example:\n  sudo wgnode config laptop > laptop.conf")]
    Config {
        /// The peer, as NAME or NAMESPACE/NAME
        peer: String,
        /// The peer's namespace
        #[arg(short, long)]
        namespace: Option<String>,
    },
    /// Take one Wireguard over from wireguard-operator; safe to repeat and to interrupt
    #[command(after_help = "Example:\n  wgnode migrate -n vpn office --dry-run")]
    Migrate(cluster::migrate::Options),
    /// Remove wgnode's devices, programs and maps from this machine; the keys stay
    Down,
    /// Print the CustomResourceDefinitions
    #[command(after_help = "Example:\n  wgnode crds | kubectl apply -f -")]
    Crds,
    /// Program this node from the cluster's resources (the DaemonSet's role)
    Agent {
        /// This node's name in the cluster
        #[arg(long, env = "WGNODE_NODE_NAME")]
        node_name: String,
        /// The DaemonSet that runs the agent; when it is deleted, the agent cleans the node
        #[arg(long, value_name = "NAME")]
        daemon_set: Option<String>,
        #[command(flatten)]
        install: Install,
    },
    /// Give out keys, addresses, configs and Services (the Deployment's role)
    Controller(Install),
    /// Mount the BPF file system and turn forwarding on (the DaemonSet's init container)
    Prepare {
        /// Turn IPv6 forwarding on too
        #[arg(long)]
        ipv6: bool,
    },
}

#[derive(Args)]
struct Manifests {
    /// A manifest file, or a folder of .yaml, .yml and .json files; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
}

#[derive(Args)]
struct Install {
    /// The namespace that wgnode is installed in
    #[arg(short, long, env = "WGNODE_NAMESPACE", default_value = "wgnode-system")]
    namespace: String,
}

pub async fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { command, state_dir, bpf_dir } = arguments;
    match command {
        Command::Up(Manifests { paths }) => {
            standalone::up(paths, &state_dir.unwrap_or(DEFAULT_STATE_DIR.into()), &bpf_dir).await?;
        }
        Command::Check(Manifests { paths }) => return check::run(paths, state_dir.as_deref()),
        Command::Config { peer, namespace } => {
            print(&config::find(&peer, namespace, state_dir).await?)?
        }
        Command::Migrate(options) => cluster::migrate::run(options).await?,
        Command::Down => {
            kernel::require_privileges()?;
            let removed = kernel::down(&bpf_dir).await?;
            let programs = match removed.programs {
                true => "the eBPF programs and maps".to_owned(),
                false => format!("found no eBPF programs in {}", bpf_dir.display()),
            };
            print(&format!(
                "removed {}, and {programs}; the keys stay\n",
                count(removed.devices, "device")
            ))?;
        }
        Command::Crds => print(&serde_saphyr::to_string_multiple(&wgnode_api::crds())?)?,
        Command::Agent { node_name, daemon_set, install } => {
            let options = cluster::agent::Options {
                node: node_name,
                namespace: install.namespace,
                daemon_set,
            };
            cluster::agent::run(options, &bpf_dir).await?;
        }
        Command::Controller(install) => cluster::controller::run(install.namespace).await?,
        Command::Prepare { ipv6 } => {
            kernel::mount_bpffs(&bpf_dir)?;
            let families = [Some(Family::V4), ipv6.then_some(Family::V6)];
            families.into_iter().flatten().try_for_each(kernel::enable_forwarding)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A reader that has had enough, as `head` does, is no error.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
