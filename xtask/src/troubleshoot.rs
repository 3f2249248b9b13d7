//! wgnode's own troubleshooting commands, from a checkout.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use wgnode_lab::root;

use crate::cargo;

/// Every argument is passed on to wgnode, including `--help`.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

/// Asks for root only if a wgnode on this machine has a state folder that needs it.
pub fn run(name: &str, args: &Args) -> Result<()> {
    let wgnode = cargo::debug_binary()?;
    let state_dir = std::env::var_os("WGNODE_STATE_DIR").unwrap_or("/var/lib/wgnode".into());
    let is_remote = (args.arguments.iter())
        .any(|word| word == "--cluster" || word.as_encoded_bytes().starts_with(b"--node"));
    let needs_root = std::fs::read_dir(state_dir)
        .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
        && !is_remote;
    let mut command = if needs_root { root::command(&wgnode, &[])? } else { Command::new(&wgnode) };
    Err(command.arg(name).args(&args.arguments).exec()).context("cannot start wgnode")
}
