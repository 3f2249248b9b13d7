//! `wgnode plan`: resolves the manifests as `up` or the controller would, and prints what differs.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use wgnode_api::manifest::Manifest;
use wgnode_api::{Object, Spec};
use wgnode_core::resolve::Environment;

use super::troubleshoot::{Common, Target};
use super::{Format, print, print_json};
use crate::admin::lookup::Cluster;
use crate::inspect::{Change, Outline, Question, Socket};
use crate::standalone::{
    Files, Manifests, Resolved, State, StoredNetwork, StoredPeer, resolve_all,
};
use crate::text::count;

pub async fn run(
    paths: Vec<PathBuf>,
    common: &Common,
    state_dir: &Path,
    is_standalone: bool,
) -> Result<ExitCode> {
    let files = Files::read(paths)?;
    let cluster = if common.is_remote() {
        Some(Cluster::connect().await?)
    } else if is_standalone || State::exists(state_dir) {
        None
    } else {
        Cluster::connect().await.ok()
    };
    let (before, after) = match cluster {
        Some(cluster) => {
            in_cluster(&cluster, files.manifests().clone(), common.namespace.as_deref()).await?
        }
        None => {
            let mut state = State::read(state_dir)?.unwrap_or_default();
            let before = match Socket::find(state_dir)? {
                Some(socket) => Target::Local(socket).ask(&Question::Outline).await?,
                None => Outline::default(),
            };
            (before, resolve_all(files.manifests(), &mut state, &Environment::default())?)
        }
    };
    let changes = before.changes_to(&Outline::of(&after.desired));
    let errors: Vec<String> =
        after.findings.iter().filter(|finding| finding.is_error).map(ToString::to_string).collect();
    match common.output {
        Format::Json => print_json(&serde_json::json!({"changes": changes, "errors": errors}))?,
        Format::Table => {
            print(&describe(&changes))?;
            errors.iter().for_each(|error| eprintln!("error: {error}"));
        }
    }
    Ok(if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// As `kubectl apply` would: the files' objects replace those of the same name, and the rest stay.
///
/// No Secret is read. To the resolver every key is then lost, and it goes on with the records.
async fn in_cluster(
    cluster: &Cluster,
    mut files: Manifests,
    namespace: Option<&str>,
) -> Result<(Outline, Resolved)> {
    let mut namespaces = BTreeSet::new();
    for Manifest { wireguards, peers, secrets, .. } in files.values_mut() {
        secrets.clear();
        let all = wireguards
            .iter_mut()
            .map(|object| &mut object.metadata)
            .chain(peers.iter_mut().map(|object| &mut object.metadata));
        for metadata in all {
            let own = metadata.namespace.take().filter(|own| !own.is_empty());
            namespaces.insert(
                metadata
                    .namespace
                    .insert(own.unwrap_or_else(|| {
                        namespace.unwrap_or(cluster.default_namespace()).to_owned()
                    }))
                    .clone(),
            );
        }
    }
    let mut stored = cluster.objects(&namespaces).await?;
    let mut state = State::default();
    for network in &stored.wireguards {
        let record = network.status.accepted.clone();
        state.networks.extend(
            record.map(|accepted| (network.id(), StoredNetwork { accepted, gateway_keys: None })),
        );
    }
    state.peers.extend(stored.peers.iter().map(|peer| {
        (peer.id(), StoredPeer { accepted: peer.status.accepted.clone(), ..StoredPeer::default() })
    }));

    let (place, around) = (PathBuf::from("the cluster"), Environment::default());
    let before =
        resolve_all(&Manifests::from([(place.clone(), stored.clone())]), &mut state, &around)?;
    without(&mut stored.wireguards, files.values().flat_map(|manifest| &manifest.wireguards));
    without(&mut stored.peers, files.values().flat_map(|manifest| &manifest.peers));
    files.insert(place, stored);
    let mut after = resolve_all(&files, &mut state, &around)?;
    let known: HashSet<_> = before.findings.iter().collect();
    after.findings.retain(|finding| !known.contains(finding) && !finding.is_about_a_secret);
    Ok((Outline::of(&before.desired), after))
}

fn without<'a, S: Spec + 'a>(
    objects: &mut Vec<Object<S>>,
    replaced: impl Iterator<Item = &'a Object<S>>,
) {
    let replaced: HashSet<_> = replaced.map(Object::id).collect();
    objects.retain(|object| !replaced.contains(&object.id()));
}

fn describe(changes: &[Change]) -> String {
    let mut text = String::new();
    for Change { action, object, fields } in changes {
        let sign = [("add", '+'), ("remove", '-')]
            .into_iter()
            .find(|(name, _)| name == action)
            .map_or('~', |(_, sign)| sign);
        text += &format!("{sign} {object}\n");
        for (name, change) in fields {
            let [from, to] =
                [&change.from, &change.to].map(|value| value.as_deref().unwrap_or("(none)"));
            text += &if sign == '+' {
                format!("    {name}: {to}\n")
            } else {
                format!("    {name}: {from} -> {to}\n")
            };
        }
    }
    text + &if changes.is_empty() {
        "no changes\n".to_owned()
    } else {
        format!("{}\n", count(changes.len(), "change"))
    }
}
