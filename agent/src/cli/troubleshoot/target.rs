//! Finds the gateways that a question is for.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;

use super::Common;
use crate::admin::lookup::Cluster;
use crate::admin::remote::Agent;
use crate::inspect::{PeerName, Question, Socket};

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
            .context("the gateway's answer cannot be read: is it of another release?")?;
        answer.map_err(|message| anyhow!(message))
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Local(_) => "local",
            Self::Remote(agent) => &agent.node,
        }
    }
}

pub enum Place {
    Here(Socket),
    Cluster(Cluster),
    /// With why there is no cluster.
    Nowhere(anyhow::Error),
}

impl Place {
    pub async fn find(common: &Common, state_dir: &Path) -> Result<Self> {
        if !common.is_remote()
            && let Some(socket) = Socket::find(state_dir)?
        {
            return Ok(Self::Here(socket));
        }
        Ok(Cluster::connect().await.map_or_else(Self::Nowhere, Self::Cluster))
    }

    /// In a cluster, `peer` gets its namespace.
    pub async fn targets(
        self,
        common: &Common,
        state_dir: &Path,
        peer: &mut Option<PeerName>,
    ) -> Result<Vec<Target>> {
        match self {
            Self::Here(socket) => Ok(vec![Target::Local(socket)]),
            Self::Cluster(cluster) => agents(&cluster, common, peer).await,
            Self::Nowhere(error) => Err(anyhow!(
                "no wgnode runs with the state folder {}, and {error}",
                state_dir.display()
            )),
        }
    }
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

/// The answers of those that answer. One gateway that is down must not hide the others.
pub async fn ask_all<T: DeserializeOwned>(
    targets: &[Target],
    question: &Question,
) -> Result<Vec<T>> {
    let (mut answers, mut errors) = (Vec::new(), Vec::new());
    for answer in futures::future::join_all(targets.iter().map(|target| target.ask(question))).await
    {
        match answer {
            Ok(answer) => answers.push(answer),
            Err(error) => errors.push(error),
        }
    }
    let last = errors.pop_if(|_| answers.is_empty());
    errors.iter().for_each(|error| eprintln!("warning: {error:#}"));
    last.map_or(Ok(answers), Err)
}
