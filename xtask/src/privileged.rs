//! Runs the part of `demo`, `bench` and `chaos` that needs root, after building as the user.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use wgnode_lab::{process, root, tools};

/// This variable is set in the second process, which runs as root and does the work.
const INSIDE: &str = "WGNODE_XTASK_INSIDE";

/// Installs the network tools, builds wgnode with `build`, and runs the same command line again as
/// root, where it calls `work`. That process has its own mount namespace, so no mount is left
/// behind even if it is killed.
pub fn after_build(
    build: impl FnOnce() -> Result<PathBuf>,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if std::env::var_os(INSIDE).is_some() {
        return work();
    }
    root::acquire()?;
    tools::ensure(tools::NETWORK)?;
    run_again(&build()?, std::env::args_os().skip(1))
}

/// Runs this program as root, for work that uses `wgnode` and builds nothing.
pub fn run_again(wgnode: &Path, arguments: impl IntoIterator<Item = OsString>) -> Result<()> {
    let mut command =
        root::command("unshare", &[("WGNODE_BIN", wgnode.as_ref()), (INSIDE, "1".as_ref())])?;
    process::run_visibly(command.arg("--mount").arg(executable()?).args(arguments))
}

/// The path of xtask itself, to run it again as root.
pub fn executable() -> Result<PathBuf> {
    let path = std::env::current_exe()?;
    // A build of the workspace replaces the file, and Linux then appends this suffix to the path.
    Ok(path
        .to_str()
        .and_then(|path| path.strip_suffix(" (deleted)"))
        .map_or(path.clone(), Into::into))
}
