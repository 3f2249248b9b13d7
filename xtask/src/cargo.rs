//! Running Cargo, and finding what it built.

use std::collections::HashSet;
use std::env;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wgnode_lab::{paths, process, tools};

/// A program that Cargo built.
#[derive(Debug)]
pub struct Executable {
    pub path: PathBuf,
    /// The name of the program's Cargo target.
    pub target: String,
    /// The folder of its package, in which Cargo would run it.
    pub package_folder: PathBuf,
    pub is_test: bool,
}

/// Cargo in the workspace, with arguments split at whitespace.
pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.args(arguments.split_whitespace()).current_dir(paths::workspace());
    // `cargo run` sets these variables for xtask's own package. Some build scripts depend on them,
    // so alternating with builds from the shell would rebuild those crates and their dependants.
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

/// [`command`] for a target whose standard library is compiled from source, as far as `crates` says.
pub fn with_library(arguments: &str, crates: &str) -> Result<Command> {
    let mut command = command(&format!("{arguments} -Z build-std={crates}"));
    // `-Z build-std` is unstable; the second variable is its only way to use another rust-src.
    command.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", tools::rust_library()?);
    Ok(command)
}

/// The folder in which Cargo keeps what it downloads.
pub fn home() -> Result<PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    home.or_else(|| Some(env::home_dir()?.join(".cargo"))).context("CARGO_HOME is not set")
}

/// The result of a build.
#[derive(Default)]
pub struct Built {
    pub executables: Vec<Executable>,
    /// How many warnings the compiler gave. Cargo repeats those of a crate that is up to date.
    pub warnings: usize,
}

/// Runs a build, with its progress and the compiler's messages on standard error.
pub fn build(command: &mut Command) -> Result<Built> {
    let line = process::describe(command);
    let format = if io::stderr().is_terminal() { "json-diagnostic-rendered-ansi" } else { "json" };
    command.args(["--message-format", format]).stderr(Stdio::inherit());
    let output = command.output().with_context(|| format!("cannot start `{line}`"))?;
    let (mut built, mut shown) = (Built::default(), HashSet::new());
    for message in String::from_utf8_lossy(&output.stdout).lines() {
        let message: Value = serde_json::from_str(message).unwrap_or_default();
        built.executables.extend(executable(&message));
        // A crate and its unit tests are compiled separately, and give the same messages.
        if let Some(text) = message["message"]["rendered"].as_str()
            && shown.insert(text.to_owned())
        {
            eprint!("{text}");
            built.warnings += usize::from(message["message"]["level"] == "warning");
        }
    }
    ensure!(output.status.success(), "`{line}` failed ({})", output.status);
    Ok(built)
}

/// The path of the program `name` among those built.
pub fn binary(built: &Built, name: &str) -> Result<PathBuf> {
    let found = built
        .executables
        .iter()
        .find(|executable| !executable.is_test && executable.target == name);
    Ok(found.with_context(|| format!("Cargo built no program named {name}"))?.path.clone())
}

/// Builds `wgnode` in the dev profile. The whole workspace is selected, because fewer packages
/// would unify features differently and compile the dependencies again.
pub fn debug_binary() -> Result<PathBuf> {
    binary(&build(&mut command("build --locked --workspace --bins"))?, "wgnode")
}

/// Builds `wgnode` as it ships.
pub fn release_binary() -> Result<PathBuf> {
    binary(&build(&mut command("build --release --locked --package wgnode"))?, "wgnode")
}

fn executable(message: &Value) -> Option<Executable> {
    Some(Executable {
        path: message["executable"].as_str()?.into(),
        target: message["target"]["name"].as_str()?.to_owned(),
        package_folder: PathBuf::from(message["manifest_path"].as_str()?).parent()?.into(),
        is_test: message["profile"]["test"].as_bool()?,
    })
}
