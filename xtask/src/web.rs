//! Formats, lints and type-checks the JavaScript: the portal's page, and the lab's OIDC provider.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use anyhow::Result;
use wgnode_lab::tools::{self, NODE_JS, NPM_PACKAGES};
use wgnode_lab::{paths, process};

const STRICT: &str = "--ignoreConfig --noEmit --allowJs --checkJs --strict --noUncheckedIndexedAccess --skipLibCheck \
                      --target es2023 --module preserve";

/// Runs Biome on the files that `biome.json` names.
pub fn format_and_lint(rewrites: bool) -> Result<()> {
    let mut biome = program("biome")?;
    biome.args(["check", "--error-on-warnings"]).args(rewrites.then_some("--write"));
    process::run_visibly(biome.current_dir(paths::workspace()))
}

/// The types are in JSDoc comments, so the page needs no build step.
pub fn check_types() -> Result<()> {
    let mut page = program("tsc")?;
    page.args(STRICT.split_whitespace()).args([
        "--lib",
        "es2023,dom,dom.iterable",
        "agent/web/main.js",
    ]);
    process::run_visibly(page.current_dir(paths::workspace()))?;

    // A script finds its packages only beside itself.
    let folder = tempfile::tempdir()?;
    fs::copy(
        paths::workspace().join("tests/lab/src/portal/provider.mjs"),
        folder.path().join("provider.mjs"),
    )?;
    symlink(NPM_PACKAGES.folder()?.join("node_modules"), folder.path().join("node_modules"))?;
    let mut provider = program("tsc")?;
    provider.args(STRICT.split_whitespace()).args(["--types", "node", "provider.mjs"]);
    process::run_visibly(provider.current_dir(&folder))
}

fn program(name: &str) -> Result<Command> {
    tools::ensure([&NODE_JS, &NPM_PACKAGES])?;
    let mut command = Command::new(NODE_JS.program("node")?);
    command.arg(NPM_PACKAGES.folder()?.join("node_modules/.bin").join(name));
    Ok(command)
}
