//! `cargo xtask demo`: wgnode at work, in namespaces that vanish again.

mod gateway;
mod output;
mod portal;

use anyhow::Result;
use nix::sys::signal::Signal;
use wgnode_lab::tools;

use crate::{cargo, privileged};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Subject {
    /// A gateway, a stock client and a web server
    Gateway,
    /// The portal, with an OIDC provider and sample accounts, to open in your browser
    Portal,
}

pub fn run(subject: Subject) -> Result<()> {
    match subject {
        Subject::Gateway => privileged::after_build(cargo::debug_binary, gateway::show),
        Subject::Portal => {
            let build = || {
                tools::ensure(tools::CONTROL_PLANE.iter().chain(tools::PORTAL))?;
                let binary = cargo::debug_binary()?;
                // Ctrl-C reaches this process too, which must outlast the one that cleans up.
                portal::catch(&[Signal::SIGINT]).map(|()| binary)
            };
            privileged::after_build(build, portal::show)
        }
    }
}
