//! The commands and their flags.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

use super::troubleshoot::{self, Common};
use super::{config, import, peer};
use crate::inspect::portal_endpoint;
use crate::kube::names::DEFAULT_NAMESPACE;
use crate::telemetry::{Listen, LogFormat};
use crate::{admin, failover, node, portal};

const EXAMPLES: &str = "\
Examples:
  sudo wgnode up -f vpn.yaml            serve manifests from this machine
  wgnode config laptop --qr             show a client's config as a QR code
  wgnode peer add phone --qr            add a device to a cluster's network
  wgnode doctor --peer laptop           find out why a client has no access

status, doctor, trace, who-can, history, flows, drops and bundle ask the gateway that runs on this
machine. If there is none, they ask the gateways of the cluster in your kubeconfig.";

/// WireGuard VPN gateways on Kubernetes nodes, with the kernel's WireGuard and eBPF NAT.
#[derive(Parser)]
#[command(name = "wgnode", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub(super) command: Command,

    /// The folder of the control socket, and of the keys that `up` generates [default: /var/lib/wgnode]
    #[arg(
        long,
        global = true,
        env = "WGNODE_STATE_DIR",
        value_name = "DIR",
        help_heading = "Global options"
    )]
    pub(super) state_dir: Option<PathBuf>,

    /// The folder in which eBPF maps and links are pinned; a BPF file system is mounted if it has none
    #[arg(
        long,
        global = true,
        env = "WGNODE_BPF_DIR",
        value_name = "DIR",
        default_value = "/sys/fs/bpf/wgnode",
        help_heading = "Global options"
    )]
    pub(super) bpf_dir: PathBuf,

    /// The format of log lines; to set their level, use for example WGNODE_LOG=wgnode=debug
    #[arg(
        long,
        global = true,
        env = "WGNODE_LOG_FORMAT",
        value_name = "FORMAT",
        value_enum,
        default_value = "text",
        help_heading = "Global options"
    )]
    pub log_format: LogFormat,
}

