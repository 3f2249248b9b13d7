//! Runs a test binary, shows its output, and counts its results.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use wgnode_lab::process;

use super::outcome::Outcome;

/// `name` stands for the binary in errors. `prefix` starts each line of its output, to tell apart
/// binaries that run at the same time.
pub fn run(name: &str, prefix: &str, command: Command) -> Outcome {
    let mut output = String::new();
    let result = relay_output(name, prefix, command, &mut output);
    Outcome::of_output(&output).and(result)
}

fn relay_output(name: &str, prefix: &str, mut command: Command, output: &mut String) -> Result<()> {
    command.stdout(Stdio::piped());
    let mut child = process::spawn(command)?;
    let pipe = child.stdout.take().context("the test's output is not piped")?;
    for line in BufReader::new(pipe).split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?));
        io::stdout().write_all(format!("{prefix}{line}").as_bytes())?;
        *output += &line;
    }
    let status = child.wait()?;
    ensure!(status.success(), "the tests of {name} failed ({status})");
    Ok(())
}
