//! The folder on a BPF file system in which maps and links outlive the process.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use aya::maps::{Map, MapData, MapError};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use wgnode_abi::Address;

/// Ends the name of every pinned map.
const LAYOUT: u32 = 1;
const USUAL_MOUNT: &str = "/sys/fs/bpf";
/// The source of a mount that is ours to remove.
const OUR_MOUNT: &str = "wgnode";

pub struct Pins {
    dir: PathBuf,
    is_new: bool,
    lock: File,
}

impl Pins {
    pub fn create(dir: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir)?;
        let create = || {
            mount_bpffs(&dir)?;
            let pins = Self::lock(&dir)?;
            fs::create_dir_all(pins.maps())?;
            fs::create_dir_all(pins.links())?;
            anyhow::Ok(pins)
        };
        create().with_context(|| format!("the BPF folder {}", dir.display()))
    }

    pub fn existing(dir: &Path) -> Result<Option<Self>> {
        is_bpffs(dir).then(|| Self::lock(&dir.canonicalize()?)).transpose()
    }

    fn lock(dir: &Path) -> Result<Self> {
        let lock = File::open(dir)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another wgnode uses it: give each its own --bpf-dir")
            }
            result => result?,
        }
        Ok(Self { is_new: !dir.join("maps").exists(), dir: dir.canonicalize()?, lock })
    }

    /// Whether nothing was pinned here before.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    pub fn maps(&self) -> PathBuf {
        self.dir.join("maps")
    }

    pub fn links(&self) -> PathBuf {
        self.dir.join("links")
    }

    /// Opens the map `name`, in the layout of this release.
    pub fn map<M: TryFrom<Map, Error = MapError>>(&self, name: &str) -> Result<M> {
        let path = self.maps().join(format!("{name}_{LAYOUT}"));
        let open = || M::try_from(Map::from_map_data(MapData::from_pin(&path)?)?);
        open().with_context(|| format!("opening the map {}", path.display()))
    }

    pub fn map_of<A: Address, M: TryFrom<Map, Error = MapError>>(&self, name: &str) -> Result<M> {
        self.map(&format!("{name}{}", A::VERSION))
    }

    pub fn remove(self) -> Result<()> {
        for folder in [self.links(), self.maps()].iter().filter(|folder| folder.exists()) {
            fs::remove_dir_all(folder).with_context(|| format!("removing {}", folder.display()))?;
        }
        drop(self.lock);
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        // The kernel writes a space in a path as an octal escape.
        let ours = format!("{OUR_MOUNT} {} bpf ", self.dir.to_string_lossy().replace(' ', "\\040"));
        if mounts.lines().any(|line| line.starts_with(&ours)) {
            umount2(&self.dir, MntFlags::MNT_DETACH).context("unmounting the BPF folder")?;
        }
        // It stays if it holds someone else's files, or is someone else's mount.
        fs::remove_dir(&self.dir).ok();
        Ok(())
    }
}

/// The two maps whose size is a setting.
pub fn flow_maps<A: Address>() -> [String; 2] {
    ["flows", "ports"].map(|name| format!("{name}{}_{LAYOUT}", A::VERSION))
}

fn is_bpffs(path: &Path) -> bool {
    statfs(path).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
}

/// Makes `dir` a folder on a BPF file system, and mounts one if none is there.
pub fn mount_bpffs(dir: &Path) -> Result<()> {
    let nearest = dir.ancestors().find(|path| path.exists()).unwrap_or(dir);
    if !is_bpffs(nearest) {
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
