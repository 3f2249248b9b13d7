//! The manifest files under the paths that the user gave, and whether they have changed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use wgnode_api::manifest::{MAX_BYTES, Manifest};

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
pub const EMPTIED: &str =
    "the file is empty; to remove its objects, delete it or leave a comment in it";

/// The objects of each file.
pub type Manifests = BTreeMap<PathBuf, Manifest>;

/// A file's inode, size and ctime in seconds and nanoseconds. It changes when the file does.
type FileVersion = (u64, u64, i64, i64);

/// The version of each file, or why a file or one of the given paths cannot be read.
type Snapshot = BTreeMap<PathBuf, Result<FileVersion, String>>;

/// The version of what is not a regular file. A pipe can be read only once, so it never changes.
const SPECIAL: FileVersion = (0, 0, 0, 0);
/// Changes to several files are read together once none is changing. After this many polls, a file
/// that keeps changing no longer holds up the others.
const MOST_POLLS: u32 = 6;

pub struct Files {
    paths: Vec<PathBuf>,
    /// The last good content of each file.
    manifests: Manifests,
    loaded: Snapshot,
    last_poll: Snapshot,
    /// For how many polls a change has been waiting.
    polls: u32,
}

impl Files {
    /// Returns the files that can be read, and the errors of the others.
    pub fn open(paths: Vec<PathBuf>) -> (Self, Vec<String>) {
        let (manifests, loaded, last_poll) = Default::default();
        let mut files = Self { paths, manifests, loaded, last_poll, polls: 0 };
        let errors = files.load(files.snapshot(), true);
        (files, errors)
    }

    /// Fails unless every file can be read.
    pub fn read(paths: Vec<PathBuf>) -> Result<Self> {
        let (files, errors) = Self::open(paths);
        ensure!(errors.is_empty(), errors.join("\n"));
        Ok(files)
    }

    pub fn manifests(&self) -> &Manifests {
        &self.manifests
    }

    /// Whether it is known what has become of the objects that the file at this absolute path once
    /// held: it has been read, or is gone from a folder that still has manifests. An empty file or
    /// folder may be an accident, and a path that is no longer given may be a typing mistake.
    pub fn accounts_for(&self, origin: &Path) -> bool {
        if self.loaded.keys().any(|path| absolute(path) == origin) {
            return !self.is_empty(origin)
                && self.manifests.keys().any(|path| absolute(path) == origin);
        }
        let is_given = |folder| self.paths.iter().any(|path| absolute(path) == folder);
        let has_files =
            |folder| self.manifests.keys().any(|path| absolute(path).parent() == Some(folder));
        origin.parent().is_some_and(|folder| is_given(folder) && has_files(folder))
    }

    /// Whether the file at this absolute path is a regular one of no bytes.
    pub fn is_empty(&self, origin: &Path) -> bool {
        let mut empty = self.loaded.iter().filter(|(_, found)| matches!(found, Ok((1.., 0, ..))));
        empty.any(|(path, _)| absolute(path) == origin)
    }

    /// Reads the files that have changed and were the same at the last poll, so that none is read
    /// while it is being written. Returns their errors, or `None` if there is no such file.
    pub fn poll(&mut self) -> Option<Vec<String>> {
        let mut now = self.snapshot();
        let before = std::mem::replace(&mut self.last_poll, now.clone());
        self.polls = if now == self.loaded { 0 } else { self.polls.saturating_add(1) };
        if now != before && self.polls < MOST_POLLS {
            return None;
        }
        let all = before.keys().chain(self.last_poll.keys());
        for path in all.filter(|path| before.get(*path) != self.last_poll.get(*path)) {
            now.remove(path);
            now.extend(self.loaded.get(path).map(|version| (path.clone(), version.clone())));
        }
        (now != self.loaded).then(|| self.load(now, false))
    }

    fn snapshot(&self) -> Snapshot {
        let mut files = Snapshot::new();
        for path in &self.paths {
            if let Err(error) = list(path, &mut files) {
                files.insert(path.clone(), Err(error.to_string()));
            }
        }
        files
    }

