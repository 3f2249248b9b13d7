//! Installs a tool into the cache atomically: its folder is either complete or absent.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::apt;
use super::catalog::{BPF_LINKER_VERSION, BUSYBOX, KMOD, LLVM_PREFIX, NODE_JS, RUST_VERSION};
use super::tool::{Source, Tool, on_machine};
use crate::paths;
use crate::process::{run, run_as_progress};

/// Locks the cache against other installs, until the file is dropped or this process ends.
pub(super) fn lock() -> Result<File> {
    let cache = paths::cache()?;
    fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let folder = File::open(&cache)?;
    if folder.try_lock().is_err() {
        eprintln!("==> Waiting for another install into {}", cache.display());
        folder.lock()?;
    }
    Ok(folder)
}

/// Installs into a staging folder and then renames that. The caller holds the [`lock`].
pub(super) fn install(tool: &Tool) -> Result<()> {
    let staging = paths::cache()?.join("partial");
    if staging.exists() {
        fs::remove_dir_all(&staging).context("cannot clear an interrupted install")?;
    }
    let folder = staging.join(tool.name);
    fs::create_dir_all(&folder)?;
    match tool.source {
        Source::Apt(_) => bail!("an apt package is installed on the machine, not in the cache"),
        Source::Unpacked(packages) => apt::unpack(packages, &folder)?,
        Source::Newer { suite, package } => apt::unpack_from_suite(suite, package, &folder)?,
        Source::Kernel(metapackage) => {
            apt::unpack_behind(metapackage, &folder)?;
            prepare_modules(&folder)?;
        }
        Source::Arm64Root(packages) => arm64_root(packages, &folder)?,
        Source::Conda(packages) => conda(packages, &folder)?,
        Source::Npm(packages) => npm(packages, &folder)?,
        Source::RustLibrary if on_machine("micromamba").is_some() => {
            conda(&[&format!("rust-src={RUST_VERSION}")], &folder)?;
        }
        Source::RustLibrary => {
            fs::remove_dir_all(&staging)?;
            return run_as_progress(Command::new("rustup").args(["component", "add", "rust-src"]));
        }
        Source::BpfLinker => bpf_linker(&folder, &staging.join("build"))?,
    }
    fs::rename(&folder, tool.folder()?)?;
    Ok(fs::remove_dir_all(&staging)?)
}

fn arm64_root(packages: &[&str], folder: &Path) -> Result<()> {
    // The guest mounts only `usr`, so everything has to end up there.
    for name in ["bin", "sbin", "lib"] {
        fs::create_dir_all(folder.join("usr").join(name))?;
        symlink(Path::new("usr").join(name), folder.join(name))?;
    }
    apt::unpack_foreign("arm64", packages, folder)?;
    // The packages' scripts would make these links, and they are not run.
    for name in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            symlink("xtables-nft-multi", folder.join(format!("usr/sbin/{name}{suffix}")))?;
        }
    }
    prepare_modules(folder)
}

fn prepare_modules(folder: &Path) -> Result<()> {
    let modules = folder.join("lib/modules");
    if !modules.exists() {
        symlink("usr/lib", folder.join("lib"))?;
    }
    // Decompressing is slow under emulation, so do it once here.
    run(Command::new("find")
        .arg(modules.join(""))
        .args(["-name", "*.ko.xz", "-exec"])
        .arg(BUSYBOX.program("busybox")?)
        .args(["unxz", "{}", "+"]))?;
    for release in fs::read_dir(modules)? {
        run(KMOD.command("depmod")?.arg("--basedir").arg(folder).arg(release?.file_name()))?;
    }
    Ok(())
}

fn conda(packages: &[&str], folder: &Path) -> Result<()> {
    // micromamba insists on making the folder itself.
    fs::remove_dir(folder)?;
    run_as_progress(
        Command::new("micromamba")
            .args(["create", "--yes", "--override-channels", "--channel", "conda-forge"])
            .arg("--prefix")
            .arg(folder)
            .args(packages),
    )
}

fn npm(packages: &[&str], folder: &Path) -> Result<()> {
    let mut command = Command::new(NODE_JS.program("node")?);
    command.arg(NODE_JS.program("npm")?.canonicalize()?);
    command.args(["install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix"]);
    run_as_progress(command.arg(folder).args(packages))
}

fn bpf_linker(folder: &Path, build: &Path) -> Result<()> {
    run_as_progress(
        Command::new("cargo")
            .args(["install", "bpf-linker", "--version", BPF_LINKER_VERSION, "--locked"])
            // The work of linking is done in the machine's LLVM library, so optimising the linker's
            // own code would only make this install slower.
            .args(["--config", "profile.release.opt-level=0"])
            .args(["--config", "profile.release.debug=false"])
            .args(["--no-default-features", "--features", "llvm-22", "--root"])
            .arg(folder)
            .arg("--target-dir")
            .arg(build)
            .env("LLVM_PREFIX", LLVM_PREFIX),
    )
}
