//! The built test binaries, and how each tier runs its own.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use wgnode_lab::{paths, root};

use super::install::Installed;
use super::tier::{Place, Step, Tier};
use super::{harness, install, report};
use crate::cargo::{self, Executable};
use crate::chaos::KINDS;
use crate::{image, privileged};

/// A test binary that takes more seconds than this has hung.
const TIME_LIMIT: &str = "1200";
/// The guest has two processors, and the tests' timeouts assume that each test gets one.
const GUEST_THREADS: &str = "2";

pub struct Suite<'a> {
    /// The test targets of the wgnode-tests package, named after their tiers.
    system_tests: Vec<Executable>,
    unit_tests: Vec<Executable>,
    wgnode: PathBuf,
    /// Whether `cargo install` is to make the release build, which saves compiling it twice.
    installs: bool,
    release: OnceLock<Result<Release, String>>,
    filter: &'a [String],
}

struct Release {
    binary: PathBuf,
    _installed: Option<Installed>,
}

impl<'a> Suite<'a> {
    /// Builds everything, whatever will run: a smaller selection of packages would unify features
    /// differently, and compile the dependencies again.
    pub fn build(filter: &'a [String], installs: bool) -> Result<Self> {
        // Not `cargo test --no-run`, which builds no binary for a package without `tests/`.
        let built = cargo::build(&mut cargo::command("build --locked --workspace --bins --tests"))?;
        let wgnode = cargo::binary(&built, "wgnode")?;
        let system_package = paths::workspace().join("tests");
        let mut tests: Vec<_> = built.into_iter().filter(|built| built.is_test).collect();
        tests.sort_by(|a, b| a.path.cmp(&b.path));
        let (system_tests, unit_tests) =
            tests.into_iter().partition(|test| test.package_folder == system_package);
        Ok(Self { system_tests, unit_tests, wgnode, installs, release: OnceLock::new(), filter })
    }

    /// wgnode as it ships, built when it is first needed.
    pub fn release(&self) -> Result<&Path> {
        let build = || {
            let installed = self.installs.then(install::from_snapshot).transpose()?;
            let binary = installed.as_ref().map(Installed::binary);
            let binary = binary.map_or_else(cargo::release_binary, Ok)?;
            anyhow::Ok(Release { binary, _installed: installed })
        };
        let release = self.release.get_or_init(|| build().map_err(|error| format!("{error:#}")));
        release.as_ref().map(|release| &*release.binary).map_err(|error| anyhow!("{error}"))
    }

    /// Returns how many tests passed.
    pub fn run(&self, step: Step) -> Result<u32> {
        let passed = match step.tier {
            Tier::Unit => self.unit()?,
            Tier::Chaos => chaos(self.release()?)?,
            _ => self.system(step)?,
        };
        ensure!(passed > 0 || !self.filter.is_empty(), "no test ran");
        Ok(passed)
    }

    fn unit(&self) -> Result<u32> {
        let binaries = self.unit_tests.iter().map(|test| {
            eprintln!("--> {}", test.target);
            let mut command = Command::new("timeout");
            command
                .args(["--foreground", "--verbose", TIME_LIMIT])
                .arg(&test.path)
                .args(self.filter);
            command
                .current_dir(&test.package_folder)
                .env("CARGO_MANIFEST_DIR", &test.package_folder);
            command.env("WGNODE_BIN", &self.wgnode);
            harness::run(&test.target, "", command)
        });
        let examples = std::iter::once_with(|| {
            let mut command = cargo::command("test --locked --workspace --doc --");
            command.args(self.filter);
            harness::run("the documentation", "", command)
        });
        Ok(report::all(binaries.chain(examples))?.into_iter().sum())
    }

    fn system(&self, step @ Step { tier, place }: Step) -> Result<u32> {
        let name = tier.to_string();
        let test = self.system_tests.iter().find(|test| test.target == name);
        let test = test.with_context(|| format!("wgnode-tests has no test target named {name}"))?;

        let wgnode = if step.needs_release() { self.release()? } else { &self.wgnode };
        let image = (tier == Tier::Cluster).then(|| image::build(wgnode)).transpose()?;
        let mut variables: Vec<(_, &OsStr)> = vec![
            ("WGNODE_BIN", wgnode.as_ref()),
            ("CARGO_MANIFEST_DIR", test.package_folder.as_ref()),
        ];
        variables.extend(image.as_ref().map(|archive| ("WGNODE_IMAGE", archive.as_ref())));

        let mut command;
        match place {
            Place::Host => {
                command = root::command("timeout", &variables)?;
                command.args(["--foreground", "--verbose", TIME_LIMIT]);
            }
            Place::Guest(kernel) => {
                variables.push(("RUST_TEST_THREADS", GUEST_THREADS.as_ref()));
                command = root::command(crate::executable()?, &variables)?;
                command.args([
                    "vm",
                    "--kernel",
                    &kernel.to_string(),
                    "--timeout",
                    TIME_LIMIT,
                    "--",
                ]);
            }
        }
        command.arg(&test.path).args(self.filter).current_dir(&test.package_folder);
        if tier == Tier::Tunnel && place != Place::Host {
            // The state folder is the same on every kernel.
            command.args(["--skip", "state::"]);
        }
        let prefix =
            if let Place::Guest(kernel) = place { format!("[{kernel}] ") } else { String::new() };
        harness::run(&name, &prefix, command)
    }
}

/// Each kind of fault once, and each counts as a test.
fn chaos(wgnode: &Path) -> Result<u32> {
    let arguments = ["chaos", "--seed=1", &format!("--faults={KINDS}")];
    privileged::run_again(wgnode, arguments.map(Into::into))?;
    Ok(KINDS as u32)
}
