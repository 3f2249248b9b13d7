//! The loader and shared libraries that a binary needs.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::process::run;

#[derive(Debug, PartialEq)]
pub(super) struct Library {
    pub on_host: PathBuf,
    pub in_image: PathBuf,
}

pub(super) fn needed_by(binary: &Path) -> Result<Vec<Library>> {
    let output = Command::new("ldd").env("LC_ALL", "C").arg(binary).output();
    let output = output.context("cannot start ldd")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    if complaint.contains("not a dynamic executable") {
        return Ok(Vec::new());
    }
    ensure!(output.status.success(), "`ldd {}` failed: {complaint}", binary.display());
    parse(&String::from_utf8_lossy(&output.stdout))
}

/// For a cross-compiled binary, which `ldd` cannot read. The libraries are the cross compiler's, and
/// need only each other and the loader.
pub(super) fn needed_on_arm64(binary: &Path) -> Result<Vec<Library>> {
    let mut readelf = Command::new("aarch64-linux-gnu-readelf");
    let listing = run(readelf.env("LC_ALL", "C").arg("--dynamic").arg(binary))?;
    let needed = listing.lines().filter(|line| line.contains("(NEEDED)"));
    let names = needed.filter_map(|line| line.split(['[', ']']).nth(1));
    let library = |name| Library {
        on_host: Path::new("/usr/aarch64-linux-gnu/lib").join(name),
        in_image: Path::new("/lib").join(name),
    };
    Ok(names.chain(["ld-linux-aarch64.so.1"]).map(library).collect())
}

/// The image has no `ld.so.cache`, so every library goes beside libc, where the loader always looks.
fn parse(listing: &str) -> Result<Vec<Library>> {
    let lines = listing.lines().map(|line| line.rsplit_once(" (0x").map_or(line, |s| s.0).trim());
    let libc = lines.clone().find_map(|line| line.strip_prefix("libc.so.6 => "));
    let folder = libc.and_then(|libc| Path::new(libc).parent()).unwrap_or("/lib".as_ref());
    let mut libraries = Vec::new();
    for line in lines {
        match line.split_once(" => ") {
            Some((name, "not found")) => bail!("the binary needs {name}, which this machine lacks"),
            Some((name, path)) => {
                libraries.push(Library { on_host: path.into(), in_image: folder.join(name) });
            }
            // The loader, which the binary names by its full path.
            None if line.starts_with('/') => {
                libraries.push(Library { on_host: line.into(), in_image: line.into() });
            }
            None => {}
        }
    }
    Ok(libraries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_go_beside_libc_and_the_loader_keeps_its_path() {
        let listing = "\tlinux-vdso.so.1 (0x1)\n\tlibz.so.1 => /opt/z/libz.so.1 (0x2)\n\
            \tlibc.so.6 => /lib/gnu/libc.so.6 (0x3)\n\t/lib64/ld.so.2 (0x4)\n";
        let paths: Vec<_> = parse(listing).unwrap().into_iter().map(|l| l.in_image).collect();
        assert_eq!(
            paths,
            ["/lib/gnu/libz.so.1", "/lib/gnu/libc.so.6", "/lib64/ld.so.2"].map(Path::new)
        );
    }

    #[test]
    fn a_missing_library_is_named() {
        let error = parse("\tlibz.so.1 => not found\n").unwrap_err();
        assert!(error.to_string().contains("libz.so.1"));
    }
}
