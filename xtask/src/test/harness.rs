//! Runs a test binary, shows its output, and counts what passed.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use wgnode_lab::process;

/// Returns how many tests passed. `name` stands for the binary in errors.
/// `prefix` starts each line, where several binaries run at once.
pub fn run(name: &str, prefix: &str, mut command: Command) -> Result<u32> {
    command.stdout(Stdio::piped());
    let mut child = process::spawn(command)?;
    let pipe = child.stdout.take().context("the test's output is not piped")?;
    let mut output = String::new();
    for line in BufReader::new(pipe).split(b'\n') {
        let line = format!("{}\n", String::from_utf8_lossy(&line?));
        io::stdout().write_all(format!("{prefix}{line}").as_bytes())?;
        output += &line;
    }
    let status = child.wait()?;
    ensure!(status.success(), "the tests of {name} failed ({status})");
    Ok(passed(&output))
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
