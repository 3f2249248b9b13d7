//! The closing table of steps, with their times and outcomes, and the total of all tests.

use std::time::{Duration, Instant};

use super::outcome::Outcome;

pub struct Row {
    name: String,
    time: Duration,
    outcome: Outcome,
}

impl Row {
    /// Announces a step, runs it and times it.
    pub fn run<T: Into<Outcome>>(name: &str, step: impl FnOnce() -> T) -> Self {
        eprintln!("\n==> {name}");
        let start = Instant::now();
        let outcome: Outcome = step().into();
        outcome.errors.iter().for_each(|error| eprintln!("error: {error}"));
        Self { name: name.to_owned(), time: start.elapsed(), outcome }
    }

    pub fn is_ok(&self) -> bool {
        self.outcome.failed == 0
    }
}

/// The text that ends a run. Its last line is `N passed, N failed`.
pub fn summary(rows: &[Row], total_time: Duration) -> String {
    let mut text = format!("\n{:<18} {:>7}  result\n", "step", "time");
    for Row { name, time, outcome } in rows {
        let result = match (outcome.errors.first(), outcome.passed) {
            (Some(error), _) => format!("FAILED: {}", error.lines().next().unwrap_or_default()),
            (None, 0) => "ok".to_owned(),
            (None, passed) => format!("{passed} passed"),
        };
        text += &format!("{name:<18} {:>5} s  {result}\n", time.as_secs());
    }
    let total: Outcome = rows.iter().map(|row| row.outcome.clone()).sum();
    text + &format!("{:<18} {:>5} s\n\n{total}\n", "total", total_time.as_secs())
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn the_last_line_totals_the_tests_and_a_failed_lint_counts_as_one_failure() {
        let passed = |passed| Outcome { passed, ..Outcome::default() };
        let rows = [
            Row::run("lint", || Err::<(), _>(anyhow!("stale manifest"))),
            Row::run("unit", || passed(40)),
            Row::run("tunnel", || passed(2)),
        ];
        let text = summary(&rows, Duration::ZERO);
        assert!(text.contains("FAILED: stale manifest"), "{text}");
        assert_eq!(text.lines().last(), Some("42 passed, 1 failed"));
    }
}
