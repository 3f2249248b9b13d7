//! `cargo xtask check-imports`: fails on an import cycle between the files of any crate, and on an
//! import against the layers of the `wgnode` crate.

mod rules;
mod scan;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use wgnode_lab::{paths, process};

use crate::cargo;

#[derive(clap::Args)]
pub struct Args {
    /// The workspace to check [default: this checkout]
    #[arg(value_name = "FOLDER")]
    workspace: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    check(args.workspace.as_deref().unwrap_or(paths::workspace()))
}

/// Checks every Cargo target in `workspace`, and prints each import that breaks a rule.
pub fn check(workspace: &Path) -> Result<()> {
    let workspace =
        workspace.canonicalize().with_context(|| format!("cannot open {}", workspace.display()))?;
    let mut command = cargo::command("metadata --no-deps --format-version=1");
    let metadata: Value = serde_json::from_str(&process::run(command.current_dir(&workspace))?)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let targets = packages.filter_map(|package| package["targets"].as_array()).flatten();

    let mut count = 0;
    for target in targets {
        let root = Path::new(target["src_path"].as_str().unwrap_or_default());
        let root = root.strip_prefix(&workspace).unwrap_or(root);
        let imports = scan::imports(root, &|file| fs::read_to_string(workspace.join(file)).ok())?;
        let mut broken = vec![("is part of a cycle", rules::in_cycles(&imports))];
        if target["name"] == "wgnode" {
            broken.push(("goes against the layers", rules::against_layers(&imports)));
        }
        for (reason, imports) in broken {
            count += imports.len();
            for import in imports {
                let (from, to) = (import.from.path.display(), import.to.path.display());
                eprintln!("{from}: the import of {to} (`{}`) {reason}", import.written);
            }
        }
    }
    ensure!(
        count == 0,
        "{count} imports are part of a cycle or go against the layers in ARCHITECTURE.md: move \
         what both files need into a file that imports neither"
    );
    eprintln!("==> No import is part of a cycle or goes against the layers");
    Ok(())
}
