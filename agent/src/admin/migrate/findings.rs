//! The results of the checks that run before a migration or a rollback.

use anyhow::{Result, bail};

use super::progress::print_line;

#[derive(Default)]
pub struct Findings {
    obstacles: Vec<String>,
    warnings: Vec<String>,
}

impl Findings {
    /// Records an obstacle: the migration would cost some client its tunnel.
    pub fn refuse(&mut self, text: impl Into<String>) {
        self.obstacles.push(text.into());
    }

    /// Records a warning: every tunnel keeps working, but something else changes.
    pub fn warn(&mut self, text: impl Into<String>) {
        self.warnings.push(text.into());
    }

    /// Prints the findings, and fails if there is an obstacle.
    pub fn conclude(self) -> Result<()> {
        self.lines().for_each(print_line);
        if !self.obstacles.is_empty() {
            bail!("nothing was changed: remove each obstacle, and run this again");
        }
        Ok(())
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        let warnings = self.warnings.iter().map(|text| format!("warning: {text}"));
        warnings.chain(self.obstacles.iter().map(|text| format!("obstacle: {text}")))
    }

    /// Asserts that there is one line for each of `expected`, and that it matches. A `*` stands for
    /// any text, and so does the end.
    #[cfg(test)]
    #[track_caller]
    pub fn assert(&self, expected: &[&str]) {
        let lines: Vec<String> = self.lines().collect();
        let matches = |(line, pattern): (&String, &&str)| {
            let (start, rest) = pattern.split_once('*').unwrap_or((pattern, ""));
            line.starts_with(start) && line.contains(rest)
        };
        assert!(
            lines.len() == expected.len() && lines.iter().zip(expected).all(matches),
            "{lines:#?}"
        );
    }
}

/// Lists the first few of what may be thousands of peers.
pub fn some_of(names: &[&str]) -> String {
    crate::text::list_some(names, 10)
}
