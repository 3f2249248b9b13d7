//! One stream of records on disk: `NAME-NUMBER.jsonl`, of which the oldest is removed to stay in bounds.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::sys::statvfs::statvfs;

/// A stream loses this part of its records at a time.
const FILES: u64 = 8;
/// The history leaves this much of a disk free, for the keys.
const RESERVE: u64 = 32 << 20;

#[derive(Clone)]
pub struct Files {
    folder: PathBuf,
    name: &'static str,
    file_bytes: u64,
}

impl Files {
    pub fn new(folder: &Path, name: &'static str, bytes: u64) -> Self {
        Self { folder: folder.to_owned(), name, file_bytes: bytes / FILES }
    }

    pub fn is_off(&self) -> bool {
        self.file_bytes == 0
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Appends whole lines, and takes those that it has written out of `lines`. Returns whether it
    /// has begun a new file.
    pub fn append(&self, lines: &mut &[u8]) -> io::Result<bool> {
        // The state folder itself is its owner's to make again.
        match DirBuilder::new().mode(0o700).create(&self.folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let disk = statvfs(&self.folder)?;
        if disk.blocks_available() * disk.fragment_size() < RESERVE + lines.len() as u64 {
            return Err(ErrorKind::StorageFull.into());
        }
        let mut numbers = self.numbers()?;
        let (mut number, mut has_begun) =
            (numbers.last().copied().unwrap_or(1), numbers.is_empty());
        while !lines.is_empty() {
            let mut options = File::options();
            options.read(true).append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
            let mut file = options.open(self.path(number))?;
            let length = file.metadata()?.len();
            let room = lines.len().min(self.file_bytes.saturating_sub(length) as usize);
            // A line that is longer than a whole file gets one to itself.
            let last_break = lines[..room].iter().rposition(|byte| *byte == b'\n');
            let first_break =
                || lines.iter().position(|byte| *byte == b'\n').filter(|_| length == 0);
            let mut last = [b'\n'];
            file.read_at(&mut last, length.saturating_sub(1))?;
            // A crash may have left half a line, which must not swallow the next.
            match last_break.or_else(first_break).filter(|_| last == *b"\n") {
                Some(end) => {
                    file.write_all(&lines[..=end]).inspect_err(|_| _ = file.set_len(length))?;
                    *lines = &lines[end + 1..];
                }
                None => {
                    (number, has_begun) = (number + 1, true);
                    numbers.push(number);
                    for old in numbers.extract_if(.., |old| *old + FILES <= number) {
                        fs::remove_file(self.path(old))?;
                    }
                }
            }
        }
        Ok(has_begun)
    }

    /// Visits the lines of the files that were written to since `since`, oldest first.
    pub fn read(&self, since: SystemTime, mut visit: impl FnMut(&str)) -> io::Result<()> {
        for number in self.numbers()? {
            if fs::metadata(self.path(number))
                .and_then(|found| found.modified())
                .is_ok_and(|at| at >= since)
            {
                read_lines(&self.path(number), &mut visit)?;
            }
        }
        Ok(())
    }

    /// The oldest line that is left, if older ones have been removed.
    pub fn first_after_a_gap(&self) -> Option<String> {
        let oldest = self.numbers().ok()?.first().copied().filter(|number| *number > 1)?;
        BufReader::new(File::open(self.path(oldest)).ok()?).lines().next()?.ok()
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{}-{number:06}.jsonl", self.name))
    }

    fn numbers(&self) -> io::Result<Vec<u64>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let number = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            name.strip_prefix(self.name)?.strip_prefix('-')?.strip_suffix(".jsonl")?.parse().ok()
        };
        let mut numbers: Vec<u64> = entries.flatten().filter_map(number).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }
}

/// A file that is missing has no lines, and a damaged line is skipped.
pub fn read_lines(path: &Path, mut visit: impl FnMut(&str)) -> io::Result<()> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => file?,
    };
    for line in BufReader::with_capacity(1 << 16, file).split(b'\n') {
        str::from_utf8(&line?).into_iter().for_each(&mut visit);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(files: &Files) -> Vec<String> {
        let mut all = Vec::new();
        files.read(SystemTime::UNIX_EPOCH, |line| all.push(line.to_owned())).unwrap();
        all
    }

    #[test]
    fn the_files_stay_within_their_bound_and_keep_the_newest_lines_whole() {
        let folder = tempfile::tempdir().unwrap();
        let files = Files::new(folder.path(), "events", 800);
        let all: Vec<String> = (0..500).map(|number| format!("line {number:04}\n")).collect();
        for batch in [&all[..3], &all[3..400], &all[400..]] {
            files.append(&mut batch.concat().as_bytes()).unwrap();
        }
        let size = |entry: fs::DirEntry| entry.metadata().unwrap().len();
        assert_eq!(fs::read_dir(folder.path()).unwrap().flatten().map(size).sum::<u64>(), 800);
        assert_eq!(lines(&files), all[420..].iter().map(|line| line.trim()).collect::<Vec<_>>());
        assert_eq!(files.first_after_a_gap().unwrap(), "line 0420");
    }

    #[test]
    fn half_a_line_from_a_crash_harms_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let files = Files::new(folder.path(), "events", 8000);
        fs::write(files.path(1), b"first\n\xff\nhal").unwrap();
        files.append(&mut &b"next\n"[..]).unwrap();
        assert_eq!(lines(&files), ["first", "hal", "next"]);
        assert_eq!(files.first_after_a_gap(), None);
    }
}
