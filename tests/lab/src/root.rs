//! Running single commands as root, so that builds and downloads stay the user's.

use std::env;
use std::ffi::{OsStr, OsString};
use std::process::Command;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::unistd::geteuid;

use crate::{paths, process};

/// How often sudo's cached password is renewed. sudo keeps it for at least five minutes.
const RENEWAL: Duration = Duration::from_secs(60);

/// Whether this process is root.
pub fn is_root() -> bool {
    geteuid().is_root()
}

/// Asks for the password, if sudo wants one. Call it before long work, and nothing asks later.
pub fn acquire() -> Result<()> {
    static GRANTED: OnceLock<Result<()>> = OnceLock::new();
    if is_root() {
        return Ok(());
    }
    let granted = GRANTED.get_or_init(|| {
        process::run_visibly(Command::new("sudo").arg("true"))
            .context("this needs root: run it as root, or as a user who may use sudo")?;
        thread::spawn(|| {
            while process::run(Command::new("sudo").args(["-n", "true"])).is_ok() {
                thread::sleep(RENEWAL);
            }
        });
        Ok(())
    });
    granted.as_ref().copied().map_err(|error| anyhow!("{error:#}"))
}

/// A command that runs as root with the lab's environment variables and `variables`. sudo would
/// discard variables that are set on the returned `Command`.
pub fn command(program: impl AsRef<OsStr>, variables: &[(&str, &OsStr)]) -> Result<Command> {
    acquire()?;
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    if !is_root() {
        command.arg("env");
    }
    command.args(lab_variables()?);
    command.args(variables.iter().map(|(name, value)| assignment(name, value)));
    command.arg(program);
    Ok(command)
}

/// The `NAME=value` words that carry the lab's settings through sudo and into a guest.
pub(crate) fn lab_variables() -> Result<Vec<OsString>> {
    let is_ours = |name: &str| {
        name.starts_with("WGNODE_")
            || name.starts_with("RUST_")
            || ["CARGO_MANIFEST_DIR", "CARGO_TARGET_DIR"].contains(&name)
    };
    let mut words: Vec<_> = env::vars_os()
        .filter_map(|(name, value)| Some(assignment(name.to_str().filter(|n| is_ours(n))?, value)))
        .collect();
    words.push(assignment("WGNODE_CACHE", paths::cache()?));
    words.push(assignment("PATH", env::join_paths(paths::program_folders())?));
    Ok(words)
}

fn assignment(name: &str, value: impl AsRef<OsStr>) -> OsString {
    let mut word = OsString::from(format!("{name}="));
    word.push(value);
    word
}
