//! The half of `demo`, `bench` and `chaos` that needs root, which runs after the build.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use wgnode_lab::{process, root, tools};

/// Set in the process that is to do the work.
const INSIDE: &str = "WGNODE_XTASK_INSIDE";

/// Installs the network tools, builds wgnode with `build`, and runs this same command line again as
/// root, where `work` is done. It has mounts of its own, so even a kill leaves none behind.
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
    process::run_visibly(command.arg("--mount").arg(crate::executable()?).args(arguments))
}
