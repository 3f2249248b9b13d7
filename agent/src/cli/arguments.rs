//! The commands and their flags.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::config;
use super::troubleshoot::{self, Common};
use crate::kube::names::DEFAULT_NAMESPACE;
use crate::telemetry::{Listen, LogFormat};
use crate::{admin, node};

const EXAMPLES: &str = "\
Examples:
  sudo wgnode up -f vpn.yaml            serve manifests from this machine
  wgnode config laptop --qr             show a client's config
  wgnode doctor --peer laptop           find out why nothing loads

The troubleshooting commands ask the wgnode on this machine, or else the gateways of the cluster.";

/// WireGuard VPN gateways on Kubernetes nodes, with the kernel's WireGuard and eBPF NAT.
#[derive(Parser)]
#[command(name = "wgnode", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub(super) command: Command,

    /// Where the control socket is, and where `up` keeps keys [default: /var/lib/wgnode]
    #[arg(
        long,
        global = true,
        env = "WGNODE_STATE_DIR",
        value_name = "DIR",
        help_heading = "Global options"
    )]
    pub(super) state_dir: Option<PathBuf>,

    /// Where eBPF maps and links are pinned; a BPF file system is mounted there if need be
    #[arg(
        long,
        global = true,
        env = "WGNODE_BPF_DIR",
        value_name = "DIR",
        default_value = "/sys/fs/bpf/wgnode",
        help_heading = "Global options"
    )]
    pub(super) bpf_dir: PathBuf,

    /// The form of log lines; WGNODE_LOG sets their level
    #[arg(
        long,
        global = true,
        env = "WGNODE_LOG_FORMAT",
        value_enum,
        default_value = "text",
        help_heading = "Global options"
    )]
    pub log_format: LogFormat,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Serve manifest files from this machine, with no cluster, and follow their changes
    #[command(after_help = "Example:\n  sudo wgnode up -f vpn.yaml")]
    Up {
        #[command(flatten)]
        manifests: Manifests,
        /// Where /metrics is served, or off
        #[arg(
            long,
            env = "WGNODE_METRICS_ADDRESS",
            value_name = "ADDRESS:PORT",
            default_value = "127.0.0.1:9586"
        )]
        metrics_address: Listen,
        #[command(flatten)]
        gateway: node::Options,
    },
    /// Validate manifest files; needs no root and changes nothing
    #[command(after_help = "Example:\n  wgnode check -f manifests/")]
    Check(Manifests),
    /// Print what manifest files would change, and change nothing
    #[command(after_help = "Example:\n  wgnode plan -f vpn.yaml")]
    Plan {
        #[command(flatten)]
        manifests: Manifests,
        #[command(flatten)]
        common: Common,
    },
    /// Print a peer's client config, from the state folder or else from the cluster
    #[command(
        after_help = "Examples:\n  wgnode config laptop --save laptop.conf\n  wgnode config phone --qr"
    )]
    Config(config::Options),
    #[command(flatten)]
    Troubleshoot(troubleshoot::Command),
    /// Take one Wireguard over from wireguard-operator; safe to repeat and to interrupt
    #[command(after_help = "Example:\n  wgnode migrate -n vpn office --dry-run")]
    Migrate(admin::migrate::Options),
    /// Remove wgnode's devices, programs and maps from this machine; the keys stay
    #[command(after_help = "Example:\n  sudo wgnode down")]
    Down,
    /// Print the CustomResourceDefinitions
    #[command(after_help = "Example:\n  wgnode crds | kubectl apply -f -")]
    Crds,
    /// Print a script that completes these commands in a shell
    #[command(after_help = "Example:\n  source <(wgnode completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Program this node from the cluster's resources (the DaemonSet's role)
    #[command(
        after_help = "Example:\n  sudo KUBECONFIG=agent.conf wgnode agent --node-name edge-1"
    )]
    Agent {
        /// This node's name in the cluster
        #[arg(long, env = "WGNODE_NODE_NAME")]
        node_name: String,
        /// The DaemonSet that runs the agent; when it is deleted, the agent cleans the node
        #[arg(long, value_name = "NAME")]
        daemon_set: Option<String>,
        /// The agent's pod; only when that is being replaced does a stop hold off the failover
        #[arg(long, env = "WGNODE_POD_NAME", value_name = "NAME")]
        pod: Option<String>,
        #[command(flatten)]
        install: Install,
        #[command(flatten)]
        gateway: node::Options,
    },
    /// Give out keys, addresses, configs and Services (the Deployment's role)
    #[command(after_help = "Example:\n  wgnode controller --allowed-namespaces team-a,team-b")]
    Controller {
        #[command(flatten)]
        install: Install,
        /// wgnode's own image, which a network's tunnel needs for its relay
        #[arg(long)]
        image: Option<String>,
        #[command(flatten)]
        bounds: node::BoundsOptions,
    },
    /// Mount the BPF file system and turn forwarding on (the DaemonSet's init container)
    #[command(after_help = "Example:\n  sudo wgnode prepare --ipv6")]
    Prepare {
        /// Turn IPv6 forwarding on too
        #[arg(long)]
        ipv6: bool,
    },
    /// Hand wstunnel's datagrams on to the gateways (the tunnel's second container)
    #[command(hide = true)]
    Relay {
        #[arg(long, default_value = "127.0.0.1:51820")]
        listen: SocketAddr,
        #[arg(long)]
        to: SocketAddr,
    },
    /// Pass a question to the wgnode on this machine (what the commands run in an agent's pod)
    #[command(hide = true)]
    Ask { question: String },
}

#[derive(Args)]
pub(super) struct Manifests {
    /// A manifest file, or a folder of .yaml, .yml and .json files; may be repeated
    #[arg(short = 'f', long = "filename", value_name = "PATH", required = true)]
    pub paths: Vec<PathBuf>,
}

#[derive(Args)]
pub(super) struct Install {
    /// The namespace that wgnode is installed in
    #[arg(short, long, env = "WGNODE_NAMESPACE", default_value = DEFAULT_NAMESPACE)]
    pub namespace: String,
    /// Where /metrics, /healthz and /readyz are served, or off
    #[arg(
        long,
        env = "WGNODE_METRICS_ADDRESS",
        value_name = "ADDRESS:PORT",
        default_value = "0.0.0.0:9586"
    )]
    pub metrics_address: Listen,
}
