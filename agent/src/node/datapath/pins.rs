//! The folder on a BPF file system in which maps and links are pinned, so that they outlive the
//! process. It is locked while a process uses it.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use aya::Ebpf;
use aya::maps::{Map, MapData, MapError};
use wgnode_abi::Address;

use crate::node::bpffs;

/// The version of the maps' layouts, which ends the name of every pinned map.
const LAYOUT: u32 = 1;

pub struct Pins {
    dir: PathBuf,
    is_new: bool,
    lock: File,
}

impl Pins {
    pub fn create(dir: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir)?;
        let create = || {
            bpffs::provide(&dir)?;
            let pins = Self::lock(&dir)?;
            fs::create_dir_all(pins.maps())?;
            fs::create_dir_all(pins.links())?;
            anyhow::Ok(pins)
        };
        create().with_context(|| format!("the BPF folder {}", dir.display()))
    }

    pub fn existing(dir: &Path) -> Result<Option<Self>> {
        bpffs::holds(dir).then(|| Self::lock(&dir.canonicalize()?)).transpose()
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

    /// Makes the folders again if they have vanished, and pins those of `maps` whose files are
    /// missing. Returns how many that were.
    pub fn restore<'a>(&mut self, maps: impl Iterator<Item = (&'a str, &'a Map)>) -> Result<usize> {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        if fs::metadata(&self.dir).ok().map(identity) != Some(identity(self.lock.metadata()?)) {
            self.lock = Self::create(&self.dir)?.lock;
        }
        let (suffix, mut restored) = (format!("_{LAYOUT}"), 0);
        fs::create_dir_all(self.maps())?;
        fs::create_dir_all(self.links())?;
        for (name, map) in maps.filter(|(name, _)| name.ends_with(&suffix)) {
            let path = self.maps().join(name);
            if !path.exists() {
                map.pin(&path).with_context(|| format!("pinning {}", path.display()))?;
                restored += 1;
            }
        }
        Ok(restored)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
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

    /// The one pin of the transit programs. An upgrade removes unknown files from the other folders.
    pub fn transit(&self) -> PathBuf {
        self.dir.join(format!("learned_{LAYOUT}"))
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
        fs::remove_file(self.transit()).ok();
        drop(self.lock);
        bpffs::unmount(&self.dir)?;
        // This fails, rightly, if the folder holds someone else's files or is someone else's mount
        // point.
        fs::remove_dir(&self.dir).ok();
        Ok(())
    }
}

/// The names of the family's two maps that `--max-flows` sizes.
pub fn flow_maps<A: Address>() -> [String; 2] {
    ["flows", "ports"].map(|name| format!("{name}{}_{LAYOUT}", A::VERSION))
}

/// Takes an unpinned map out of the loaded object.
pub fn take_unpinned<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    let map = ebpf.take_map(name).with_context(|| format!("the eBPF object has no map {name}"))?;
    Ok(map.try_into()?)
}

pub fn take_unpinned_of<A: Address, M: TryFrom<Map, Error = MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<M> {
    take_unpinned(ebpf, &format!("{name}{}", A::VERSION))
}
