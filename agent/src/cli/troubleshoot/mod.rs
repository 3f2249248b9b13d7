//! The troubleshooting commands: they ask gateways, and print the answers.

mod bundle;
mod doctor;
mod live;
mod tables;
mod target;

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;
use wgnode_api::Problem;

pub use self::target::Target;
use self::target::{Place, ask_all};
use super::{Format, print, print_json};
use crate::inspect::model::{Flow, Trace, Verdict};
use crate::inspect::{PeerName, Question, Transport};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show networks, programs and peers, and how the kernel differs from the resources
    #[command(after_help = "Examples:\n  wgnode status\n  wgnode status laptop --watch")]
    Status {
        /// Only this peer, as NAME or NAMESPACE/NAME
        peer: Option<String>,
        /// Show it again every 2 s, with rates
        #[arg(short, long)]
        watch: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Check a node or a peer, and name each cause and its fix; exits with 1 if something is broken
    #[command(
        after_help = "Examples:\n  sudo wgnode doctor --local\n  wgnode doctor --peer laptop -n vpn"
    )]
    Doctor {
        /// Check this peer, as NAME or NAMESPACE/NAME
        #[arg(long)]
        peer: Option<String>,
        /// Check this machine even if a cluster is at hand, as before an install
        #[arg(long, conflicts_with_all = ["node", "cluster"])]
        local: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Say what would happen to a peer's packet, and why; exits with 1 if it would not arrive
    #[command(
        after_help = "Examples:\n  wgnode trace laptop 10.0.0.5:443\n  wgnode trace laptop 10.96.0.10:53 --protocol udp"
    )]
    Trace {
        /// The peer, as NAME or NAMESPACE/NAME
        peer: String,
        /// Where it sends to; without a port, a ping. A name is looked up on this machine
        #[arg(value_name = "HOST:PORT")]
        to: String,
        /// [default: tcp, or icmp without a port]
        #[arg(short, long, value_enum)]
        protocol: Option<Transport>,
        #[command(flatten)]
        common: Common,
    },
    /// List the NAT's flows by peer, and whether each takes the direct path
    #[command(after_help = "Example:\n  wgnode flows laptop")]
    Flows {
        /// Only this peer's, as NAME or NAMESPACE/NAME
        peer: Option<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Follow dropped packets as they happen, with their reasons
    #[command(after_help = "Examples:\n  wgnode drops laptop\n  wgnode drops --once")]
    Drops {
        /// Only this peer's, as NAME or NAMESPACE/NAME
        peer: Option<String>,
        /// Print the counts so far, and end
        #[arg(long)]
        once: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Write one archive for a bug report; it holds names and addresses, and no secret
    #[command(after_help = "Example:\n  wgnode bundle report.tar.gz")]
    Bundle {
        /// The archive [default: wgnode-bundle-TIME.tar.gz]
        file: Option<PathBuf>,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
pub struct Common {
    /// The namespace of the peer or the networks
    #[arg(short, long)]
    pub(super) namespace: Option<String>,
    /// Ask the gateway on this node, through the cluster
    #[arg(long, value_name = "NAME")]
    pub(super) node: Option<String>,
    /// Ask the cluster even if wgnode runs, or has run, on this machine
    #[arg(long)]
    cluster: bool,
    /// How to print the result
    #[arg(short, long, value_enum, default_value = "table")]
    pub(super) output: Format,
}

impl Common {
    pub(super) fn is_remote(&self) -> bool {
        self.cluster || self.node.is_some()
    }

    fn peer(&self, text: Option<&str>) -> Result<Option<PeerName>> {
        text.map(|text| PeerName::parse(text, self.namespace.as_deref())).transpose()
    }

    async fn targets(
        &self,
        state_dir: &Path,
        peer: Option<&str>,
    ) -> Result<(Vec<Target>, Option<PeerName>)> {
        let mut peer = self.peer(peer)?;
        let targets =
            Place::find(self, state_dir).await?.targets(self, state_dir, &mut peer).await?;
        Ok((targets, peer))
    }

    fn show(&self, value: &impl serde::Serialize, table: impl FnOnce() -> String) -> Result<()> {
        if self.output == Format::Json { print_json(value) } else { print(&table()) }
    }
}

pub async fn run(command: Command, state_dir: &Path) -> Result<ExitCode> {
    match command {
        Command::Status { peer, watch, common } => {
            let (targets, peer) = common.targets(state_dir, peer.as_deref()).await?;
            live::status(&targets, peer, watch, &common).await?;
        }
        Command::Doctor { peer, local, common } => {
            return doctor::run(common.peer(peer.as_deref())?, local, &common, state_dir).await;
        }
        Command::Trace { peer, to, protocol, common } => {
            let (to, port) = destination(&to).await?;
            let transport =
                protocol.unwrap_or(if port.is_some() { Transport::Tcp } else { Transport::Icmp });
            let port = port
                .or((transport == Transport::Icmp).then_some(0))
                .context("TCP and UDP need a port: write HOST:PORT")?;
            let (targets, peer) = common.targets(state_dir, Some(&peer)).await?;
            let question = Question::Trace { peer: peer.context("no peer")?, to, port, transport };
            let trace: Trace = ask_all(&targets, &question).await?.swap_remove(0);
            common.show(&trace, || tables::trace(&trace))?;
            return Ok(if trace.verdict == Verdict::Forwarded {
                ExitCode::SUCCESS
            } else {
                ExitCode::FAILURE
            });
        }
        Command::Flows { peer, common } => {
            let (targets, peer) = common.targets(state_dir, peer.as_deref()).await?;
            let mut flows =
                ask_all::<Vec<Flow>>(&targets, &Question::Flows { peer }).await?.concat();
            flows.retain(|flow| {
                common.namespace.as_ref().is_none_or(|namespace| flow.peer.namespace == *namespace)
            });
            common.show(&json!({"flows": flows}), || tables::flows(&flows))?;
        }
        Command::Drops { peer, once, common } => {
            let (targets, peer) = common.targets(state_dir, peer.as_deref()).await?;
            live::drops(&targets, peer, once, &common).await?;
        }
        Command::Bundle { file, common } => bundle::run(file, &common, state_dir).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn destination(text: &str) -> Result<(IpAddr, Option<u16>)> {
    if let Ok(address) = text.parse::<SocketAddr>() {
        return Ok((address.ip(), Some(address.port())));
    }
    if let Ok(address) = text.trim_matches(['[', ']']).parse() {
        return Ok((address, None));
    }
    let unknown = || {
        format!("{} is neither HOST:PORT nor a host that this machine knows", Problem::quote(text))
    };
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) => (host, Some(port.parse().ok().with_context(unknown)?)),
        None => (text, None),
    };
    let found = tokio::net::lookup_host((host, 0))
        .await
        .ok()
        .and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    Ok((found.with_context(unknown)?.ip(), port))
}
