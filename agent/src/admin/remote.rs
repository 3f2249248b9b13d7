//! Puts a troubleshooting question to an agent, through the API server's `exec`. So whoever may not
//! run commands in the agents' pods learns nothing, and no port is open for it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{AttachParams, ListParams};
use tokio::io::AsyncReadExt;
use wgnode_api::{ObjectId, Wireguard};

use super::lookup::Cluster;
use crate::inspect::PeerName;
use crate::kube::client::list;
use crate::kube::names::{self, AGENT_SELECTOR, GATEWAY_LABEL};

const PATIENCE: Duration = Duration::from_secs(60);
const CONTAINER: &str = "agent";
const PROGRAM: &str = "/usr/local/bin/wgnode";

#[derive(Clone)]
pub struct Agent {
    pub node: String,
    pod: ObjectId,
    api: Api<Pod>,
}

impl Cluster {
    /// The agent on `node`; or else those that the peer's packets go to; or else all.
    pub async fn agents(&self, node: Option<&str>, peer: Option<&PeerName>) -> Result<Vec<Agent>> {
        let (client, selected) = (&self.0.0, ListParams::default().labels(AGENT_SELECTOR));
        // A tenant can give a pod our labels, so other namespaces count only if ours has no agent.
        let home = names::install_namespace();
        let pods: Vec<Pod> = match list(self.0.api(&home), selected.clone()).await {
            Ok(pods) if !pods.is_empty() => pods,
            at_home => list(Api::all(client.clone()), selected).await.or(at_home)?,
        };
        let mut agents: Vec<Agent> =
            (pods.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()))
                .filter_map(|pod| {
                    let id = ObjectId::of(&pod.metadata);
                    let node = pod.spec.filter(|spec| spec.host_network == Some(true))?.node_name?;
                    Some(Agent { node, api: self.0.api(&id.namespace), pod: id })
                })
                .collect();
        agents.sort_by(|a, b| a.node.cmp(&b.node));

        let wanted = match (node, peer) {
            (None, Some(peer)) => {
                let network = self.0.get::<Wireguard>(&self.peer(peer).await?.network()).await?;
                let status = network.map(|network| network.status).unwrap_or_default();
                Some(status.gateway).filter(|node| {
                    !node.is_empty() && !status.accepted.is_some_and(|record| record.active_active)
                })
            }
            (node, _) => node.map(str::to_owned),
        };
        agents.retain(|agent| wanted.as_ref().is_none_or(|node| *node == agent.node));
        match wanted {
            _ if !agents.is_empty() => Ok(agents),
            Some(node) => bail!("no agent runs on the node {}", node.escape_debug()),
            None => bail!(
                "no agent runs in the cluster; make a node a gateway with: kubectl label node NODE {GATEWAY_LABEL}=true"
            ),
        }
    }
}

impl Agent {
    pub async fn ask(&self, question: &str) -> Result<Vec<u8>> {
        let exchange = async {
            let params = AttachParams::default().container(CONTAINER).max_stdout_buf_size(1 << 16);
            let mut process =
                self.api.exec(&self.pod.name, [PROGRAM, "ask", question], &params).await?;
            let (mut output, mut errors) =
                process.stdout().zip(process.stderr()).context("no output")?;
            let (mut answer, mut complaint) = (Vec::new(), String::new());
            tokio::try_join!(
                output.read_to_end(&mut answer),
                errors.read_to_string(&mut complaint)
            )?;
            if answer.is_empty() {
                bail!(
                    "{}",
                    complaint.trim().trim_start_matches("error: ").replace(char::is_control, " ")
                );
            }
            Ok(answer)
        };
        let answer = tokio::time::timeout(PATIENCE, exchange).await.context("it did not answer");
        answer.flatten().with_context(|| format!("asking Pod {} on {}", self.pod, self.node))
    }
}
