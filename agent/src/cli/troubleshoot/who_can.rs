//! `wgnode who-can`: asks every gateway, since each may serve other networks.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::common::Common;
use super::tables::{or_dash, table};
use super::target::{ask_each, find_targets};
use super::trace::{destination, resolve, transport};
use crate::inspect::model::Permitted;
use crate::inspect::{Question, Transport};

pub async fn run(
    to: &str,
    protocol: Option<Transport>,
    common: &Common,
    state_dir: &Path,
) -> Result<()> {
    let (to, port) = destination(to)?;
    let (transport, port) = transport(protocol, port)?;
    let (targets, _) = find_targets(common, state_dir, None).await?;
    let (to, host) = resolve(to, &targets, None).await?;
    let (answers, unanswered) =
        ask_each::<Vec<Permitted>>(&targets, &Question::WhoCan { to, port, transport, host })
            .await?;
    let mut peers: Vec<_> =
        answers.into_iter().flatten().filter(|one| common.includes(&one.peer.namespace)).collect();
    peers.sort_by(|a, b| a.peer.cmp(&b.peer));
    peers.dedup_by(|a, b| a.peer == b.peer);
    let destination = std::net::SocketAddr::new(to, port);
    let answer = json!({"destination": destination, "protocol": transport, "peers": peers, "unanswered": unanswered});
    common.show(&answer, || {
        let row = |one: &Permitted| {
            [
                one.peer.to_string(),
                or_dash(one.owner.as_ref()),
                one.address.to_string(),
                one.host.iter().fold(one.rule.clone(), |rule, host| format!("{rule}, as {host}")),
            ]
        };
        match &peers[..] {
            [] => "no peer may reach it\n".to_owned(),
            _ => table(["PEER", "OWNER", "ADDRESS", "ACCEPTED BY"], peers.iter().map(row), ""),
        }
    })
}
