//! Finds the gateways that a command should ask, and asks them.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

use super::common::Common;
use crate::admin::lookup::Cluster;
use crate::admin::remote::Agent;
use crate::inspect::{PeerName, Question, Socket};

/// One gateway: the one on this machine, or an agent in the cluster.
pub enum Target {
    Local(Socket),
    Remote(Box<Agent>),
}

impl Target {
    pub async fn ask<T: DeserializeOwned>(&self, question: &Question) -> Result<T> {
        let question = serde_json::to_string(question)?;
        let answer = match self {
            Self::Local(socket) => socket.ask(&question).await?,
            Self::Remote(agent) => agent.ask(&question).await?,
        };
        let answer: Result<T, String> = serde_json::from_slice(&answer)
            .context("cannot parse the gateway's answer: check that it runs the same release as this command")?;
        answer.map_err(|message| anyhow!(message))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Local(_) => "local",
            Self::Remote(agent) => &agent.node,
        }
    }
}

/// How the command can reach gateways.
pub enum Access {
    Local(Socket),
    Cluster(Cluster),
    /// No gateway runs on this machine. The error says why there is no cluster either.
    Unavailable(anyhow::Error),
}

impl Access {
    /// Prefers the gateway on this machine, unless the flags ask for the cluster.
    pub async fn find(common: &Common, state_dir: &Path) -> Result<Self> {
        if !common.is_remote()
            && let Some(socket) = Socket::find(state_dir)?
        {
            return Ok(Self::Local(socket));
        }
        Ok(Cluster::connect().await.map_or_else(Self::Unavailable, Self::Cluster))
    }

    /// In a cluster, a `peer` without a namespace is given that of the kubeconfig's context.
    pub async fn targets(
        self,
        common: &Common,
        state_dir: &Path,
        peer: &mut Option<PeerName>,
    ) -> Result<Vec<Target>> {
        match self {
            Self::Local(socket) => Ok(vec![Target::Local(socket)]),
            Self::Cluster(cluster) => agents(&cluster, common, peer).await,
            Self::Unavailable(error) => Err(anyhow!(
                "no wgnode runs with the state folder {}, and {error}",
                state_dir.display()
            )),
        }
    }
}

/// The gateways that the flags select, and the parsed `peer` to ask them about.
pub async fn find_targets(
    common: &Common,
    state_dir: &Path,
    peer: Option<&str>,
) -> Result<(Vec<Target>, Option<PeerName>)> {
    let mut peer = common.peer(peer)?;
    let access = Access::find(common, state_dir).await?;
    Ok((access.targets(common, state_dir, &mut peer).await?, peer))
}

pub async fn agents(
    cluster: &Cluster,
    common: &Common,
    peer: &mut Option<PeerName>,
) -> Result<Vec<Target>> {
    if let Some(peer) = peer {
        peer.namespace.get_or_insert_with(|| cluster.default_namespace().to_owned());
    }
    let agents = cluster.agents(common.node.as_deref(), peer.as_ref()).await?;
    Ok(agents.into_iter().map(|agent| Target::Remote(agent.into())).collect())
}

/// Asks all targets at once, and returns the answers and the names of those that gave none.
pub async fn ask_each<T: DeserializeOwned>(
    targets: &[Target],
    question: &Question,
) -> Result<(Vec<T>, Vec<String>)> {
    let (mut answers, mut errors) = (Vec::new(), Vec::new());
    let results =
        futures::future::join_all(targets.iter().map(|target| target.ask(question))).await;
    for (target, result) in targets.iter().zip(results) {
        match result {
            Ok(answer) => answers.push(answer),
            Err(error) => errors.push((target.name().to_owned(), error)),
        }
    }
    let last = errors.pop_if(|_| answers.is_empty());
    errors.iter().for_each(|(_, error)| eprintln!("warning: {error:#}"));
    last.map_or(Ok((answers, errors.into_iter().map(|(name, _)| name).collect())), |(_, error)| {
        Err(error)
    })
}

/// Asks all targets at once. One that fails is only a warning, so that it does not hide the others.
/// The call fails if none answers.
pub async fn ask_all<T: DeserializeOwned>(
    targets: &[Target],
    question: &Question,
) -> Result<Vec<T>> {
    Ok(ask_each(targets, question).await?.0)
}
