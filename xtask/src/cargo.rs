//! Running Cargo, and finding what it built.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wgnode_lab::{paths, process};

/// A program that Cargo built.
#[derive(Debug)]
pub struct Executable {
    pub path: PathBuf,
    /// The name of its Cargo target.
    pub target: String,
    /// The folder of its package, in which Cargo would run it.
    pub package_folder: PathBuf,
    pub is_test: bool,
}

/// Cargo in the workspace, with arguments split at whitespace.
pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.args(arguments.split_whitespace()).current_dir(paths::workspace());
    // `cargo run` describes xtask's own package in these. Some build scripts watch them, and would
    // run again, with all that depends on them, whenever a build from the shell came between.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|n| n.starts_with("CARGO_PKG_") || n.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
    command
}

/// The folder in which Cargo keeps what it downloads.
pub fn home() -> Result<PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    home.or_else(|| Some(env::home_dir()?.join(".cargo"))).context("CARGO_HOME is not set")
}

/// Runs a build with its progress shown, and returns the programs that it made.
pub fn build(command: &mut Command) -> Result<Vec<Executable>> {
    let line = process::describe(command);
    command.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit());
    let output = command.output().with_context(|| format!("cannot start `{line}`"))?;
    ensure!(output.status.success(), "`{line}` failed ({})", output.status);
    Ok(String::from_utf8_lossy(&output.stdout).lines().filter_map(executable).collect())
}

/// The path of the program `name` among those built.
pub fn binary(built: &[Executable], name: &str) -> Result<PathBuf> {
    let found = built.iter().find(|executable| !executable.is_test && executable.target == name);
    Ok(found.with_context(|| format!("Cargo built no program named {name}"))?.path.clone())
}

/// Builds `wgnode` quickly. A smaller selection would compile the dependencies again.
pub fn debug_binary() -> Result<PathBuf> {
    binary(&build(&mut command("build --locked --workspace --bins"))?, "wgnode")
}

/// Builds `wgnode` as it ships.
pub fn release_binary() -> Result<PathBuf> {
    binary(&build(&mut command("build --release --locked --package wgnode"))?, "wgnode")
}

fn executable(message: &str) -> Option<Executable> {
    let message: Value = serde_json::from_str(message).ok()?;
    Some(Executable {
        path: message["executable"].as_str()?.into(),
        target: message["target"]["name"].as_str()?.to_owned(),
        package_folder: PathBuf::from(message["manifest_path"].as_str()?).parent()?.into(),
        is_test: message["profile"]["test"].as_bool()?,
    })
}
