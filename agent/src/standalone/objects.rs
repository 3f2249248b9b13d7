//! Collects the objects of all manifest files, and notices those that are defined twice.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use wgnode_api::manifest::Manifest;
use wgnode_api::{Object, ObjectId, Problem, Spec};
use wgnode_core::keys::{KeySecret, PRIVATE_KEY};
use wgnode_core::resolve::Outcome;

use super::files::{Manifests, printable};
use super::finding::Finding;
use super::state::State;

pub type Secrets = HashMap<ObjectId, KeySecret>;

/// An object, with the file that defines it.
pub struct FromFile<'a, S: Spec> {
    file: &'a Path,
    pub object: Object<S>,
}

impl<S: Spec> FromFile<'_, S> {
    pub fn error(&self, cause: impl fmt::Display) -> Finding {
        Finding::error(self.file, S::KIND, &self.object.id(), cause)
    }

    pub fn warning(&self, cause: impl fmt::Display) -> Finding {
        self.error(cause).into_warning()
    }

    /// The errors and warnings from resolving this object.
    pub fn findings<R>(&self, outcome: &Outcome<R>) -> Vec<Finding> {
        let errors = outcome.verdict.problem().into_iter().chain(&outcome.degraded);
        let warnings = outcome.warnings.iter().map(|problem| self.warning(problem));
        errors.map(|problem| self.error(problem)).chain(warnings).collect()
    }
}

/// The objects of one kind, in file order. An object that is defined again with another spec is
/// marked as faulty, because there is no telling which spec is meant.
pub fn collect<'a, S: Spec + 'a>(
    files: &'a Manifests,
    of_kind: impl Fn(&'a Manifest) -> &'a Vec<Object<S>>,
    findings: &mut Vec<Finding>,
) -> Vec<FromFile<'a, S>> {
    let mut objects: Vec<FromFile<'a, S>> = Vec::new();
    let mut indexes = HashMap::new();
    for (file, manifest) in files {
        for object in of_kind(manifest) {
            let index = *indexes.entry(object.id()).or_insert(objects.len());
            let Some(first) = objects.get_mut(index) else {
                objects.push(FromFile { file, object: object.clone() });
                continue;
            };
            let again = format!("defined again in {}", printable(file));
            if first.object.spec == object.spec && object.fault.is_none() {
                findings.push(first.warning(Problem::new("metadata.name", again)));
            } else {
                let cause = format!("{again}, with another spec");
                first.object.fault = Some(Problem::new("metadata.name", cause));
            }
        }
    }
    objects
}

/// The Secrets of the files. Where they have no private key, the one that wgnode made is added,
/// unless that was replaced: it may be a lost device's.
pub fn secrets(files: &Manifests, state: &State, findings: &mut Vec<Finding>) -> Secrets {
    let mut secrets = Secrets::new();
    for (file, manifest) in files {
        for secret in &manifest.secrets {
            let parsed = KeySecret::parse(&secret.entries);
            if *secrets.entry(secret.id.clone()).or_insert_with(|| parsed.clone()) != parsed {
                let problem = Problem::new("metadata.name", "defined twice; the first is used");
                findings.push(Finding::error(file, "Secret", &secret.id, problem));
            }
        }
    }
    for (id, key) in state.keys.iter().filter(|(id, key)| !state.is_replaced(id, key)) {
        let secret = secrets.entry(id.clone()).or_default();
        if secret.get(PRIVATE_KEY).is_none() {
            // A key caches its public key. Deriving it before the clone fills the cache in the
            // state, so that later reloads need not derive it again.
            key.public_key();
            secret.insert(PRIVATE_KEY, key.clone());
        }
    }
    secrets
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::*;
    use super::*;

    #[test]
    fn a_repeated_object_is_a_warning_and_one_with_another_spec_is_faulty() {
        let first = peer("same", "") + &peer("other", "");
        let second = peer("same", "") + &peer("other", "disabled: true");
        let (files, mut findings) = (manifests(&[&first, &second]), Vec::new());
        let peers = collect(&files, |manifest| &manifest.peers, &mut findings);
        let faults: Vec<_> = peers
            .iter()
            .map(|peer| peer.object.fault.as_ref().map(|fault| &*fault.cause))
            .collect();
        assert_eq!(faults, [None, Some("defined again in 1.yaml, with another spec")]);
        assert_eq!(
            lines(&findings),
            ["warning: 0.yaml: WireguardPeer default/same: metadata.name: defined again in 1.yaml"]
        );
    }

    #[test]
    fn the_first_secret_in_the_files_wins_over_a_later_one_and_over_a_generated_key() {
        let files = manifests(&[&secret("given", 1), &secret("given", 1), &secret("given", 2)]);
        let (mut state, mut findings) = (State::default(), Vec::new());
        state.keys.extend([(id("given"), key(3)), (id("made"), key(4))]);
        let secrets = secrets(&files, &state, &mut findings);
        assert_eq!(secrets[&id("given")].get(PRIVATE_KEY), Some(Ok(&key(1))));
        assert_eq!(secrets[&id("made")].get(PRIVATE_KEY), Some(Ok(&key(4))));
        assert_eq!(
            lines(&findings),
            [
                "error: 2.yaml: Secret default/given: metadata.name: defined twice; the first is used"
            ]
        );
    }
}
