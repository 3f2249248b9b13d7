//! How the test binaries are compiled.

use std::process::Command;

use wgnode_lab::paths;

use super::tier::{Step, Tier};
use crate::cargo;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Build {
    /// The dev profile, which is incremental and so the quickest after a small change.
    Dev,
    /// For a run that also makes the release build from scratch. The dependencies are compiled once,
    /// in the release profile, instead of once each for clippy, the tests and `cargo install`.
    SharedWithRelease {
        /// Whether clippy is the compiler of the workspace's crates, and so lints them as well.
        runs_clippy: bool,
    },
}

impl Build {
    pub fn for_steps(steps: &[Step]) -> Self {
        let has = |tier| steps.iter().any(|step| step.tier == tier);
        if has(Tier::Install) {
            Self::SharedWithRelease { runs_clippy: has(Tier::Lint) }
        } else {
            Self::Dev
        }
    }

    pub fn runs_clippy(self) -> bool {
        self == Self::SharedWithRelease { runs_clippy: true }
    }

    /// A Cargo command on the whole workspace. Fewer packages would unify features differently, and
    /// compile the dependencies again.
    pub fn cargo(self, subcommand: &str) -> Command {
        let mut command = cargo::command(&format!("{subcommand} --locked --workspace"));
        if self != Self::Dev {
            command.args(["--release", "--config", "xtask/src/test/shared-dependencies.toml"]);
            // Intermediate files are shared with the release build. The finished programs go
            // elsewhere, so that `target/release/wgnode` is never an unoptimised one.
            command.env("CARGO_BUILD_BUILD_DIR", paths::target());
            command.arg("--target-dir").arg(paths::target().join("suite"));
        }
        if self.runs_clippy() {
            command.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver");
        }
        command
    }
}

#[cfg(test)]
mod tests {
    use super::super::tier::plan;
    use super::*;

    #[test]
    fn only_a_run_that_installs_shares_the_release_build_and_only_one_that_lints_runs_clippy() {
        let build = |tiers| Build::for_steps(&plan(tiers, &[]));
        assert_eq!(build(&[]), Build::SharedWithRelease { runs_clippy: true });
        assert_eq!(build(&[Tier::Install]), Build::SharedWithRelease { runs_clippy: false });
        assert_eq!(build(&[Tier::Quick, Tier::Tunnel]), Build::Dev);
    }
}
