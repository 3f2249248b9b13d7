//! What a run has survived, and how long its revocations took.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::pairs::Revocation;

#[derive(Default)]
pub struct Tally {
    /// For each fault of each kind: how long its revocation took, if it had one.
    survived: BTreeMap<&'static str, Vec<Option<Duration>>>,
    /// How many of the bystanders' datagrams were answered.
    pub answers: u64,
}

impl Tally {
    /// Reports a fault's outcome, and passes on its error.
    pub fn note(
        &mut self,
        number: usize,
        name: &'static str,
        revocation: Option<Revocation>,
        started: Instant,
        outcome: Result<Option<Duration>>,
    ) -> Result<()> {
        let pair = revocation.map(|revocation| format!(" + {revocation:?}")).unwrap_or_default();
        let taken = outcome.with_context(|| format!("fault {number}, {name}{pair}"))?;
        eprintln!("{number:>5}  {name}{pair} ({:.1?})", started.elapsed());
        self.survived.entry(name).or_default().push(taken);
        Ok(())
    }

    pub fn print(&self) {
        for (name, faults) in &self.survived {
            let mut times: Vec<_> = faults.iter().flatten().map(Duration::as_secs_f64).collect();
            times.sort_by(f64::total_cmp);
            let revoked = times.last().map(|longest| {
                format!(": access gone in {:.2} s, at most {longest:.2} s", times[times.len() / 2])
            });
            println!("{:>5}  {name}{}", faults.len(), revoked.unwrap_or_default());
        }
    }
}
