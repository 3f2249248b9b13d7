//! Finds or mounts the BPF file system.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

const USUAL_MOUNT: &str = "/sys/fs/bpf";
/// The source of a mount that is ours to remove.
const OUR_MOUNT: &str = "wgnode";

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
            bail!("it is not on a BPF file system, and a mount would hide its files");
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

/// Undoes [`provide`], if that mounted one for `dir` alone.
pub fn unmount(dir: &Path) -> Result<()> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
    // The kernel writes a space in a path as an octal escape.
    let ours = format!("{OUR_MOUNT} {} bpf ", dir.to_string_lossy().replace(' ', "\\040"));
    if mounts.lines().any(|line| line.starts_with(&ours)) {
        umount2(dir, MntFlags::MNT_DETACH).context("unmounting the BPF folder")?;
    }
    Ok(())
}

/// As under `ip netns exec`, which gives each command mounts of its own.
fn warn_if_mount_is_private(target: &Path) {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let parent = namespace(&nix::unistd::getppid().to_string());
    if parent.is_some() && parent != namespace("self") {
        tracing::warn!(
            "the BPF file system on {} ends with this process, and NAT and policy end with it; \
             to keep them over a restart, mount one beforehand and name it with --bpf-dir",
            target.display()
        );
    }
}
