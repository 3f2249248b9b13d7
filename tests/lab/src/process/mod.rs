//! Runs programs. An error includes the command line and the program's error output.

mod daemon;
mod message;
mod parent_death;

use std::io::{Seek, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub use daemon::Daemon;
pub use message::{describe, tail};
use parent_death::kill_with_this_thread;
pub use parent_death::spawn;

/// Runs a command to its end and returns its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    capture(command.stdin(Stdio::null()))
}

/// Like [`run`], with `input` on standard input.
pub fn run_with_input(command: &mut Command, input: &str) -> Result<String> {
    // A file, unlike a pipe, cannot fill up while the child waits for us to read its output.
    let mut file = tempfile::tempfile()?;
    file.write_all(input.as_bytes())?;
    file.rewind()?;
    capture(command.stdin(file))
}

/// Runs a command that prints JSON, whatever its exit code.
pub fn json(command: &mut Command) -> Result<serde_json::Value> {
    let line = describe(command);
    let output = kill_with_this_thread(command.stdin(Stdio::null())).output()?;
    serde_json::from_slice(&output.stdout)
        .with_context(|| format!("`{line}`: {}", String::from_utf8_lossy(&output.stderr)))
}

/// Runs a command whose output the user should see as it comes.
pub fn run_visibly(command: &mut Command) -> Result<()> {
    let line = describe(command);
    let status = kill_with_this_thread(command).status();
    let status = status.with_context(|| format!("cannot start `{line}`"))?;
    ensure!(status.success(), "`{line}` failed ({status})");
    Ok(())
}

/// Like [`run_visibly`], with all output sent to standard error, so that a script can still parse
/// this process's standard output.
pub fn run_as_progress(command: &mut Command) -> Result<()> {
    run_visibly(command.stdout(std::io::stderr()))
}

fn capture(command: &mut Command) -> Result<String> {
    let line = describe(command);
    let output = kill_with_this_thread(command).output();
    let output = output.with_context(|| format!("cannot start `{line}`"))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    ensure!(
        output.status.success(),
        "`{line}` failed ({}): {}",
        output.status,
        format!("{}{}", String::from_utf8_lossy(&output.stderr), tail(&stdout, 20)).trim()
    );
    Ok(stdout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_shows_the_command_line_and_its_complaint() {
        let error = run(Command::new("sh").args(["-c", "echo $((6*7)) >&2; exit 3"])).unwrap_err();
        assert_eq!(
            error.to_string(),
            "`sh -c echo $((6*7)) >&2; exit 3` failed (exit status: 3): 42"
        );
    }

    #[test]
    fn input_larger_than_a_pipe_arrives_whole() {
        let input = "x".repeat(1 << 20);
        assert_eq!(run_with_input(&mut Command::new("cat"), &input).unwrap(), input);
    }
}
