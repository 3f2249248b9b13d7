//! `wgnode check`: resolves the manifests as `up` would, and writes nothing.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;

use super::output::print;
use crate::standalone::{Files, State, resolve_all};
use crate::text::count;

/// With `state_dir`, the manifests are checked against the keys and addresses given out so far.
pub fn run(paths: Vec<PathBuf>, state_dir: Option<&Path>) -> Result<ExitCode> {
    let mut files = Files::new(paths);
    let mut errors = files.load(files.snapshot());
    let mut state = state_dir.map(State::read).transpose()?.flatten().unwrap_or_default();
    let resolved = resolve_all(files.manifests(), &mut state, &Default::default())?;
    let (networks, peers) = (resolved.inputs.networks.len(), resolved.peer_count);
    if errors.is_empty() && networks + peers == 0 {
        errors.push("the manifests hold no Wireguard and no WireguardPeer".to_owned());
    }
    for finding in resolved.findings {
        match finding.is_error {
            true => errors.push(finding.to_string()),
            false => eprintln!("warning: {finding}"),
        }
    }
    errors.iter().for_each(|error| eprintln!("error: {error}"));
    if !errors.is_empty() {
        return Ok(ExitCode::FAILURE);
    }
    print(&format!("ok: {}, {}\n", count(networks, "network"), count(peers, "peer")))?;
    Ok(ExitCode::SUCCESS)
}
