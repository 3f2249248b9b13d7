//! The troubleshooting commands: they ask gateways, and print the answers.

mod bundle;
mod common;
mod doctor;
mod history;
mod live;
mod tables;
mod target;
mod trace;
mod who_can;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

pub use self::common::Common;
pub use self::tables::{or_dash, table};
pub use self::target::Target;
use self::target::{ask_all, find_targets};
use crate::inspect::model::Flow;
use crate::inspect::{Question, Transport};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show each gateway's networks, peers and eBPF programs, and any drift from the resources
    #[command(after_help = "Examples:\n  wgnode status\n  wgnode status laptop --watch")]
    Status {
        /// Only this peer, as NAME or NAMESPACE/NAME
        peer: Option<String>,
        /// Refresh every 2 s, and show traffic as rates
        #[arg(short, long)]
        watch: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Check the gateways or one peer, and print each problem with its fix; exits with 1 if something is broken
    #[command(
        after_help = "Examples:\n  sudo wgnode doctor --preflight\n  wgnode doctor laptop -n vpn"
    )]
    Doctor {
        /// Check this peer, as NAME or NAMESPACE/NAME
        #[arg(value_name = "PEER", conflicts_with = "peer")]
        name: Option<String>,
        /// The same as PEER
        #[arg(long)]
        peer: Option<String>,
        /// Before an install: check whether this machine and its cluster's CNI will do, and what to set
        #[arg(long, conflicts_with_all = ["name", "peer", "local", "node", "cluster"])]
        preflight: bool,
        /// Check this machine and not the cluster; works before wgnode is installed
        #[arg(long, conflicts_with_all = ["node", "cluster"])]
        local: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Explain what the gateway would do with a peer's packet, without sending one; exits with 1 if it would drop it
    #[command(
        after_help = "Examples:\n  wgnode trace laptop 10.0.0.5:443\n  wgnode trace laptop 10.96.0.10:53 --protocol udp"
    )]
    Trace {
        /// The sending peer, as NAME or NAMESPACE/NAME
        peer: String,
        /// The destination; without a port, a ping is traced. A host name is resolved as the peer would, or else on this machine
        #[arg(value_name = "HOST:PORT")]
        to: String,
        /// The packet's protocol [default: tcp, or icmp without a port]
        #[arg(short, long, value_enum)]
        protocol: Option<Transport>,
        #[command(flatten)]
        common: Common,
    },
    /// List the peers that may reach a destination, and the rule that lets each
    #[command(
        after_help = "Examples:\n  wgnode who-can 10.0.0.5:5432\n  wgnode who-can 10.8.0.9:161 --protocol udp"
    )]
    WhoCan {
        /// The destination; without a port, who may ping it. A host name is resolved as peers would, or else on this machine
        #[arg(value_name = "HOST:PORT")]
        to: String,
        /// The protocol [default: tcp, or icmp without a port]
        #[arg(short, long, value_enum)]
        protocol: Option<Transport>,
        #[command(flatten)]
        common: Common,
    },
    /// Show who had access and who was connected, or whose an address was at some time
    #[command(
        after_help = "Examples:\n  wgnode history laptop --since 7d\n  wgnode history --source 192.0.2.1:14211 --at 2030-01-31T17:04:11Z"
    )]
    History(history::Options),
    /// List peers' connections, their NAT addresses, and whether each takes the direct path (bypassing netfilter)
    #[command(after_help = "Example:\n  wgnode flows laptop")]
    Flows {
        /// Only this peer's connections, as NAME or NAMESPACE/NAME
        peer: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Follow dropped packets as they happen, with their reasons
    #[command(after_help = "Examples:\n  wgnode drops laptop\n  wgnode drops --once")]
    Drops {
        /// Only this peer's drops, as NAME or NAMESPACE/NAME
        peer: Option<String>,
        /// Print the counts so far and exit, instead of following
        #[arg(long)]
        once: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Write an archive for a bug report; it contains peers' names and addresses, but no private or preshared key
    #[command(after_help = "Example:\n  wgnode bundle report.tar.gz")]
    Bundle {
        /// The file to create [default: wgnode-bundle-TIME.tar.gz]
        file: Option<PathBuf>,
        #[command(flatten)]
        common: Common,
    },
}

pub async fn run(command: Command, state_dir: &Path) -> Result<ExitCode> {
    match command {
        Command::Status { peer, watch, common } => {
            let (targets, peer) = find_targets(&common, state_dir, peer.as_deref()).await?;
            live::status(&targets, peer, watch, &common).await?;
        }
        Command::Doctor { name, peer, preflight, local, common } => {
            let peer = common.peer(name.or(peer).as_deref())?;
            let findings = match preflight {
                true => doctor::preflight().await?,
                false => doctor::findings(peer, local, &common, state_dir).await?,
            };
            return doctor::show(&findings, &common);
        }
        Command::Trace { peer, to, protocol, common } => {
            return trace::run(&peer, &to, protocol, &common, state_dir).await;
        }
        Command::WhoCan { to, protocol, common } => {
            who_can::run(&to, protocol, &common, state_dir).await?
        }
        Command::History(options) => history::run(options, state_dir).await?,
        Command::Flows { peer, common } => {
            let (targets, peer) = find_targets(&common, state_dir, peer.as_deref()).await?;
            let mut flows =
                ask_all::<Vec<Flow>>(&targets, &Question::Flows { peer }).await?.concat();
            flows.retain(|flow| common.includes(&flow.peer.namespace));
            common.show(&json!({"flows": flows}), || tables::flows(&flows))?;
        }
        Command::Drops { peer, once, common } => {
            let (targets, peer) = find_targets(&common, state_dir, peer.as_deref()).await?;
            live::drops(&targets, peer, once, &common).await?;
        }
        Command::Bundle { file, common } => bundle::run(file, &common, state_dir).await?,
    }
    Ok(ExitCode::SUCCESS)
}
