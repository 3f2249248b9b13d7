//! The table of steps, their times and their outcomes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

pub struct Report {
    start: Instant,
    rows: Vec<Row>,
}

pub struct Row {
    name: String,
    time: Duration,
    /// How many tests passed, for a step that has tests.
    outcome: Result<Option<u32>, String>,
}

impl Row {
    /// Times a step whose failure does not stop the others.
    pub fn run(name: &str, step: impl FnOnce() -> Result<Option<u32>>) -> Self {
        eprintln!("\n==> {name}");
        let start = Instant::now();
        let outcome = step().map_err(|error| format!("{error:#}"));
        if let Err(error) = &outcome {
            eprintln!("error: {error}");
        }
        Self { name: name.to_owned(), time: start.elapsed(), outcome }
    }
}

impl Report {
    pub fn new() -> Self {
        Self { start: Instant::now(), rows: Vec::new() }
    }

    pub fn add(&mut self, rows: impl IntoIterator<Item = Row>) {
        self.rows.extend(rows);
    }

    /// Times a step that the later ones cannot do without.
    pub fn prepare<T>(&mut self, name: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let value = step()?;
        self.rows.push(Row { name: name.to_owned(), time: start.elapsed(), outcome: Ok(None) });
        Ok(value)
    }

    /// Prints the table, and fails if any step did.
    pub fn finish(self) -> Result<()> {
        println!("\n{:<18} {:>7}  result", "step", "time");
        for Row { name, time, outcome } in &self.rows {
            let result = match outcome {
                Ok(None) => "ok".to_owned(),
                Ok(Some(passed)) => format!("{passed} passed"),
                Err(error) => format!("FAILED: {}", error.lines().next().unwrap_or_default()),
            };
            println!("{name:<18} {:>5} s  {result}", time.as_secs());
        }
        println!("{:<18} {:>5} s", "total", self.start.elapsed().as_secs());
        let failed: Vec<_> =
            self.rows.iter().filter(|row| row.outcome.is_err()).map(|row| &*row.name).collect();
        ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
        Ok(())
    }
}

/// Every value, or one error that holds every error.
pub fn all<T>(results: impl IntoIterator<Item = Result<T>>) -> Result<Vec<T>> {
    let (mut values, mut errors) = (Vec::new(), Vec::new());
    for result in results {
        match result {
            Ok(value) => values.push(value),
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    ensure!(errors.is_empty(), "{}", errors.join("; "));
    Ok(values)
}
