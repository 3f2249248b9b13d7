//! What the checks before a migration have found.

use anyhow::{Result, bail};

use super::say;

#[derive(Default)]
pub struct Findings {
    obstacles: Vec<String>,
    warnings: Vec<String>,
}

impl Findings {
    /// Going on would cost some client its tunnel.
    pub fn refuse(&mut self, text: impl Into<String>) {
        self.obstacles.push(text.into());
    }

    /// Tunnels go on, but something is different afterwards.
    pub fn warn(&mut self, text: impl Into<String>) {
        self.warnings.push(text.into());
    }

    /// Prints them, and fails if any is an obstacle.
    pub fn conclude(self) -> Result<()> {
        self.warnings.iter().for_each(|text| say(format_args!("warning: {text}")));
        self.obstacles.iter().for_each(|text| say(format_args!("obstacle: {text}")));
        if !self.obstacles.is_empty() {
            bail!("nothing was changed: remove each obstacle, and run this again");
        }
        Ok(())
    }
}

/// The first few of what may be thousands.
pub fn some_of(names: &[&str]) -> String {
    const SHOWN: usize = 10;
    match names.split_at_checked(SHOWN) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
