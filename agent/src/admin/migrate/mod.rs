//! `wgnode migrate`: takes one network over from wireguard-operator, or gives it back.
//!
//! The command runs with the user's rights and only moves ownership; the controller does the serving.
//! Every step reads the current state before it writes, so a rerun finishes an interrupted run.

mod backup;
mod clients;
mod dependents;
mod findings;
mod network;
mod operator;
mod progress;
mod rollback;
mod takeover;

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use wgnode_api::{ObjectId, Problem};

use self::network::Network;
use crate::kube::client::{self, Requests};

#[derive(Args)]
pub struct Options {
    /// The name of the Wireguard resource
    name: String,
    /// The Wireguard's namespace [default: that of the kubeconfig's context]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Run the checks and print what would be done, without changing anything
    #[arg(long)]
    dry_run: bool,
    /// Give the network back to wireguard-operator's pod
    #[arg(long)]
    rollback: bool,
    /// How long each step waits for a gateway, or with --rollback for the old pod, to be ready
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
}

pub async fn run(options: Options) -> Result<()> {
    let requests = Requests(client::connect().await?);
    let namespace = options.namespace.as_deref().unwrap_or(requests.0.default_namespace());
    Problem::unless_name("the namespace", namespace)?;
    Problem::unless_name("the Wireguard", &options.name)?;
    let id = ObjectId::new(namespace, &options.name);
    let network = Network::read(&requests, id).await?;
    let timeout = Duration::from_secs(options.timeout.into());
    if options.rollback {
        rollback::run(&requests, &network, options.dry_run, timeout).await
    } else {
        takeover::run(&requests, &network, options.dry_run, timeout).await
    }
}
