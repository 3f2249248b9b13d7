//! `wgnode doctor`: gathers the findings of the cluster and of its gateways, or of this machine.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::common::Common;
use super::tables;
use super::target::{Access, Target, agents};
use crate::admin::lookup::Cluster;
use crate::inspect::model::{Finding, Level};
use crate::inspect::{Checks, PeerName, Question, Socket, check_before_install};
use crate::kube::names::install_namespace;
use crate::standalone::State;

/// The CNI's settings are in the cluster, and are checked if a kubeconfig leads there.
pub async fn preflight() -> Result<Vec<Finding>> {
    let mut checks = Checks::default();
    check_before_install(&mut checks)?;
    if let Ok(cluster) = Cluster::connect().await {
        cluster.check_platform(&mut checks).await;
    }
    Ok(checks.findings)
}

pub fn show(findings: &[Finding], common: &Common) -> Result<ExitCode> {
    let is_healthy = findings.iter().all(|finding| finding.level != Level::Broken);
    common.show(&json!({"healthy": is_healthy, "findings": findings}), || {
        tables::findings(findings)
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
    // A state file means that `wgnode up` has run here, and so should be running now.
    let has_served = !common.is_remote() && State::exists(state_dir);
    let access = match is_local || has_served {
        true => Socket::find(state_dir)?.map(Access::Local),
        false => Some(Access::find(common, state_dir).await?),
    };
    let targets = match access {
        Some(Access::Local(socket)) => vec![Target::Local(socket)],
        Some(Access::Cluster(cluster)) => {
            let object = match &peer {
                Some(peer) => Some(cluster.peer(peer).await?),
                None => None,
            };
            cluster.check_platform(&mut checks).await;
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
        Some(unavailable @ Access::Unavailable(_)) if peer.is_some() || common.is_remote() => {
            unavailable.targets(common, state_dir, &mut peer).await?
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
            check_before_install(&mut checks)?;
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
    if is_about_a_peer {
        keep_gateways_with_session(&mut answers);
    }
    Ok(checks.findings.into_iter().chain(answers.into_iter().flatten()).collect())
}

/// In an ActiveActive network only one gateway has a peer's session, and the others would report that
/// it never connected. If no gateway has the session, all the answers stay.
fn keep_gateways_with_session(answers: &mut Vec<Vec<Finding>>) {
    let has_session = |findings: &Vec<Finding>| {
        findings.iter().any(|finding| finding.check == "handshake" && finding.level == Level::Ok)
    };
    if answers.iter().any(has_session) {
        answers.retain(has_session);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gateways_without_the_peers_session_are_left_out_only_if_another_has_it() {
        let kept = |sessions: [bool; 2]| {
            let answer = |has_session| {
                let mut checks = Checks::default();
                checks.ok("policy", "fine");
                match has_session {
                    true => checks.ok("handshake", "5 s ago"),
                    false => checks.broken("handshake", "never", "connect"),
                }
                checks.findings
            };
            let mut answers = sessions.map(answer).into();
            keep_gateways_with_session(&mut answers);
            answers.iter().map(|findings| findings[1].level).collect::<Vec<_>>()
        };
        assert_eq!(kept([false, true]), [Level::Ok]);
        assert_eq!(kept([false, false]), [Level::Broken; 2]);
    }
}
