//! `doctor`: each check says that all is well, or gives a cause and its fix.

mod gateway;
mod machine;
mod peer;

use std::fmt::Display;

use anyhow::Result;

use super::model::{Finding, Level};
use super::{Inspection, PeerName, drops, status};
use crate::node::topology::{self, Topology};

/// How long a drop or a repair counts as a symptom.
const RECENT_SECONDS: u64 = 300;

#[derive(Default)]
pub struct Checks {
    subject: String,
    pub findings: Vec<Finding>,
}

impl Checks {
    /// Names what the next findings are about.
    pub fn about(&mut self, subject: String) -> &mut Self {
        self.subject = subject;
        self
    }

    pub fn len(&self) -> usize {
        self.findings.len()
    }

    pub fn ok(&mut self, check: &str, state: impl Display) {
        self.add(Level::Ok, check, state, None);
    }

    pub fn warning(&mut self, check: &str, cause: impl Display, fix: impl Display) {
        self.add(Level::Warning, check, cause, Some(fix.to_string()));
    }

    pub fn broken(&mut self, check: &str, cause: impl Display, fix: impl Display) {
        self.add(Level::Broken, check, cause, Some(fix.to_string()));
    }

    /// Says that all is well, unless this check has found something about the subject.
    fn or_ok(&mut self, check: &str, state: impl Display) {
        if !self
            .findings
            .iter()
            .any(|finding| finding.check == check && finding.subject == self.subject)
        {
            self.ok(check, state);
        }
    }

    fn add(&mut self, level: Level, check: &str, cause: impl Display, fix: Option<String>) {
        self.findings.push(Finding {
            level,
            subject: self.subject.clone(),
            check: check.to_owned(),
            cause: cause.to_string(),
            fix,
        });
    }
}

/// Checks this machine, on which nothing runs yet.
pub async fn before_install(checks: &mut Checks) -> Result<()> {
    let topology = Topology::read(&topology::connect()?).await?;
    machine::before_install(&topology, checks.about("this machine".to_owned()));
    machine::check(&topology, checks);
    Ok(())
}

/// For a peer, the node is checked too, and only what is wrong with it is told.
pub(super) async fn examine(
    inspection: &Inspection,
    peer: Option<&PeerName>,
) -> Result<Vec<Finding>> {
    let mut checks = Checks::default();
    machine::check(&inspection.topology, checks.about(format!("node {}", inspection.node)));
    let peer = peer.filter(|_| inspection.snapshot.desired.is_some());
    let status = status::status(inspection, peer).await?;
    let mut dropped = drops::drops(inspection, None)?;
    dropped.retain(|drops| drops.seconds_ago < RECENT_SECONDS);
    gateway::check(inspection, &status, &dropped, &mut checks);
    if let Some(name) = peer {
        checks.findings.retain(|finding| finding.level != Level::Ok);
        peer::check(inspection, name, &status, &dropped, &mut checks).await?;
    }
    Ok(checks.findings)
}
