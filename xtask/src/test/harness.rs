//! Runs a test binary, shows its output, and counts what passed.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use wgnode_lab::process;

/// Returns how many tests passed. `name` stands for the binary in errors.
pub fn run(name: &str, mut command: Command) -> Result<u32> {
    command.stdout(Stdio::piped());
    let mut child = process::spawn(command)?;
    let mut pipe = child.stdout.take().context("the test's output is not piped")?;
    // Not line by line: the name of a test that hangs is printed without a newline.
    let (mut output, mut buffer) = (Vec::new(), [0; 4096]);
    while let length @ 1.. = pipe.read(&mut buffer)? {
        io::stdout().write_all(&buffer[..length])?;
        io::stdout().flush()?;
        output.extend(&buffer[..length]);
    }
    let status = child.wait()?;
    ensure!(status.success(), "the tests of {name} failed ({status})");
    Ok(passed(&String::from_utf8_lossy(&output)))
}

/// Adds up the harness's summaries, which read `test result: ok. 3 passed; 0 failed; ...`.
fn passed(output: &str) -> u32 {
    let summaries = output.lines().filter_map(|line| line.strip_prefix("test result: "));
    summaries
        .filter_map(|line| line.split_once(" passed;")?.0.rsplit(' ').next()?.parse::<u32>().ok())
        .sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn ignored_tests_do_not_count_as_passed() {
        let output = "test a ... ok\ntest result: ok. 12 passed; 0 failed; 3 ignored\n\
            test result: ok. 0 passed; 0 failed; 1 ignored\n";
        assert_eq!(super::passed(output), 12);
    }
}
