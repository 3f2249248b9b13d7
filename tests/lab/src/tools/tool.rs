//! One installable tool: where it comes from, and where its programs are.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::paths;

/// Where programs sit within a tool's folder of the cache.
const CACHED_FOLDERS: [&str; 4] = ["bin", "usr/bin", "usr/sbin", "usr/lib/qemu"];
/// Where distributions put helpers, such as virtiofsd, that are on nobody's PATH.
const HELPER_FOLDERS: [&str; 2] = ["/usr/lib/qemu", "/usr/libexec"];

/// A program, or a set of files, that the lab can install.
#[derive(Debug, PartialEq)]
pub struct Tool {
    /// The tool's name in messages, and the name of its folder in the cache.
    pub(super) name: &'static str,
    /// The install is skipped on a machine that has all of these programs. If the list is empty,
    /// the tool is always installed into the cache.
    pub(super) programs: &'static [&'static str],
    pub(super) source: Source,
}

#[derive(Debug, PartialEq)]
pub(super) enum Source {
    /// Debian packages, installed on the machine.
    Apt(&'static [&'static str]),
    /// Debian packages, and those of their dependencies that the machine lacks, unpacked.
    Unpacked(&'static [&'static str]),
    /// One package of a newer Debian suite, unpacked. It must run with the machine's libraries.
    Newer { suite: &'static str, package: &'static str },
    /// The kernel that this Debian metapackage stands for, unpacked.
    Kernel(&'static str),
    /// Debian's arm64 packages with all their dependencies, a kernel among them, unpacked.
    Arm64Root(&'static [&'static str]),
    /// Packages of conda-forge.
    Conda(&'static [&'static str]),
    /// Packages of the npm registry, in the folder's `node_modules`. They need Node.js first.
    Npm(&'static [&'static str]),
    /// The standard library's source, from conda-forge or else from rustup.
    RustLibrary,
    /// Built from its crate against the machine's LLVM.
    BpfLinker,
}

impl Tool {
    /// The tool's folder in the cache, which exists only once the install is complete.
    pub fn folder(&self) -> Result<PathBuf> {
        Ok(paths::cache()?.join(self.name))
    }

    /// The path of one of the tool's programs. The cache is searched before the machine, because
    /// the versions in the cache are known to work together.
    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder()?;
        let cached = CACHED_FOLDERS.iter().map(|within| folder.join(within).join(name));
        let found = cached.into_iter().find(|path| path.is_file()).or_else(|| on_machine(name));
        found.with_context(|| format!("{name} (of {}) is not installed", self.name))
    }

    /// The package's version, for a tool from a newer Debian suite.
    pub fn version(&self) -> Result<String> {
        std::fs::read_to_string(self.folder()?.join("version"))
            .with_context(|| format!("{} is not installed", self.name))
    }

    /// A command for one of its programs that finds the libraries unpacked beside it.
    pub fn command(&self, name: &str) -> Result<Command> {
        let mut command = Command::new(self.program(name)?);
        let libraries = self.folder()?.join("usr/lib/x86_64-linux-gnu");
        if libraries.is_dir() {
            let legacy = self.folder()?.join("lib/x86_64-linux-gnu");
            command.env("LD_LIBRARY_PATH", std::env::join_paths([libraries, legacy])?);
        }
        Ok(command)
    }

    /// Whether the tool's programs are on the machine, or its folder is in the cache.
    pub(super) fn is_present(&self) -> bool {
        let has_programs =
            !self.programs.is_empty() && self.programs.iter().all(|p| on_machine(p).is_some());
        has_programs || self.folder().is_ok_and(|folder| folder.is_dir())
    }

    /// If this machine lacks the package manager that installs the tool, a line that names it.
    pub(super) fn missing_installer(&self) -> Option<String> {
        let (installers, packages): (&[&str], _) = match &self.source {
            Source::Apt(packages) | Source::Unpacked(packages) | Source::Arm64Root(packages) => {
                (&["apt-get"], *packages)
            }
            Source::Kernel(package) | Source::Newer { package, .. } => {
                (&["apt-get"], std::slice::from_ref(package))
            }
            Source::Conda(packages) => (&["micromamba"], *packages),
            Source::RustLibrary => (&["micromamba", "rustup"], &["rust-src"][..]),
            Source::BpfLinker | Source::Npm(_) => return None,
        };
        installers.iter().all(|installer| on_machine(installer).is_none()).then(|| {
            format!("  {}: needs {} ({})", self.name, installers.join(" or "), packages.join(" "))
        })
    }
}

/// Finds a program that is installed on the machine rather than in the cache.
pub(super) fn on_machine(program: &str) -> Option<PathBuf> {
    let folders = paths::program_folders().into_iter().chain(HELPER_FOLDERS.map(PathBuf::from));
    folders.map(|folder| folder.join(program)).find(|path| path.is_file())
}
