//! The manifest files under the paths that the user gave, and whether they have changed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use wgnode_api::manifest::{MAX_BYTES, Manifest};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// The objects of each file.
pub type Manifests = BTreeMap<PathBuf, Manifest>;

/// A file's inode, size and ctime in seconds and nanoseconds. It changes when the file does.
type FileVersion = (u64, u64, i64, i64);

/// The version of each file, or why the paths could not be listed.
pub type Snapshot = Result<BTreeMap<PathBuf, FileVersion>, String>;

pub struct Files {
    paths: Vec<PathBuf>,
    /// The last good content of each file.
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
            list(path, &mut files).map_err(|error| format!("{}: {error}", printable(path)))?;
        }
        Ok(files)
    }

    /// Reads the files that have changed, and returns the errors. A file that cannot be read keeps
    /// its last good content. So does an empty file, because a shell's `>` empties it before writing.
    pub fn load(&mut self, snapshot: Snapshot) -> Vec<String> {
        let before = std::mem::replace(&mut self.loaded, snapshot).unwrap_or_default();
        let files = match &self.loaded {
            Ok(files) => files,
            Err(error) => return vec![error.clone()],
        };
        self.manifests.retain(|path, _| files.contains_key(path));
        let mut errors = Vec::new();
        for (path, _) in files.iter().filter(|(path, version)| before.get(*path) != Some(version)) {
            let had_objects = self.manifests.get(path).is_some_and(|manifest| !manifest.is_empty());
            match read(path, had_objects) {
                Ok(manifest) => _ = self.manifests.insert(path.clone(), manifest),
                Err(error) => errors.push(format!("{}: {error:#}", printable(path))),
            }
        }
        errors
    }
}

/// The path without control characters, which could forge a log line.
pub fn printable(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_control, "?")
}

/// Follows symbolic links and skips hidden names. A mounted ConfigMap has a hidden second copy of
/// each file, and editors give their temporary files such names.
fn list(path: &Path, files: &mut BTreeMap<PathBuf, FileVersion>) -> std::io::Result<()> {
    let version =
        |found: &fs::Metadata| (found.ino(), found.len(), found.ctime(), found.ctime_nsec());
    let found = fs::metadata(path)?;
    if !found.is_dir() {
        // A pipe can be read only once, so it gets a version that never changes.
        files.insert(path.to_owned(), if found.is_file() { version(&found) } else { (0, 0, 0, 0) });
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
            Ok(found) if found.is_file() => _ = files.insert(path, version(&found)),
            Ok(_) => {}
            // A dangling link counts as an unreadable file, not a removed one, so its objects stay.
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

#[cfg(test)]
mod tests {
    use super::super::fixtures::peer;
    use super::*;

    fn reload(files: &mut Files) -> (Vec<String>, usize) {
        let errors = files.load(files.snapshot());
        (errors, files.manifests().values().map(|manifest| manifest.peers.len()).sum())
    }

    #[test]
    fn a_file_keeps_its_last_good_content_until_it_is_valid_again_or_deleted() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut files) =
            (folder.path().join("a.yaml"), Files::new(vec![folder.path().into()]));
        for (text, error, peers) in [
            (peer("alice", ""), None, 1),
            ("broken: [\n".to_owned(), Some("line"), 1),
            (String::new(), Some("the file is empty"), 1),
            ("# nobody".to_owned(), None, 0),
            (peer("alice", "") + &peer("bob", ""), None, 2),
        ] {
            fs::write(&path, &text).unwrap();
            assert!(!files.is_loaded(&files.snapshot()));
            let (errors, count) = reload(&mut files);
            assert_eq!((errors.len(), count), (error.iter().len(), peers), "{text}");
            assert!(errors.concat().contains(error.unwrap_or_default()), "{errors:?}");
            assert_eq!(reload(&mut files), (Vec::new(), peers), "an error is reported once");
        }
        fs::remove_file(&path).unwrap();
        assert_eq!(reload(&mut files), (Vec::new(), 0));
    }

    #[test]
    fn a_dangling_link_and_a_missing_folder_remove_nothing() {
        let root = tempfile::tempdir().unwrap();
        let (target, folder) = (root.path().join("target"), root.path().join("manifests"));
        fs::write(&target, peer("alice", "")).unwrap();
        fs::create_dir(&folder).unwrap();
        std::os::unix::fs::symlink(&target, folder.join("a.yaml")).unwrap();
        let mut files = Files::read(vec![folder.clone()]).unwrap();

        fs::remove_file(&target).unwrap();
        let (errors, peers) = reload(&mut files);
        assert_eq!((errors.len(), peers), (1, 1));
        fs::remove_dir_all(&folder).unwrap();
        let (errors, peers) = reload(&mut files);
        assert_eq!((errors.len(), peers), (1, 1));
    }
}
