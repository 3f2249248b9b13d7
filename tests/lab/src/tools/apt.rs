//! Debian packages: installed on the machine, or unpacked into a folder.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process::{run, run_as_progress};
use crate::root;

/// Installs packages on the machine, and never removes one to make room.
pub(super) fn install(packages: &[&str]) -> Result<()> {
    let install = || {
        run_as_progress(
            as_root("apt-get")?
                .args(["install", "-y", "-q", "--no-install-recommends", "--no-remove"])
                .args(["-o", "DPkg::Lock::Timeout=300"])
                .args(packages),
        )
    };
    root::acquire()?;
    with_fresh_lists(|| {
        // After an interrupted install, apt refuses all work until this has run.
        if !run(Command::new("dpkg").arg("--audit")).is_ok_and(|faults| faults.is_empty()) {
            run_as_progress(as_root("dpkg")?.args(["--configure", "--pending"]))?;
        }
        install()
    })
}

/// Unpacks packages, with those of their dependencies that the machine lacks.
pub(super) fn unpack(packages: &[&str], folder: &Path) -> Result<()> {
    with_fresh_lists(|| {
        let plan = run(Command::new("apt-get")
            .args(["install", "--simulate", "--reinstall", "--no-install-recommends"])
            .args(packages))?;
        download_into(&words_after("Inst", &plan), folder)
    })
}

/// Unpacks the package that a metapackage stands for, without its dependencies.
pub(super) fn unpack_behind(metapackage: &str, folder: &Path) -> Result<()> {
    with_fresh_lists(|| {
        let relations =
            run(Command::new("apt-cache").env("LC_ALL", "C").args(["depends", metapackage]))?;
        let package = words_after("Depends:", &relations).into_iter().next();
        download_into(&[package.with_context(|| format!("apt has no {metapackage}"))?], folder)
    })
}

/// Unpacks a package of another Debian suite, from the machine's mirror and without its
/// dependencies. Its version goes into the file `version`.
pub(super) fn unpack_from_suite(suite: &str, package: &str, folder: &Path) -> Result<()> {
    let state = private_state(folder)?;
    let sources = state.path().join("sources.list");
    with_fresh_lists(|| {
        let mirrors = run(Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)"])
            .args(["Label: Debian", "Identifier: Packages"]))?;
        let mirror = mirrors.lines().next().context("apt's sources name no Debian mirror")?;
        Ok(fs::write(&sources, format!("deb [target=Packages] {mirror} {suite} main\n"))?)
    })?;
    let options = [
        format!("Dir::Etc::SourceList={}", sources.display()),
        "Dir::Etc::SourceParts=/dev/null".to_owned(),
    ];
    let downloads = tempfile::tempdir_in(folder)?;
    let apt = || private_apt(state.path(), &options);
    run_as_progress(apt().arg("update"))?;
    run_as_progress(apt().args(["download", package]).current_dir(&downloads))?;
    let archive = fs::read_dir(&downloads)?.next().context("apt downloaded nothing")??.path();
    run(Command::new("dpkg-deb").arg("--extract").arg(&archive).arg(folder))?;
    let version = run(Command::new("dpkg-deb").arg("--field").arg(&archive).arg("Version"))?;
    Ok(fs::write(folder.join("version"), version.trim())?)
}

/// Unpacks packages of another architecture with all their dependencies.
pub(super) fn unpack_foreign(architecture: &str, packages: &[&str], folder: &Path) -> Result<()> {
    let state = private_state(folder)?;
    let options =
        [format!("APT::Architecture={architecture}"), format!("APT::Architectures={architecture}")];
    let apt = || private_apt(state.path(), &options);
    // One unreachable source fails the update, though it may not be one that we need.
    if let Err(error) = run_as_progress(apt().arg("update")) {
        eprintln!("warning: {error:#}");
    }
    let download = ["install", "-y", "--download-only", "--no-install-recommends"];
    run_as_progress(apt().args(download).args(packages))?;
    // `dpkg-deb --extract` would replace a link to a folder, such as `lib`, by a folder.
    let extract = r#"for archive in "$1"/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$archive" | tar -x --keep-directory-symlink -C "$2" || exit
    done"#;
    run(Command::new("sh").args(["-c", extract, "sh"]).arg(state.path()).arg(folder)).map(drop)
}

/// A temporary folder for apt's lists, so that the machine's are not changed.
fn private_state(parent: &Path) -> Result<TempDir> {
    let state = tempfile::tempdir_in(parent)?;
    for name in ["lists/partial", "archives/partial"] {
        fs::create_dir_all(state.path().join(name))?;
    }
    Ok(state)
}

/// `apt-get` with its lists in `state`, as on a machine that has no package installed.
fn private_apt(state: &Path, options: &[String]) -> Command {
    let own = [
        format!("Dir::State={}", state.display()),
        format!("Dir::Cache={}", state.display()),
        "Dir::State::status=/dev/null".to_owned(),
        "Debug::NoLocking=1".to_owned(),
        "APT::Sandbox::User=root".to_owned(),
    ];
    let mut command = Command::new("apt-get");
    command.arg("-q").args(own.iter().chain(options).flat_map(|option| ["-o", option]));
    command
}

fn download_into(packages: &[&str], folder: &Path) -> Result<()> {
    let downloads = tempfile::tempdir_in(folder)?;
    run_as_progress(
        Command::new("apt-get")
            // Run by root, apt would warn that its download user cannot write to our folder.
            .args(["download", "-q", "-o", "APT::Sandbox::User=root"])
            .args(packages)
            .current_dir(&downloads),
    )?;
    for archive in fs::read_dir(&downloads)? {
        run(Command::new("dpkg-deb").arg("--extract").arg(archive?.path()).arg(folder))?;
    }
    Ok(())
}

/// Retries once after `apt-get update`: a new machine has no package lists, and stale lists name
/// files that the mirror has dropped.
fn with_fresh_lists(attempt: impl Fn() -> Result<()>) -> Result<()> {
    attempt().or_else(|_| {
        eprintln!("==> Updating apt's package lists, to try again");
        // One unreachable source fails the update, though it may not be one that we need.
        if let Err(error) = run_as_progress(as_root("apt-get")?.args(["update", "-q"])) {
            eprintln!("warning: {error:#}");
        }
        attempt()
    })
}

fn as_root(program: &str) -> Result<Command> {
    root::command(program, &[("DEBIAN_FRONTEND", "noninteractive".as_ref())])
}

/// The second word of each line whose first is `keyword`.
fn words_after<'a>(keyword: &str, text: &'a str) -> Vec<&'a str> {
    let lines = text.lines().map(str::split_whitespace);
    lines.filter_map(|mut words| (words.next()? == keyword).then(|| words.next())?).collect()
}
