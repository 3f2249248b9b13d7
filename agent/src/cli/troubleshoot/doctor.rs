//! `wgnode doctor`: gathers the findings of the cluster and of its gateways, or of this machine.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::target::{Place, Target, agents};
use super::{Common, tables};
use crate::inspect::model::{Finding, Level};
use crate::inspect::{Checks, PeerName, Question, Socket, before_install};
use crate::kube::names::install_namespace;
use crate::standalone::State;

pub async fn run(
    peer: Option<PeerName>,
    is_local: bool,
    common: &Common,
    state_dir: &Path,
) -> Result<ExitCode> {
    let findings = findings(peer, is_local, common, state_dir).await?;
    let is_healthy = findings.iter().all(|finding| finding.level != Level::Broken);
    common.show(&json!({"healthy": is_healthy, "findings": findings}), || {
        tables::findings(&findings)
    })?;
    Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub async fn findings(
    mut peer: Option<PeerName>,
    is_local: bool,
    common: &Common,
    state_dir: &Path,
) -> Result<Vec<Finding>> {
    let mut checks = Checks::default();
    let has_served = !common.is_remote() && State::exists(state_dir);
    let place = match is_local || has_served {
        true => Socket::find(state_dir)?.map(Place::Here),
        false => Some(Place::find(common, state_dir).await?),
    };
    let targets = match place {
        Some(Place::Here(socket)) => vec![Target::Local(socket)],
        Some(Place::Cluster(cluster)) => {
            let object = match &peer {
                Some(peer) => Some(cluster.peer(peer).await?),
                None => None,
            };
            cluster.check(common.namespace.as_deref(), object.as_ref(), &mut checks).await?;
            agents(&cluster, common, &mut peer).await.unwrap_or_else(|error| {
                let fix = format!(
                    "see `kubectl -n {} get pods -o wide`; `--local` checks this machine instead",
                    install_namespace()
                );
                checks.about("the cluster".to_owned()).broken("agent", format!("{error:#}"), fix);
                Vec::new()
            })
        }
        Some(nowhere @ Place::Nowhere(_)) if peer.is_some() || common.is_remote() => {
            nowhere.targets(common, state_dir, &mut peer).await?
        }
        _ => {
            if has_served || peer.is_some() {
                let cause = format!(
                    "no wgnode runs with the state folder {}, so nothing follows the manifests",
                    state_dir.display()
                );
                checks.about("this machine".to_owned()).broken(
                    "process",
                    cause,
                    "start `wgnode up`",
                );
            }
            before_install(&mut checks).await?;
            Vec::new()
        }
    };

    let is_about_a_peer = peer.is_some();
    let question = Question::Doctor { peer };
    let mut answers = Vec::new();
    for target in &targets {
        match (target.ask::<Vec<Finding>>(&question).await, target) {
            (Ok(findings), _) => answers.push(findings),
            (Err(error), Target::Local(_)) => return Err(error),
            (Err(error), _) => checks.about(format!("node {}", target.name())).broken(
                "agent",
                format!("{error:#}"),
                "see that pod's events and log",
            ),
        }
    }
    // Of an ActiveActive network's gateways, only one has the peer's session.
    let has_session = |findings: &Vec<Finding>| {
        findings.iter().any(|finding| finding.check == "handshake" && finding.level == Level::Ok)
    };
    if is_about_a_peer && answers.iter().any(has_session) {
        answers.retain(has_session);
    }
    Ok(checks.findings.into_iter().chain(answers.into_iter().flatten()).collect())
}
