//! Container image archives, written without a container engine.

mod archive;
mod libraries;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use self::archive::{Entry, Image};
use crate::architecture::Architecture;
use crate::process::run;
use crate::{paths, tools};

/// The tag of the image that [`busybox`] writes.
pub const BUSYBOX: &str = "busybox:lab";
/// The tag of the image that [`pause`] writes.
pub const PAUSE: &str = "pause:lab";

const ENTRYPOINT: &str = "/usr/local/bin/wgnode";

/// Writes an image that holds `binary` as its entrypoint, the libraries it needs and the licence.
/// Any user can run it, and it needs nothing writable.
pub fn write(binary: &Path, tag: &str, output: &Path) -> Result<()> {
    write_for(Architecture::HOST, binary, tag, output)
}

/// [`write`], for a binary of any architecture.
pub fn write_for(
    architecture: Architecture,
    binary: &Path,
    tag: &str,
    output: &Path,
) -> Result<()> {
    archive::write(&with_wgnode(architecture, binary)?, tag, output)
}

/// Writes the files of that image into a folder.
pub fn unpack_for(architecture: Architecture, binary: &Path, folder: &Path) -> Result<()> {
    archive::unpack(&with_wgnode(architecture, binary)?, folder)
}

fn with_wgnode(architecture: Architecture, binary: &Path) -> Result<Image> {
    let mut image = Image { architecture, ..Image::new(&[ENTRYPOINT]) };
    image.copy(binary, ENTRYPOINT.as_ref(), 0o755)?;
    let libraries = if architecture == Architecture::HOST {
        libraries::needed_by(binary)?
    } else {
        libraries::needed_on_arm64(binary)?
    };
    for library in libraries {
        image.copy(&library.on_host, &library.in_image, 0o755)?;
    }
    let licence = paths::workspace().join("LICENSE");
    image.copy(&licence, "/usr/share/doc/wgnode/LICENSE".as_ref(), 0o644)?;
    Ok(image)
}

/// Writes [`BUSYBOX`], which has a shell, `httpd`, `wget` and the rest on its PATH.
pub fn busybox(output: &Path) -> Result<()> {
    let mut image = with_busybox(&[])?;
    for applet in run(tools::BUSYBOX.command("busybox")?.arg("--list"))?.lines() {
        image.add(&Path::new("/bin").join(applet), Entry::Link { target: "busybox" });
    }
    archive::write(&image, BUSYBOX, output)
}

/// Writes [`PAUSE`], which holds a pod's namespaces open.
pub fn pause(output: &Path) -> Result<()> {
    archive::write(&with_busybox(&["/bin/busybox", "sleep", "inf"])?, PAUSE, output)
}

fn with_busybox(entrypoint: &'static [&'static str]) -> Result<Image> {
    tools::ensure([&tools::BUSYBOX])?;
    let mut image = Image::new(entrypoint);
    image.copy(&tools::BUSYBOX.program("busybox")?, "/bin/busybox".as_ref(), 0o755)?;
    Ok(image)
}

impl Image {
    fn new(entrypoint: &'static [&'static str]) -> Self {
        let mut image =
            Self { files: BTreeMap::new(), entrypoint, architecture: Architecture::HOST };
        image.add("/tmp".as_ref(), Entry::Folder { mode: 0o1777 });
        image
    }

    fn copy(&mut self, from: &Path, to: &Path, mode: u32) -> Result<()> {
        let content = fs::read(from).with_context(|| format!("cannot read {}", from.display()))?;
        self.add(to, Entry::File { mode, content });
        Ok(())
    }

    /// Adds an entry and its parent folders. An existing entry is not replaced.
    fn add(&mut self, path: &Path, entry: Entry) {
        let path = path.strip_prefix("/").unwrap_or(path);
        for folder in path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty()) {
            self.files.entry(folder.into()).or_insert(Entry::Folder { mode: 0o755 });
        }
        self.files.entry(path.into()).or_insert(entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_binary_gives_the_same_archive_wherever_and_whenever_it_was_built() {
        let folder = tempfile::tempdir().unwrap();
        let [copy, first, second] = ["copy", "1.tar", "2.tar"].map(|name| folder.path().join(name));
        fs::copy("/bin/sh", &copy).unwrap();
        write("/bin/sh".as_ref(), "wgnode:dev", &first).unwrap();
        write(&copy, "wgnode:dev", &second).unwrap();
        assert!(fs::read(first).unwrap() == fs::read(second).unwrap());
    }
}
