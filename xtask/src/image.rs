//! `cargo xtask image`: the container image, as an archive.

use std::path::{Path, PathBuf};

use anyhow::Result;
use wgnode_lab::{image, paths};

use crate::cargo;

const DEFAULT_TAG: &str = "wgnode:dev";

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the archive [default: target/wgnode-image.tar]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The image's name
    #[arg(long, value_name = "NAME", default_value = DEFAULT_TAG)]
    tag: String,
}

pub fn run(args: &Args) -> Result<()> {
    write(&cargo::release_binary()?, &args.tag, &args.output.clone().unwrap_or_else(default_output))
}

/// Builds the image with the default tag, and returns the archive's path.
pub fn build(wgnode: &Path) -> Result<PathBuf> {
    let output = default_output();
    write(wgnode, DEFAULT_TAG, &output)?;
    Ok(output)
}

fn write(wgnode: &Path, tag: &str, output: &Path) -> Result<()> {
    image::write(wgnode, tag, output)?;
    let megabytes = output.metadata()?.len() as f64 / 1e6;
    eprintln!("==> Wrote {tag} to {} ({megabytes:.1} MB)", output.display());
    Ok(())
}

fn default_output() -> PathBuf {
    paths::target().join("wgnode-image.tar")
}
