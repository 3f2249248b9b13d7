//! Where the checkout, the cache and the binary under test are.

use std::env;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, User, geteuid};

/// The network namespace of the thread that opens it.
pub(crate) const THREAD_NETNS: &str = "/proc/thread-self/ns/net";

/// The root of the checkout that this crate was built from.
pub fn workspace() -> &'static Path {
    let lab = Path::new(env!("CARGO_MANIFEST_DIR"));
    lab.ancestors().nth(2).unwrap_or(lab)
}

/// Cargo's output folder.
pub fn target() -> PathBuf {
    workspace().join(variable("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The folder of downloaded tools and kernels: `WGNODE_CACHE`, else `wgnode` in the XDG cache.
///
/// Under sudo it is the invoking user's, so that root finds what the user installed.
pub fn cache() -> Result<PathBuf> {
    if let Some(cache) = variable("WGNODE_CACHE") {
        return Ok(std::path::absolute(cache)?);
    }
    let base = variable("XDG_CACHE_HOME")
        .filter(|path| path.is_absolute())
        .or_else(|| Some(sudo_user_home().or_else(env::home_dir)?.join(".cache")))
        .context("there is no home folder to hold the cache: set WGNODE_CACHE")?;
    Ok(base.join("wgnode"))
}

/// The binary under test: `WGNODE_BIN`, else the debug build.
pub fn wgnode() -> Result<PathBuf> {
    let binary = variable("WGNODE_BIN").unwrap_or_else(|| target().join("debug/wgnode"));
    ensure!(
        binary.is_file(),
        "{} does not exist: run `cargo build -p wgnode`, or point WGNODE_BIN at the binary",
        binary.display()
    );
    Ok(std::path::absolute(binary)?)
}

/// PATH, with the system folders that Debian leaves off an ordinary user's.
pub(crate) fn program_folders() -> Vec<PathBuf> {
    let mut folders: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    for folder in ["/usr/sbin", "/sbin"].map(PathBuf::from) {
        if !folders.contains(&folder) {
            folders.push(folder);
        }
    }
    folders
}

/// A path to an open file, even one with no name, that this process and its children can open.
pub(crate) fn of_open(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn sudo_user_home() -> Option<PathBuf> {
    let uid = env::var("SUDO_UID").ok().filter(|_| geteuid().is_root())?.parse().ok()?;
    Some(User::from_uid(Uid::from_raw(uid)).ok()??.dir)
}