    /// A file that cannot be read keeps its last good content. So does an empty file, because a
    /// shell's `>` empties it before writing.
    fn load(&mut self, snapshot: Snapshot, is_first: bool) -> Vec<String> {
        let before = std::mem::replace(&mut self.loaded, snapshot);
        self.manifests.retain(|path, _| may_exist(&self.loaded, path));
        let mut errors = Vec::new();
        for (path, version) in &self.loaded {
            let had_objects = self.manifests.get(path).is_some_and(|manifest| !manifest.is_empty());
            let manifest = match version {
                _ if before.get(path) == Some(version) => continue,
                Err(error) => Err(anyhow!("{error}")),
                // Opening a pipe could block for ever.
                Ok(SPECIAL) if !is_first => Err(anyhow!("it is no longer a regular file")),
                Ok(_) => read(path, had_objects),
            };
            match manifest {
                Ok(manifest) => _ = self.manifests.insert(path.clone(), manifest),
                Err(error) => errors.push(format!("{}: {error:#}", printable(path))),
            }
        }
        errors
    }
}

/// A file in a folder that cannot be listed is not known to be removed.
fn may_exist(snapshot: &Snapshot, path: &Path) -> bool {
    let folder = path.parent().and_then(|folder| snapshot.get(folder));
    snapshot.contains_key(path) || folder.is_some_and(Result::is_err)
}

/// The path as it is if the working folder is gone.
pub fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

/// The path without control characters, which could forge a log line.
pub fn printable(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_control, "?")
}

/// Follows symbolic links and skips hidden names. A mounted ConfigMap has a hidden second copy of
/// each file, and editors give their temporary files such names.
fn list(path: &Path, files: &mut Snapshot) -> std::io::Result<()> {
    let version =
        |found: &fs::Metadata| (found.ino(), found.len(), found.ctime(), found.ctime_nsec());
    let found = fs::metadata(path)?;
    if !found.is_dir() {
        files.insert(path.to_owned(), Ok(if found.is_file() { version(&found) } else { SPECIAL }));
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
            Ok(found) if found.is_file() => _ = files.insert(path, Ok(version(&found))),
            Ok(_) => {}
            // A dangling link counts as an unreadable file, not a removed one, so its objects stay.
            Err(error) => _ = files.insert(path, Err(error.to_string())),
        }
    }
    Ok(())
}

fn read(path: &Path, had_objects: bool) -> Result<Manifest> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).context("reading")?;
    if bytes.is_empty() && had_objects {
        bail!(EMPTIED);
    }
    Ok(Manifest::parse(&bytes)?)
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::peer;
    use super::*;

    fn reload(files: &mut Files) -> (Vec<String>, usize) {
        let errors = [(); 2].map(|()| files.poll().unwrap_or_default()).concat();
        (errors, files.manifests().values().map(|manifest| manifest.peers.len()).sum())
    }

    #[test]
    fn a_file_keeps_its_last_good_content_until_it_is_valid_again_or_deleted() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut files) =
            (folder.path().join("a.yaml"), Files::open(vec![folder.path().into()]).0);
        for (text, error, peers) in [
            (peer("alice", ""), None, 1),
            ("broken: [\n".to_owned(), Some("line"), 1),
            (String::new(), Some("the file is empty"), 1),
            ("# nobody".to_owned(), None, 0),
            (peer("alice", "") + &peer("bob", ""), None, 2),
        ] {
            fs::write(&path, &text).unwrap();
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

    #[test]
    fn a_path_that_is_missing_is_a_pipe_or_keeps_changing_holds_up_no_other_file() {
        let folder = tempfile::tempdir().unwrap();
        let [peers, other] = ["peers.yaml", "other.yaml"].map(|name| folder.path().join(name));
        let pipe = |_| {
            _ = fs::remove_file(&other)
                .map(|()| nix::unistd::mkfifo(&other, nix::sys::stat::Mode::S_IRWXU))
        };
        let faults: [&dyn Fn(u32); 3] = [
            &|_| _ = fs::remove_file(&other),
            &|poll| fs::write(&other, peer("carl", "") + &"#".repeat(poll as usize + 1)).unwrap(),
            &pipe,
        ];
        for fault in faults {
            fs::write(&peers, peer("alice", "") + &peer("bob", "")).unwrap();
            fs::write(&other, peer("carl", "")).unwrap();
            let mut files = Files::read(vec![other.clone(), peers.clone()]).unwrap();
            fs::write(&peers, peer("bob", "")).unwrap();
            for poll in 0..MOST_POLLS {
                fault(poll);
                files.poll();
            }
            let all = files.manifests().values().flat_map(|manifest| &manifest.peers);
            assert_eq!(all.map(|peer| peer.name()).collect::<Vec<_>>(), ["carl", "bob"]);
        }
    }
}
