//! Errors and warnings about the objects in manifest files.

use std::fmt;
use std::path::Path;

use wgnode_api::manifest::Manifest;
use wgnode_api::{ObjectId, PeerSpec, Spec, WireguardSpec};
use wgnode_core::assemble::Assembly;

use super::files::{Manifests, printable};

/// An error or a warning about one object, which names the object and its file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Finding {
    pub is_error: bool,
    /// Whether the cause is a missing or damaged Secret that the object needs.
    pub is_about_a_secret: bool,
    text: String,
}

impl Finding {
    pub(super) fn error(file: &Path, kind: &str, id: &ObjectId, cause: impl fmt::Display) -> Self {
        let cause = cause.to_string();
        Self {
            is_error: true,
            is_about_a_secret: cause.starts_with("Secret "),
            text: format!("{}: {kind} {id}: {cause}", printable(file)),
        }
    }

    pub(super) fn into_warning(self) -> Self {
        Self { is_error: false, ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// An error for each network and peer of `files` that the node of `assembly` refuses.
pub fn admission_findings(files: &Manifests, assembly: &Assembly) -> Vec<Finding> {
    let admitted = |id: &ObjectId| assembly.networks.iter().find(|one| one.network.id == *id);
    let mut findings = Vec::new();
    for (file, Manifest { wireguards, peers, .. }) in files {
        findings.extend(wireguards.iter().filter_map(|wireguard| {
            let id = wireguard.id();
            let conflict = admitted(&id)
                .and_then(|one| one.pool_conflict.as_ref().or(one.floating_conflict.as_ref()));
            let cause = assembly.out_of_bounds.get(&id).or(conflict)?;
            Some(Finding::error(file, WireguardSpec::KIND, &id, cause))
        }));
        findings.extend(peers.iter().filter_map(|peer| {
            // If the network gets no pool, its own error explains why its peers are not served.
            let admitted = admitted(&peer.network()).filter(|one| !one.ranges.is_empty())?;
            let cause = admitted.refused.get(peer.name())?;
            Some(Finding::error(file, PeerSpec::KIND, &peer.id(), cause))
        }));
    }
    findings
}