#[derive(Subcommand)]
#[expect(clippy::large_enum_variant, reason = "a process parses one command")]
pub(super) enum Command {
    /// Run a gateway on this machine from manifest files, without a cluster; edits apply as they are saved
    #[command(after_help = "Example:\n  sudo wgnode up -f vpn.yaml")]
    Up {
        #[command(flatten)]
        manifests: Manifests,
        /// The address on which to serve /metrics, or `off`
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
    /// Show what manifest files would change in the cluster or on this machine, without applying them
    #[command(after_help = "Example:\n  wgnode plan -f vpn.yaml")]
    Plan {
        #[command(flatten)]
        manifests: Manifests,
        #[command(flatten)]
        common: Common,
    },
    /// Print a peer's WireGuard client config, from this machine's state folder or else from the cluster
    #[command(
        after_help = "Examples:\n  wgnode config laptop --save laptop.conf\n  wgnode config phone --qr\n  wgnode config office --site"
    )]
    Config(config::Options),
    /// Add, list, rotate, revoke and remove peers, in the cluster or in a folder of manifests
    #[command(
        after_help = "Examples:\n  wgnode peer add phone --owner ada@example.com --qr\n  sudo wgnode peer add phone -f /etc/wgnode --qr\n  wgnode peer revoke --owner ada@example.com"
    )]
    Peer(peer::Options),
    #[command(flatten)]
    Troubleshoot(troubleshoot::Command),
    /// Take over one Wireguard from wireguard-operator, keeping its client configs; safe to interrupt and rerun
    #[command(
        after_help = "Examples:\n  wgnode migrate -n vpn office --dry-run\n  wgnode migrate -n vpn office --rollback"
    )]
    Migrate(admin::migrate::Options),
    /// Print manifests for a wg-quick server config or wg-easy's wg0.json, so that no client changes anything
    #[command(
        after_help = "Example:\n  sudo wgnode import /etc/wireguard/wg0.conf --name office > office.yaml"
    )]
    Import(import::Options),
    /// Move a network to another gateway, with its clients' sessions and connections
    #[command(
        after_help = "Examples:\n  wgnode failover vpn\n  wgnode failover -n vpn office --to edge-2"
    )]
    Failover(admin::failover::Options),
    /// Remove wgnode's WireGuard devices, eBPF programs and maps from this machine; stored keys are kept
    #[command(after_help = "Example:\n  sudo wgnode down")]
    Down,
    /// Print the CustomResourceDefinitions
    #[command(after_help = "Example:\n  wgnode crds | kubectl apply -f -")]
    Crds,
    /// Print a shell completion script
    #[command(after_help = "Example:\n  source <(wgnode completions bash)")]
    Completions {
        /// The shell to generate it for
        shell: clap_complete::Shell,
    },
    /// Run a gateway on this node from the cluster's resources (run by the DaemonSet)
    #[command(
        after_help = "Example:\n  sudo KUBECONFIG=agent.conf wgnode agent --node-name edge-1"
    )]
    Agent {
        /// This node's name in the cluster
        #[arg(long, env = "WGNODE_NODE_NAME", value_name = "NAME")]
        node_name: String,
        /// The agent's DaemonSet; when that is deleted, the agent removes its devices and programs from the node
        #[arg(long, value_name = "NAME")]
        daemon_set: Option<String>,
        /// The agent's pod; a stopping agent delays failover only if this pod is being replaced
        #[arg(long, env = "WGNODE_POD_NAME", value_name = "NAME")]
        pod: Option<String>,
        #[command(flatten)]
        install: Install,
        #[command(flatten)]
        gateway: node::Options,
        #[command(flatten)]
        floating: node::FloatingOptions,
        #[command(flatten)]
        failover: failover::Options,
        #[command(flatten)]
        portal: portal_endpoint::Options,
        #[command(flatten)]
        routes: node::ClusterRouteOptions,
    },
    /// Route networks with clusterRoutes to their gateways, on a node that is none (run by a DaemonSet)
    #[command(
        after_help = "Example:\n  sudo wgnode routes --node-name worker-1 --cluster-route-ranges 10.8.0.0/16"
    )]
    Routes {
        /// This node's name in the cluster
        #[arg(long, env = "WGNODE_NODE_NAME", value_name = "NAME")]
        node_name: String,
        /// This agent's DaemonSet; when that is deleted, the agent removes its routes from the node
        #[arg(long, value_name = "NAME")]
        daemon_set: Option<String>,
        #[command(flatten)]
        install: Install,
        #[command(flatten)]
        routes: node::ClusterRouteOptions,
    },
    /// Assign keys, addresses and gateways, and write client configs and Services (run by the Deployment)
    #[command(after_help = "Example:\n  wgnode controller --allowed-namespaces team-a,team-b")]
    Controller {
        #[command(flatten)]
        install: Install,
        /// wgnode's own container image; a network with spec.tunnel runs its UDP relay from it
        #[arg(long)]
        image: Option<String>,
        /// Name no user in a tunnel's pod, since the cluster assigns one, as OpenShift does
        #[arg(long)]
        cluster_assigns_users: bool,
        #[command(flatten)]
        bounds: node::BoundsOptions,
        #[command(flatten)]
        floating: node::FloatingOptions,
        #[command(flatten)]
        routes: node::ClusterRouteRanges,
    },
    /// Serve the web page on which people sign in and enrol their devices (run by a Deployment)
    #[command(
        after_help = "Example:\n  wgnode portal --config portal.yaml --client-secret-file secret --cookie-key-file key"
    )]
    Portal {
        #[command(flatten)]
        options: portal::Options,
        #[command(flatten)]
        install: Install,
    },
    /// Mount the BPF file system and turn IPv4 forwarding on (run by the DaemonSet's init container)
    #[command(after_help = "Example:\n  sudo wgnode prepare --ipv6")]
    Prepare {
        /// Turn IPv6 forwarding on too
        #[arg(long)]
        ipv6: bool,
    },
    /// Forward wstunnel's UDP datagrams to the gateways (run in the tunnel's pod)
    #[command(hide = true)]
    Relay {
        /// The address to which wstunnel sends
        #[arg(long, default_value = "127.0.0.1:51820")]
        listen: SocketAddr,
        /// The address of the Service that leads to the gateways
        #[arg(long)]
        to: SocketAddr,
    },
    /// Send a request to the local control socket (run in an agent's pod by the troubleshooting commands)
    #[command(hide = true)]
    Ask {
        /// The request, as JSON
        question: String,
    },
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
    /// The address on which to serve /metrics, /healthz and /readyz, or `off`
    #[arg(
        long,
        env = "WGNODE_METRICS_ADDRESS",
        value_name = "ADDRESS:PORT",
        default_value = "0.0.0.0:9586"
    )]
    pub metrics_address: Listen,
}
