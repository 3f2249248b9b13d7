//! `cargo xtask vm`: one command in an emulated kernel.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use wgnode_lab::vm::{Kernel, Machine};
use wgnode_lab::{root, tools};

use crate::privileged;

#[derive(clap::Args)]
pub struct Args {
    /// The guest's kernel: 6.1, 6.12 or arm64
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    /// How many processors the guest has
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=64))]
    cpus: u32,
    /// Run the processors on separate host threads: faster, but the guest may crash
    #[arg(long)]
    parallel: bool,
    /// Fail if the command takes longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = 1200)]
    timeout: u32,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    tools::ensure(args.kernel.tools())?;
    if !root::is_root() {
        let error =
            root::command(privileged::executable()?, &[])?.args(std::env::args_os().skip(1)).exec();
        return Err(error).context("cannot start sudo");
    }
    let vm =
        Machine { cpus: args.cpus, parallel: args.parallel, ..Machine::new(args.kernel) }.boot()?;
    Ok(vm.run_visibly(&args.command, Duration::from_secs(args.timeout.into()))?.into())
}
