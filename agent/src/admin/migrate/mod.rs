//! `wgnode migrate`: takes one network over from wireguard-operator, or gives it back.
//!
//! It runs with the user's rights, and the controller does the serving. Every step looks at what is
//! there before it writes, so a run that was cut short is finished by the next.

mod clients;
mod findings;
mod neighbours;
mod operator;
mod rollback;
mod saved;
mod subject;
mod takeover;

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use tokio::time::{Instant, sleep};
use wgnode_api::{ObjectId, Problem};

use self::subject::Subject;
use crate::kube::client::{self, Requests};

const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Options {
    /// The Wireguard
    name: String,
    /// Its namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// Check, say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Give the network back to wireguard-operator's pod
    #[arg(long)]
    rollback: bool,
    /// How long to wait for a gateway or for the old pod
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
}

pub async fn run(options: Options) -> Result<()> {
    let requests = Requests(client::connect().await?);
    let namespace = options.namespace.as_deref().unwrap_or(requests.0.default_namespace());
    Problem::unless_name("the namespace", namespace)?;
    Problem::unless_name("the Wireguard", &options.name)?;
    let id = ObjectId::new(namespace, &options.name);
    let subject = Subject::read(requests, id).await?;
    let timeout = Duration::from_secs(options.timeout.into());
    if options.rollback {
        rollback::run(&subject, options.dry_run, timeout).await
    } else {
        takeover::run(&subject, options.dry_run, timeout).await
    }
}

/// A reader that has gone must not end a migration halfway, as `println!` would.
fn say(line: impl std::fmt::Display) {
    writeln!(std::io::stdout(), "{line}").ok();
}

/// Waits until `lack` has nothing more to name.
async fn wait(timeout: Duration, lack: impl AsyncFn() -> Result<Option<String>>) -> Result<()> {
    let deadline = Instant::now() + timeout;
    while let Some(lack) = lack().await? {
        if Instant::now() >= deadline {
            bail!("after {} s, {lack}", timeout.as_secs());
        }
        sleep(LOOK_EVERY).await;
    }
    Ok(())
}
