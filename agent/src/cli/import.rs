//! `wgnode import`: reads the file, and prints the manifests and what they leave out.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result};
use wgnode_api::{Problem, manifest};

use super::output::print;
use crate::admin::import::{Imported, Target, import, resource_name};

#[derive(clap::Args)]
pub struct Options {
    /// The server's config, or - for standard input
    file: PathBuf,
    /// The Wireguard's name [default: the file's, such as wg0]
    #[arg(long)]
    name: Option<String>,
    /// The namespace to write into the manifests
    #[arg(short, long)]
    namespace: Option<String>,
}

pub fn run(Options { file, name, namespace }: Options) -> Result<()> {
    let from_file = || resource_name(&file.file_stem()?.to_string_lossy());
    let name = name.or_else(from_file).unwrap_or("vpn".to_owned());
    Problem::unless_name("--name", &name)?;
    namespace.iter().try_for_each(|namespace| Problem::unless_name("--namespace", namespace))?;

    let read = || {
        let source: Box<dyn Read> = if file.as_os_str() == "-" {
            Box::new(std::io::stdin())
        } else {
            Box::new(File::open(&file)?)
        };
        let mut bytes = Vec::new();
        source.take(manifest::MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        import(&manifest::decode(&bytes)?, &Target { name, namespace })
    };
    let Imported { manifests, notes } = read().with_context(|| file.display().to_string())?;
    notes.iter().for_each(|note| eprintln!("note: {note}"));
    print(&manifests)
}
