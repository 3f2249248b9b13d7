//! Installs wgnode as a user would: from a Git repository, with the stock toolchain.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;
use wgnode_lab::{paths, process};

use crate::cargo;

/// An installation, which is removed when dropped.
pub struct Installed {
    folder: TempDir,
}

impl Installed {
    pub fn binary(&self) -> PathBuf {
        self.folder.path().join("bin/wgnode")
    }
}

/// Removes the release builds of wgnode's own crates, so that the install reuses only those of its
/// dependencies. Cargo would otherwise mistake the checkout's crates for the snapshot's, and a file
/// that is missing from the repository would go unnoticed.
pub fn clean_own_crates() -> Result<()> {
    let clean = "clean --release -p wgnode -p wgnode-abi -p wgnode-api -p wgnode-core";
    process::run_visibly(&mut cargo::command(clean))
}

/// Installs the working tree, with its uncommitted changes and without what Git ignores. Call
/// [`clean_own_crates`] first.
pub fn from_snapshot() -> Result<Installed> {
    let folder = tempfile::Builder::new().prefix("wgnode-install-").tempdir()?;
    let name = folder.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
    let repository = folder.path().join(&name);
    snapshot(&repository)?;

    // Run from outside the checkout, so that the install cannot depend on `.cargo/config.toml`.
    let mut install = cargo::command("install --locked wgnode");
    install.current_dir(&folder).arg("--git").arg(format!("file://{}", repository.display()));
    install.arg("--root").arg(folder.path()).arg("--target-dir").arg(paths::target());
    let outcome = process::run_visibly(&mut install);
    remove_clones(&name);
    outcome.map(|()| Installed { folder })
}

fn snapshot(repository: &Path) -> Result<()> {
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        // The user's Git settings might sign commits or run hooks. And if a Git hook runs the
        // tests, it sets `GIT_INDEX_FILE` to the real repository's index.
        git.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
        git.env_remove("GIT_INDEX_FILE").env("GIT_DIR", repository);
        git.env("GIT_WORK_TREE", paths::workspace()).current_dir(paths::workspace());
        process::run(
            git.args(["-c", "user.name=xtask", "-c", "user.email=xtask@localhost"]).args(arguments),
        )
    };
    git(&["init"])?;
    git(&["add", "--all"])?;
    git(&["commit", "--message", "Snapshot"]).map(drop)
}

/// Cargo keeps a clone and a checkout of every repository. The snapshot's will never be used again.
fn remove_clones(name: &str) {
    let Ok(home) = cargo::home() else { return };
    let folders = ["git/db", "git/checkouts"].map(|folder| fs::read_dir(home.join(folder)));
    for clone in folders.into_iter().flatten().flatten().flatten() {
        if clone.file_name().to_string_lossy().starts_with(&format!("{name}-")) {
            let _ = fs::remove_dir_all(clone.path());
        }
    }
}
