//! Builds for arm64 on an x86-64 machine.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use wgnode_lab::{paths, tools};

use crate::cargo::{self, Executable};

/// Builds `wgnode` as it ships.
pub fn release_binary() -> Result<PathBuf> {
    cargo::binary(&cargo::build(&mut build("--package wgnode")?)?, "wgnode")
}

/// Builds the tests that run on the emulated arm64 kernel.
pub fn tests() -> Result<Vec<Executable>> {
    let mut command = build("--package wgnode-tests --test datapath --test tunnel")?;
    Ok(cargo::build(&mut command)?.executables)
}

/// The standard library is compiled too, so that any toolchain will do, with or without rustup.
fn build(targets: &str) -> Result<Command> {
    tools::ensure(tools::ARM64_COMPILER)?;
    let arguments =
        format!("build --release --locked {targets} --target aarch64-unknown-linux-gnu");
    let mut command = cargo::with_library(&arguments, "std,panic_unwind")?;
    // Some build scripts run again for `-Z`, so in one folder the two builds would undo each other.
    command.arg("--target-dir").arg(paths::target().join("arm64"));
    command.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    Ok(command)
}
