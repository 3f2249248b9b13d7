//! Collects the findings of `doctor`.

use std::fmt::Display;

use crate::inspect::model::{Finding, Level};

#[derive(Default)]
pub struct Checks {
    subject: String,
    pub findings: Vec<Finding>,
}

impl Checks {
    /// Sets the subject of the findings that follow, such as `node edge-1`.
    pub fn about(&mut self, subject: String) -> &mut Self {
        self.subject = subject;
        self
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

    /// Adds an `ok`, unless `check` already has a finding about the current subject.
    pub fn otherwise_ok(&mut self, check: &str, state: impl Display) {
        let is_same = |other: &Finding| other.check == check && other.subject == self.subject;
        if !self.findings.iter().any(is_same) {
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
