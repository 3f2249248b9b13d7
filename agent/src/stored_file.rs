//! A JSON file that mirrors a value in memory. It is written on a thread of its own, so that a disk
//! that hangs delays no revocation, and it is written again if someone removes or changes it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A file's inode, size and modification time.
type Version = (u64, u64, SystemTime);

pub struct StoredFile<T> {
    path: PathBuf,
    /// The value that was last read or written, and the file's version then.
    stored: Arc<T>,
    version: Option<Version>,
    writing: Option<Writing<T>>,
    keeps_foreign_content: bool,
}

struct Writing<T> {
    value: Arc<T>,
    started: Instant,
    result: mpsc::Receiver<io::Result<Option<Version>>>,
}

impl<T: Serialize + PartialEq + Send + Sync + 'static> StoredFile<T> {
    /// `stored` is what the file holds now. With `keeps_foreign_content`, anything that someone
    /// else writes there is moved to `<name>.found-<time>`, since it may hold keys.
    pub fn new(path: PathBuf, stored: Arc<T>, keeps_foreign_content: bool) -> Self {
        Self { version: version(&path), path, stored, writing: None, keeps_foreign_content }
    }

    pub fn stored(&self) -> &Arc<T> {
        &self.stored
    }

    /// Makes the file hold `value`. `Ok(false)` means that a write has taken longer than `patience`,
    /// and goes on: call this again later.
    pub fn store(&mut self, value: &Arc<T>, patience: Duration) -> Result<bool> {
        if !self.finish(patience)? {
            return Ok(false);
        }
        let is_intact = version(&self.path) == self.version;
        if is_intact && (Arc::ptr_eq(value, &self.stored) || *value == self.stored) {
            return Ok(true);
        }
        let (path, to_write) = (self.path.clone(), Arc::clone(value));
        let sets_aside = !is_intact && self.keeps_foreign_content;
        let (sender, result) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            let written = replace(&path, &to_write, sets_aside);
            if written.is_ok() && !is_intact {
                tracing::warn!("{} was removed or changed, and is restored", path.display());
            }
            sender.send(written)
        })?;
        self.writing = Some(Writing { value: Arc::clone(value), started: Instant::now(), result });
        self.finish(patience)
    }

    fn finish(&mut self, patience: Duration) -> Result<bool> {
        let Some(writing) = self.writing.take() else { return Ok(true) };
        let written = match writing
            .result
            .recv_timeout(patience.saturating_sub(writing.started.elapsed()))
        {
            Ok(result) => result.map_err(anyhow::Error::from),
            Err(mpsc::RecvTimeoutError::Disconnected) => Err(anyhow!("its thread has panicked")),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                self.writing = Some(writing);
                return Ok(false);
            }
        };
        self.version = written.with_context(|| format!("writing {}", self.path.display()))?;
        self.stored = writing.value;
        Ok(true)
    }
}

/// A value that only helps the next process, so nothing waits for its file.
pub struct Remembered<T> {
    pub value: T,
    file: StoredFile<T>,
    has_warned: bool,
}

impl<T> Remembered<T>
where
    T: Serialize + DeserializeOwned + Default + Clone + PartialEq + Send + Sync + 'static,
{
    /// A file that is missing or damaged gives the default value.
    pub fn open(path: PathBuf) -> Self {
        let parsed = fs::read(&path).ok().map(|bytes| serde_json::from_slice(&bytes));
        if let Some(Err(error)) = &parsed {
            tracing::warn!("{} is damaged, and is ignored: {error}", path.display());
        }
        let value: T = parsed.and_then(Result::ok).unwrap_or_default();
        Self {
            file: StoredFile::new(path, Arc::new(value.clone()), false),
            value,
            has_warned: false,
        }
    }

    /// Starts a write if one is needed. Call it after every pass.
    pub fn store(&mut self) {
        let stored = Some(self.file.stored()).filter(|stored| ***stored == self.value).cloned();
        let value = stored.unwrap_or_else(|| Arc::new(self.value.clone()));
        match self.file.store(&value, Duration::ZERO) {
            Err(error) if !std::mem::replace(&mut self.has_warned, true) => {
                tracing::warn!("{error:#}; this process goes on from memory");
            }
            Ok(true) => self.has_warned = false,
            _ => {}
        }
    }
}

fn version(path: &Path) -> Option<Version> {
    let found = fs::metadata(path).ok()?;
    Some((found.ino(), found.len(), found.modified().ok()?))
}

/// Replaces the file atomically and syncs it. On failure the old file is intact.
fn replace(
    path: &Path,
    value: &Arc<impl Serialize>,
    sets_aside: bool,
) -> io::Result<Option<Version>> {
    let (folder, draft) = (path.parent().unwrap_or(path), path.with_added_extension("new"));
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut file = private_file(&draft)?;
        file.write_all(&serde_json::to_vec_pretty(&**value)?)?;
        file.sync_all()?;
        if sets_aside && fs::metadata(path).is_ok_and(|found| found.len() > 0) {
            let now = jiff::Timestamp::now().as_millisecond();
            fs::hard_link(path, path.with_added_extension(format!("found-{now}")))?;
        }
        let written = version(&draft);
        fs::rename(&draft, path)?;
        File::open(folder)?.sync_all().map(|()| written)
    };
    write().inspect_err(|_| _ = fs::remove_file(&draft))
}

pub fn private_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).truncate(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let file = options.open(path)?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn contents(folder: &Path) -> Vec<String> {
        let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
        let mut all: Vec<_> = files.map(|path| fs::read_to_string(path).unwrap()).collect();
        all.sort();
        all
    }

    #[test]
    fn a_file_that_is_removed_or_changed_is_restored_and_what_was_found_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let (folder, value) = (root.path().join("state"), Arc::new(7));
        let mut file = StoredFile::new(folder.join("a.json"), Arc::new(0), true);
        assert!(file.store(&value, PATIENCE).unwrap());
        fs::remove_dir_all(&folder).unwrap();
        assert!(file.store(&value, PATIENCE).unwrap());
        assert_eq!(contents(&folder), ["7"]);

        fs::write(folder.join("a.json"), "a backup").unwrap();
        assert!(file.store(&value, PATIENCE).unwrap());
        assert_eq!(contents(&folder), ["7", "a backup"]);
    }

    #[test]
    fn a_write_that_hangs_does_not_hold_up_the_caller_or_count_as_stored() {
        let folder = tempfile::tempdir().unwrap();
        // Opening a pipe for writing blocks until someone reads it.
        nix::unistd::mkfifo(&folder.path().join("a.json.new"), nix::sys::stat::Mode::S_IRWXU)
            .unwrap();
        let mut file = StoredFile::new(folder.path().join("a.json"), Arc::new(0), false);
        for value in [1, 2] {
            assert!(!file.store(&Arc::new(value), Duration::from_millis(20)).unwrap());
            assert_eq!(**file.stored(), 0);
        }
    }
}
