//! `wgnode check`: resolves the manifests as `up` would, and writes nothing.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use wgnode_core::assemble::{NodeFacts, assemble};

use super::output::print;
use crate::standalone::{Files, State, admission_findings, resolve_all};
use crate::text::count;

/// With `state_dir`, the manifests are checked against the keys and addresses given out so far.
pub fn run(paths: Vec<PathBuf>, state_dir: Option<&Path>) -> Result<ExitCode> {
    let (files, mut errors) = Files::open(paths);
    let mut state = state_dir.map(State::read).transpose()?.flatten().unwrap_or_default();
    let mut resolved = resolve_all(files.manifests(), &mut state, &Default::default())?;
    // Even a machine with no address refuses networks and routes that overlap each other.
    let assembly = assemble(&resolved.inputs, &NodeFacts::default(), Timestamp::now());
    resolved.findings.extend(admission_findings(files.manifests(), &assembly));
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
    let policies = match resolved.inputs.policies.len() {
        0 => String::new(),
        1 => ", 1 policy".to_owned(),
        many => format!(", {many} policies"),
    };
    print(&format!("ok: {}, {}{policies}\n", count(networks, "network"), count(peers, "peer")))?;
    Ok(ExitCode::SUCCESS)
}
