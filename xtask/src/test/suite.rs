//! The built test binaries, and how each tier runs its own.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use wgnode_lab::{paths, root};

use super::build::Build;
use super::install::Installed;
use super::outcome::Outcome;
use super::tier::{Place, Step, Tier};
use super::{harness, install};
use crate::cargo::{self, Executable};
use crate::chaos::KINDS;
use crate::{arm64, image, privileged};

/// A test binary that takes more seconds than this has hung.
const TIME_LIMIT: &str = "1800";
/// The guest has two processors, and the tests' timeouts assume that each test gets one.
const GUEST_THREADS: &str = "2";
/// Modules of the tunnel and datapath tiers whose tests do not depend on the kernel's version.
const ON_HOST_ONLY: [&str; 3] = ["state::", "cni::", "ports::"];

pub struct Suite<'a> {
    build: Build,
    warnings: usize,
    /// The test targets of the wgnode-tests package, named after their tiers.
    system_tests: Vec<Executable>,
    unit_tests: Vec<Executable>,
    wgnode: PathBuf,
    release: OnceLock<Result<Release, String>>,
    arm64: OnceLock<Result<(PathBuf, Vec<Executable>), String>>,
    filter: &'a [String],
}

struct Release {
    binary: PathBuf,
    _installed: Option<Installed>,
}

impl<'a> Suite<'a> {
    /// Compiles every target of the workspace, whichever tiers will run.
    pub fn build(build: Build, filter: &'a [String]) -> Result<Self> {
        if build != Build::Dev {
            // Before the build, because it would remove these crates' test binaries too.
            install::clean_own_crates()?;
        }
        // Not `cargo test --no-run`, which builds no binary for a package without `tests/`.
        let built = cargo::build(build.cargo("build").arg("--all-targets"))?;
        let (wgnode, warnings) = (cargo::binary(&built, "wgnode")?, built.warnings);
        let system_package = paths::workspace().join("tests");
        let mut tests: Vec<_> = built.executables.into_iter().filter(|e| e.is_test).collect();
        tests.sort_by(|a, b| a.path.cmp(&b.path));
        let (system_tests, unit_tests) =
            tests.into_iter().partition(|test| test.package_folder == system_package);
        let (release, arm64) = Default::default();
        Ok(Self { build, warnings, system_tests, unit_tests, wgnode, release, arm64, filter })
    }

    /// Fails if the build gave a warning. In a build that runs clippy, that is clippy's verdict.
    pub fn check_warnings(&self) -> Result<()> {
        ensure!(self.warnings == 0, "the build gave {} warnings, shown above", self.warnings);
        Ok(())
    }

    /// wgnode as it ships, built when it is first needed.
    pub fn release(&self) -> Result<&Path> {
        let build = || {
            // In a run that installs, the installed binary also serves as the release build.
            let installed = (self.build != Build::Dev).then(install::from_snapshot).transpose()?;
            let binary = installed.as_ref().map(Installed::binary);
            let binary = binary.map_or_else(cargo::release_binary, Ok)?;
            anyhow::Ok(Release { binary, _installed: installed })
        };
        let release = self.release.get_or_init(|| build().map_err(|error| format!("{error:#}")));
        release.as_ref().map(|release| &*release.binary).map_err(|error| anyhow!("{error}"))
    }

    /// wgnode and the tests for arm64, built when they are first needed.
    pub fn arm64(&self) -> Result<(&Path, &[Executable])> {
        let build = || anyhow::Ok((arm64::release_binary()?, arm64::tests()?));
        match self.arm64.get_or_init(|| build().map_err(|error| format!("{error:#}"))) {
            Ok((wgnode, tests)) => Ok((wgnode, tests)),
            Err(error) => Err(anyhow!("{error}")),
        }
    }

    pub fn run(&self, step: Step) -> Outcome {
        let outcome = match step.tier {
            Tier::Unit => self.unit_tests.iter().map(|test| self.unit(test)).sum(),
            Tier::Chaos => Outcome::from(self.release().and_then(chaos)),
            _ => Outcome::from(self.system(step)),
        };
        if outcome == Outcome::default() && self.filter.is_empty() {
            return outcome.and(Err(anyhow!("no test ran")));
        }
        outcome
    }

    /// Runs the examples in doc comments. This needs Cargo's lock, which the release build holds.
    pub fn doc_tests(&self) -> Outcome {
        let mut command = self.build.cargo("test");
        command.args(["--doc", "--"]).args(self.filter);
        harness::run("the documentation", "", command)
    }

    fn unit(&self, test: &Executable) -> Outcome {
        eprintln!("--> {}", test.target);
        let mut command = Command::new("timeout");
        command.args(["--foreground", "--verbose", TIME_LIMIT]).arg(&test.path).args(self.filter);
        command.current_dir(&test.package_folder).env("CARGO_MANIFEST_DIR", &test.package_folder);
        command.env("WGNODE_BIN", &self.wgnode);
        harness::run(&test.target, "", command)
    }

    fn system(&self, step @ Step { tier, place }: Step) -> Result<Outcome> {
        let name = tier.to_string();
        let (wgnode, tests) = if step.is_on_arm64() {
            self.arm64()?
        } else {
            (if step.needs_release() { self.release()? } else { &self.wgnode }, &*self.system_tests)
        };
        let test = tests.iter().find(|test| test.target == name);
        let test = test.with_context(|| format!("wgnode-tests has no test target named {name}"))?;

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
                // With RUST_BACKTRACE set, every error that a wait retries would unwind the stack.
                variables.push(("RUST_LIB_BACKTRACE", "0".as_ref()));
                command = root::command(privileged::executable()?, &variables)?;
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
        if place != Place::Host {
            command.args(ON_HOST_ONLY.iter().flat_map(|module| ["--skip", module]));
        }
        let prefix =
            if let Place::Guest(kernel) = place { format!("[{kernel}] ") } else { String::new() };
        Ok(harness::run(&name, &prefix, command))
    }
}

/// Injects each kind of fault once with the kernel's WireGuard, and more pairs on the host's kernel.
/// Each counts as one test.
fn chaos(wgnode: &Path) -> Result<Outcome> {
    const ON_HOST: usize = 60;
    for (kernel, count) in [("6.12", KINDS), ("host", ON_HOST)] {
        let arguments = ["chaos", "--seed=1", "--on", kernel, &format!("--faults={count}")];
        privileged::run_again(wgnode, arguments.map(Into::into))?;
    }
    Ok(Outcome { passed: (KINDS + ON_HOST) as u32, ..Outcome::default() })
}
