//! A file system that is small enough to fill.

use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

/// It is unmounted when dropped.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    /// Makes the folder, and mounts the disk there.
    pub fn mount(folder: &Path) -> Result<Self> {
        std::fs::create_dir(folder)?;
        mount(Some("tmpfs"), folder, Some("tmpfs"), MsFlags::empty(), Some("size=1m"))?;
        Ok(Self(folder.to_owned()))
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        umount2(&self.0, MntFlags::MNT_DETACH).ok();
    }
}

/// A script that fills the small disk at `folder`, and fails if it cannot.
pub fn fill(folder: &str) -> String {
    format!("if head -c 2M /dev/zero >'{folder}/ballast' 2>/dev/null; then exit 1; fi")
}

/// A script that undoes [`fill`].
pub fn make_room(folder: &str) -> String {
    format!("rm '{folder}/ballast'")
}
