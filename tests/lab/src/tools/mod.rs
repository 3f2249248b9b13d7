//! Installs the programs that the lab needs, once.
//!
//! Small system programs are installed with apt. All else goes into a folder of the cache, which
//! takes no root, starts no service and cannot conflict with what the machine has.

mod apt;
mod cache;
mod catalog;
mod tool;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use catalog::*;
use tool::Source;
pub use tool::Tool;

/// Installs those of `tools` that are missing.
pub fn ensure<'a>(tools: impl IntoIterator<Item = &'a Tool>) -> Result<()> {
    let mut missing = Vec::new();
    for tool in tools {
        if !missing.contains(&tool) && !is_installed(tool) {
            missing.push(tool);
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let unavailable: Vec<_> = missing.iter().filter_map(|tool| tool.missing_installer()).collect();
    ensure!(
        unavailable.is_empty(),
        "these tools are missing, and so is the package manager that installs them:\n{}",
        unavailable.join("\n")
    );

    let _lock = cache::lock()?;
    // The process that held the lock may have installed some of them.
    missing.retain(|tool| !is_installed(tool));
    let mut packages = Vec::new();
    missing.retain(|tool| match tool.source {
        Source::Apt(own) => {
            packages.extend(own);
            false
        }
        _ => true,
    });
    // The apt packages go first, because the other installs run their programs.
    if !packages.is_empty() {
        eprintln!("==> Installing with apt: {}", packages.join(" "));
        apt::install(&packages)?;
    }
    for (index, tool) in missing.iter().enumerate() {
        let folder = tool.folder()?;
        eprintln!("==> Installing {} ({} of {})", folder.display(), index + 1, missing.len());
        cache::install(tool).with_context(|| format!("cannot install {}", tool.name))?;
    }
    Ok(())
}

fn is_installed(tool: &Tool) -> bool {
    tool.is_present() || (tool.source == Source::RustLibrary && rust_library().is_ok())
}

/// The source of Rust's standard library: the copy in the cache, or else the toolchain's.
pub fn rust_library() -> Result<PathBuf> {
    let sysroot = crate::process::run(Command::new("rustc").args(["--print", "sysroot"]))?;
    [RUST_SOURCE.folder()?, sysroot.trim().into()]
        .map(|root| root.join("lib/rustlib/src/rust/library"))
        .into_iter()
        .find(|library| library.is_dir())
        .context("rust-src is not installed")
}
