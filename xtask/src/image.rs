//! `cargo xtask image`: the container image for each architecture, as an archive.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use wgnode_lab::architecture::Architecture;
use wgnode_lab::{image, paths, tools};

use crate::{arm64, cargo};

const DEFAULT_TAG: &str = "wgnode:dev";

#[derive(clap::Args)]
pub struct Args {
    /// Build only for amd64 or arm64 [default: both; with --output or --unpack, this machine's]
    #[arg(long)]
    arch: Option<Architecture>,
    /// Where to write the archive [default: target/wgnode-image.tar, and for the other architecture
    /// target/wgnode-image-ARCH.tar]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write the image's files into this folder instead, as the Dockerfile does
    #[arg(long, value_name = "FOLDER", conflicts_with = "output")]
    unpack: Option<PathBuf>,
    /// The image's name
    #[arg(long, value_name = "NAME", default_value = DEFAULT_TAG)]
    tag: String,
}

pub fn run(args: &Args) -> Result<()> {
    build_for(args.arch.unwrap_or(Architecture::HOST), args)?;
    let wants_both = args.arch.is_none() && args.output.is_none() && args.unpack.is_none();
    if wants_both && Architecture::HOST == Architecture::Amd64 {
        // Only apt installs the cross compiler, and the plain command has to work on any machine.
        match tools::ensure(tools::ARM64_COMPILER) {
            Ok(()) => build_for(Architecture::Arm64, args)?,
            Err(error) => eprintln!("warning: no image for arm64 was built: {error:#}"),
        }
    }
    Ok(())
}

/// Builds the image with the default tag, and returns the archive's path.
pub fn build(wgnode: &Path) -> Result<PathBuf> {
    let output = default_output(Architecture::HOST);
    write(Architecture::HOST, wgnode, DEFAULT_TAG, &output)?;
    Ok(output)
}

fn build_for(architecture: Architecture, args: &Args) -> Result<()> {
    let wgnode = if architecture == Architecture::HOST {
        cargo::release_binary()?
    } else {
        ensure!(architecture == Architecture::Arm64, "build the amd64 image on an amd64 machine");
        arm64::release_binary()?
    };
    if let Some(folder) = &args.unpack {
        return image::unpack_for(architecture, &wgnode, folder);
    }
    let output = args.output.clone().unwrap_or_else(|| default_output(architecture));
    write(architecture, &wgnode, &args.tag, &output)
}

fn write(architecture: Architecture, wgnode: &Path, tag: &str, output: &Path) -> Result<()> {
    image::write_for(architecture, wgnode, tag, output)?;
    let megabytes = output.metadata()?.len() as f64 / 1e6;
    eprintln!("==> Wrote {tag} for {architecture} to {} ({megabytes:.1} MB)", output.display());
    Ok(())
}

fn default_output(architecture: Architecture) -> PathBuf {
    if architecture == Architecture::HOST {
        paths::target().join("wgnode-image.tar")
    } else {
        paths::target().join(format!("wgnode-image-{architecture}.tar"))
    }
}
