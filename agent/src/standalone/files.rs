//! The manifest files under the paths that the user gave, and whether they have changed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use wgnode_api::manifest::{MAX_BYTES, Manifest};

use super::Manifests;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Each file with its inode, size and time of change, or why the paths could not be listed.
pub type Snapshot = Result<BTreeMap<PathBuf, (u64, u64, i64, i64)>, String>;

pub struct Files {
    paths: Vec<PathBuf>,
    /// The last content of each file that could be read.
    manifests: Manifests,
    loaded: Snapshot,
}

impl Files {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, manifests: BTreeMap::new(), loaded: Ok(BTreeMap::new()) }
    }

    /// Fails unless every file can be read.
    pub fn read(paths: Vec<PathBuf>) -> Result<Self> {
        let mut files = Self::new(paths);
        let errors = files.load(files.snapshot());
        ensure!(errors.is_empty(), errors.join("\n"));
        Ok(files)
    }

    pub fn manifests(&self) -> &Manifests {
        &self.manifests
    }

    pub fn is_loaded(&self, snapshot: &Snapshot) -> bool {
        self.loaded == *snapshot
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut files = BTreeMap::new();
        for path in &self.paths {
            list(path, &mut files).map_err(|error| format!("{}: {error}", shown(path)))?;
        }
        Ok(files)
    }

    /// Reads what has changed, and returns what went wrong. A file that cannot be read keeps its last
    /// good content, and so does one that is empty, as it is while a shell redirects into it.
    pub fn load(&mut self, snapshot: Snapshot) -> Vec<String> {
        let before = std::mem::replace(&mut self.loaded, snapshot).unwrap_or_default();
        let files = match &self.loaded {
            Ok(files) => files,
            Err(error) => return vec![error.clone()],
        };
        self.manifests.retain(|path, _| files.contains_key(path));
        let mut errors = Vec::new();
        for (path, _) in files.iter().filter(|(path, stamp)| before.get(*path) != Some(stamp)) {
            let had_objects = self.manifests.get(path).is_some_and(|manifest| !manifest.is_empty());
            match read(path, had_objects) {
                Ok(manifest) => _ = self.manifests.insert(path.clone(), manifest),
                Err(error) => errors.push(format!("{}: {error:#}", shown(path))),
            }
        }
        errors
    }
}

pub fn shown(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_control, "?")
}

/// Links are followed, and hidden names skipped: a mounted ConfigMap has each file twice, and
/// editors keep their copies under such names.
fn list(path: &Path, files: &mut BTreeMap<PathBuf, (u64, u64, i64, i64)>) -> std::io::Result<()> {
    let stamp =
        |found: &fs::Metadata| (found.ino(), found.len(), found.ctime(), found.ctime_nsec());
    let found = fs::metadata(path)?;
    if !found.is_dir() {
        // A pipe has no state that could change, and can be read only once.
        files.insert(path.to_owned(), if found.is_file() { stamp(&found) } else { (0, 0, 0, 0) });
        return Ok(());
    }
    for entry in fs::read_dir(path)? {
        let path = entry?.path();
        let is_hidden =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let extension = path.extension().unwrap_or_default();
        if is_hidden || !EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) {
            continue;
        }
        match fs::metadata(&path) {
            Ok(found) if found.is_file() => _ = files.insert(path, stamp(&found)),
            Ok(_) => {}
            // A link that leads nowhere is a file that cannot be read, not one that was removed.
            Err(_) => _ = files.insert(path, (0, 0, 0, 0)),
        }
    }
    Ok(())
}

fn read(path: &Path, had_objects: bool) -> Result<Manifest> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).context("reading")?;
    if bytes.is_empty() && had_objects {
        bail!("the file is empty; to remove its objects, delete it or leave a comment in it");
    }
    Ok(Manifest::parse(&bytes)?)
}
