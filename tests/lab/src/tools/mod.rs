//! Installs the programs that the lab needs, once.
//!
//! Small system programs are installed with apt. All else goes into a folder of the cache, which
//! takes no root, starts no service and cannot conflict with what the machine has.

mod apt;
mod cache;
mod catalog;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::paths;
pub use catalog::*;

/// Where programs sit within a tool's folder of the cache.
const CACHED_FOLDERS: [&str; 4] = ["bin", "usr/bin", "usr/sbin", "usr/lib/qemu"];
/// Where distributions put helpers, such as virtiofsd, that are on nobody's PATH.
const HELPER_FOLDERS: [&str; 2] = ["/usr/lib/qemu", "/usr/libexec"];

/// Something to install.
#[derive(Debug, PartialEq)]
pub struct Tool {
    /// Names it in messages, and names its folder in the cache.
    name: &'static str,
    /// A machine that has all of these needs no install. With none listed, only ours will do.
    programs: &'static [&'static str],
    source: Source,
}

#[derive(Debug, PartialEq)]
enum Source {
    /// Debian packages, installed on the machine.
    Apt(&'static [&'static str]),
    /// Debian packages, and those of their dependencies that the machine lacks, unpacked.
    Unpacked(&'static [&'static str]),
    /// The kernel that this Debian metapackage stands for, unpacked.
    Kernel(&'static str),
    /// Packages of conda-forge.
    Conda(&'static [&'static str]),
    /// The standard library's source, from conda-forge or else from rustup.
    RustLibrary,
    /// Built from its crate against the machine's LLVM.
    BpfLinker,
}

impl Tool {
    /// Its folder in the cache, which exists only once it is complete.
    pub fn folder(&self) -> Result<PathBuf> {
        Ok(paths::cache()?.join(self.name))
    }

    /// The path of one of its programs. Ours come first, since their versions suit each other.
    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder()?;
        let cached = CACHED_FOLDERS.iter().map(|within| folder.join(within).join(name));
        let found = cached.into_iter().find(|path| path.is_file()).or_else(|| on_machine(name));
        found.with_context(|| format!("{name} (of {}) is not installed", self.name))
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

    fn is_installed(&self) -> bool {
        let on_machine = match self.source {
            Source::RustLibrary => rust_library().is_ok(),
            _ => !self.programs.is_empty() && self.programs.iter().all(|p| on_machine(p).is_some()),
        };
        on_machine || self.folder().is_ok_and(|folder| folder.is_dir())
    }

    /// If nothing on this machine can install it, a line that says what would.
    fn obstacle(&self) -> Option<String> {
        let (installers, packages): (&[&str], _) = match &self.source {
            Source::Apt(packages) | Source::Unpacked(packages) => (&["apt-get"], *packages),
            Source::Kernel(package) => (&["apt-get"], std::slice::from_ref(package)),
            Source::Conda(packages) => (&["micromamba"], *packages),
            Source::RustLibrary => (&["micromamba", "rustup"], &["rust-src"][..]),
            Source::BpfLinker => return None,
        };
        installers.iter().all(|installer| on_machine(installer).is_none()).then(|| {
            format!("  {}: needs {} ({})", self.name, installers.join(" or "), packages.join(" "))
        })
    }
}

/// Installs those of `tools` that are missing.
pub fn ensure<'a>(tools: impl IntoIterator<Item = &'a Tool>) -> Result<()> {
    let mut missing = Vec::new();
    for tool in tools {
        if !missing.contains(&tool) && !tool.is_installed() {
            missing.push(tool);
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let obstacles: Vec<_> = missing.iter().filter_map(|tool| tool.obstacle()).collect();
    ensure!(
        obstacles.is_empty(),
        "these are missing, and so is the program that installs them:\n{}",
        obstacles.join("\n")
    );

    let _lock = cache::lock()?;
    // Whoever held the lock may have done the work.
    missing.retain(|tool| !tool.is_installed());
    let mut packages = Vec::new();
    missing.retain(|tool| match tool.source {
        Source::Apt(own) => {
            packages.extend(own);
            false
        }
        _ => true,
    });
    // First, because the other recipes use these programs.
    if !packages.is_empty() {
        eprintln!("==> Installing with apt: {}", packages.join(" "));
        apt::install(&packages)?;
    }
    for (index, tool) in missing.iter().enumerate() {
        let folder = tool.folder()?;
        eprintln!("==> Installing {} ({} of {})", folder.display(), index + 1, missing.len());
        cache::install(tool).with_context(|| format!("cannot install {}", tool.name))?;
    }
    Ok(())
}

/// The standard library's source: the cache's, else the toolchain's.
pub fn rust_library() -> Result<PathBuf> {
    let sysroot = crate::process::run(Command::new("rustc").args(["--print", "sysroot"]))?;
    [RUST_SOURCE.folder()?, sysroot.trim().into()]
        .map(|root| root.join("lib/rustlib/src/rust/library"))
        .into_iter()
        .find(|library| library.is_dir())
        .context("rust-src is not installed")
}

fn on_machine(program: &str) -> Option<PathBuf> {
    let folders = paths::program_folders().into_iter().chain(HELPER_FOLDERS.map(PathBuf::from));
    folders.map(|folder| folder.join(program)).find(|path| path.is_file())
}
