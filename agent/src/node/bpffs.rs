//! Finds or mounts the BPF file system.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

const USUAL_MOUNT: &str = "/sys/fs/bpf";
/// The source name of a mount that wgnode made for itself, and so may unmount.
const OUR_MOUNT: &str = "wgnode";

/// Whether `path` is on a BPF file system.
pub fn holds(path: &Path) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
}

/// Makes `dir` a folder on a BPF file system, and mounts one if none is there.
pub fn provide(dir: &Path) -> Result<()> {
    let nearest = dir.ancestors().find(|path| path.exists()).unwrap_or(dir);
    if !holds(nearest) {
        let (source, target) = match dir.starts_with(USUAL_MOUNT) {
            true => ("bpf", Path::new(USUAL_MOUNT)),
            false => (OUR_MOUNT, dir),
        };
        let existed = target.exists();
        fs::create_dir_all(target).context("this kernel has no BPF file system")?;
        if fs::read_dir(target)?.next().is_some() {
            bail!("it is not on a BPF file system, and mounting one would hide the files in it");
        }
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        if let Err(error) = mount(Some(source), target, Some("bpf"), flags, Some("mode=700")) {
            if !existed {
                fs::remove_dir(target).ok();
            }
            bail!(
                "no BPF file system is mounted there, and mounting one failed ({error}): \
                   run `mount -t bpf bpf {}` as root",
                target.display()
            );
        }
        warn_if_mount_is_private(target);
    }
    Ok(fs::create_dir_all(dir)?)
}

/// Undoes [`provide`], if that mounted a file system for `dir` alone.
pub fn unmount(dir: &Path) -> Result<()> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    if is_our_mount(&mounts, dir) {
        umount2(dir, MntFlags::MNT_DETACH).context("unmounting the BPF folder")?;
    }
    Ok(())
}

/// `mounts` is the text of /proc/self/mounts.
fn is_our_mount(mounts: &str, dir: &Path) -> bool {
    // The kernel writes a space in a path as an octal escape.
    let ours = format!("{OUR_MOUNT} {} bpf ", dir.to_string_lossy().replace(' ', "\\040"));
    mounts.lines().any(|line| line.starts_with(&ours))
}

/// Warns if this process has a mount namespace of its own, as under `ip netns exec`.
fn warn_if_mount_is_private(target: &Path) {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let parent = namespace(&nix::unistd::getppid().to_string());
    if parent.is_some() && parent != namespace("self") {
        tracing::warn!(
            "the BPF file system on {} is private to this process, so NAT and policy stop when it \
             exits; to keep them over a restart, mount one beforehand and name it with --bpf-dir",
            target.display()
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mount_that_wgnode_made_for_the_very_folder_is_ours() {
        let mounts = "bpf /sys/fs/bpf bpf rw 0 0\nwgnode /run/my\\040maps bpf rw 0 0\n";
        let is_ours = |dir| is_our_mount(mounts, Path::new(dir));
        assert_eq!(["/run/my maps", "/sys/fs/bpf", "/run/my"].map(is_ours), [true, false, false]);
    }
}
