//! `wgnode plan`: prints what manifests would change, on this machine or in the cluster.

mod preview;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use wgnode_api::Wireguard;
use wgnode_api::manifest::Manifest;
use wgnode_core::assemble::NodeFacts;

use self::preview::{Preview, Served};
use super::output::{Format, print, print_json};
use super::troubleshoot::{Common, Target};
use crate::admin::lookup::Cluster;
use crate::inspect::{AccessChange, Change, Question, Socket};
use crate::standalone::{Files, Manifests, State};
use crate::text::{count, list_some};

/// How many peers a line names. The JSON has them all.
const MOST_PEERS: usize = 12;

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
    let Preview { changes, access, errors } = match cluster {
        Some(cluster) => {
            in_cluster(&cluster, files.manifests().clone(), common.namespace.as_deref()).await?
        }
        None => on_this_machine(files.manifests(), state_dir).await?,
    };
    match common.output {
        Format::Json => print_json(
            &serde_json::json!({"changes": changes, "access": access, "errors": errors}),
        )?,
        Format::Table => {
            print(&describe(&changes, &access))?;
            errors.iter().for_each(|error| eprintln!("error: {error}"));
        }
    }
    Ok(if errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Compares the files with the running instance. Without one, the machine counts as empty.
async fn on_this_machine(files: &Manifests, state_dir: &Path) -> Result<Preview> {
    let state = State::read(state_dir)?.unwrap_or_default();
    let (mut before, mut node) = (Served::of(&Default::default()), NodeFacts::default());
    if let Some(instance) = Socket::find(state_dir)?.map(Target::Local) {
        before.outline = instance.ask(&Question::Outline).await?;
        // An instance of an older release does not know these questions.
        before.access = instance.ask(&Question::Access).await.ok();
        match instance.ask(&Question::NodeFacts).await {
            Ok(facts) => node = facts,
            Err(error) => eprintln!("note: not checked against this machine's routes: {error:#}"),
        }
    }
    preview::standalone(files, state, &before, &node, Timestamp::now())
}

/// Objects that name no namespace go to `namespace`, or else to the kubeconfig's.
async fn in_cluster(
    cluster: &Cluster,
    mut files: Manifests,
    namespace: Option<&str>,
) -> Result<Preview> {
    let default = namespace.unwrap_or(cluster.default_namespace());
    let mut namespaces = BTreeSet::new();
    for Manifest { wireguards, peers, policies, .. } in files.values_mut() {
        let networks = wireguards.iter_mut().map(|object| &mut object.metadata);
        let peers = peers.iter_mut().map(|object| &mut object.metadata);
        for metadata in
            networks.chain(peers).chain(policies.iter_mut().map(|one| &mut one.metadata))
        {
            let own = metadata.namespace.take().filter(|own| !own.is_empty());
            metadata.namespace = Some(own.unwrap_or_else(|| default.to_owned()));
            namespaces.extend(metadata.namespace.clone());
        }
    }
    let networks = files.values().flat_map(|manifest| &manifest.wireguards);
    let networks: Vec<_> = networks.map(Wireguard::id).collect();
    let snapshot = cluster.snapshot(&namespaces, &networks).await?;
    snapshot.gaps.iter().for_each(|gap| eprintln!("note: not checked against {gap}"));
    preview::in_cluster(files, snapshot, Timestamp::now())
}

fn describe(changes: &[Change], access: &[AccessChange]) -> String {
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
    for AccessChange { peers, gains, loses } in access {
        let names: Vec<String> = peers.iter().map(ToString::to_string).collect();
        text += &format!("access of {}\n", list_some(&names, MOST_PEERS));
        text.extend(gains.iter().map(|what| format!("    gains {what}\n")));
        text.extend(loses.iter().map(|what| format!("    loses {what}\n")));
    }
    text + &if changes.is_empty() && !access.is_empty() {
        "no resource changes\n".to_owned()
    } else if changes.is_empty() {
        "no changes\n".to_owned()
    } else {
        format!("{}\n", count(changes.len(), "change"))
    }
}
