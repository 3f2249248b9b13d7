//! Sends a troubleshooting question to an agent by running `wgnode ask` in its pod, as `kubectl exec`
//! would. So RBAC on `pods/exec` decides who may ask, and the agent opens no port for it.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{AttachParams, ListParams};
use tokio::io::AsyncReadExt;
use wgnode_api::{ObjectId, Wireguard, WireguardStatus};

use super::lookup::Cluster;
use crate::inspect::PeerName;
use crate::kube::client::list;
use crate::kube::names::{self, AGENT_SELECTOR, GATEWAY_LABEL};

const TIMEOUT: Duration = Duration::from_secs(60);
const CONTAINER: &str = "agent";
const PROGRAM: &str = "/usr/local/bin/wgnode";

#[derive(Clone)]
pub struct Agent {
    pub node: String,
    pod: ObjectId,
    api: Api<Pod>,
}

impl Cluster {
    /// Returns the agent on `node`; without a node, those that may have the peer's session; without
    /// either, all agents.
    pub async fn agents(&self, node: Option<&str>, peer: Option<&PeerName>) -> Result<Vec<Agent>> {
        let (client, selected) = (&self.requests.0, ListParams::default().labels(AGENT_SELECTOR));
        // Any tenant can give a pod the agents' labels. So other namespaces are searched only if the
        // install namespace has no agent.
        let home = names::install_namespace();
        let pods: Vec<Pod> = match list(self.requests.api(&home), selected.clone()).await {
            Ok(pods) if !pods.is_empty() => pods,
            at_home => list(Api::all(client.clone()), selected).await.or(at_home)?,
        };
        let node = match (node, peer) {
            (None, Some(peer)) => {
                let network = self.peer(peer).await?.network();
                let network = self.requests.get::<Wireguard>(&network).await?;
                network.and_then(|network| only_gateway(network.status))
            }
            (node, _) => node.map(str::to_owned),
        };
        let agent = |(node, pod): (String, ObjectId)| Agent {
            node,
            api: self.requests.api(&pod.namespace),
            pod,
        };
        Ok(select_pods(pods, node.as_deref())?.into_iter().map(agent).collect())
    }
}

/// The node that has all of a network's sessions. `None` with ActiveActive, or without a gateway.
fn only_gateway(status: WireguardStatus) -> Option<String> {
    let is_shared = status.accepted.is_some_and(|record| record.active_active);
    Some(status.gateway).filter(|node| !node.is_empty() && !is_shared)
}

/// The pods that can answer, each with its node, sorted by node. Fails if there is none.
fn select_pods(pods: Vec<Pod>, only_node: Option<&str>) -> Result<Vec<(String, ObjectId)>> {
    let mut found: Vec<_> = (pods.into_iter())
        .filter(|pod| pod.metadata.deletion_timestamp.is_none())
        .filter_map(|pod| {
            // An agent runs in the host's network namespace, and a tenant's lookalike rarely may.
            let node = pod.spec.filter(|spec| spec.host_network == Some(true))?.node_name?;
            Some((node, ObjectId::of(&pod.metadata)))
        })
        .filter(|(node, _)| only_node.is_none_or(|only| only == node))
        .collect();
    found.sort_by(|a, b| a.0.cmp(&b.0));
    match only_node {
        _ if !found.is_empty() => Ok(found),
        Some(node) => bail!("no agent runs on the node {}", node.escape_debug()),
        None => bail!(
            "no agent runs in the cluster; make a node a gateway with: kubectl label node NODE \
             {GATEWAY_LABEL}=true"
        ),
    }
}

impl Agent {
    pub async fn ask(&self, question: &str) -> Result<Vec<u8>> {
        let exchange = async {
            let params = AttachParams::default().container(CONTAINER).max_stdout_buf_size(1 << 16);
            let mut process =
                self.api.exec(&self.pod.name, [PROGRAM, "ask", question], &params).await?;
            let (mut output, mut errors) = process
                .stdout()
                .zip(process.stderr())
                .context("the exec session has no output streams")?;
            let (mut answer, mut stderr) = (Vec::new(), String::new());
            tokio::try_join!(output.read_to_end(&mut answer), errors.read_to_string(&mut stderr))?;
            if answer.is_empty() {
                bail!(
                    "{}",
                    stderr.trim().trim_start_matches("error: ").replace(char::is_control, " ")
                );
            }
            Ok(answer)
        };
        let answer = tokio::time::timeout(TIMEOUT, exchange).await;
        let answer = answer.with_context(|| format!("no answer within {} s", TIMEOUT.as_secs()));
        answer.flatten().with_context(|| format!("asking Pod {} on {}", self.pod, self.node))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::admin::fixtures::object;

    fn nodes(only_node: Option<&str>) -> Result<Vec<String>> {
        let pod = |node, host_network, deleted: Option<&str>| {
            let spec = json!({"nodeName": node, "hostNetwork": host_network, "containers": []});
            object("a/pod", json!({"metadata": {"deletionTimestamp": deleted}, "spec": spec}))
        };
        let pods = vec![
            pod("two", true, None),
            pod("one", true, None),
            pod("lookalike", false, None),
            pod("leaving", true, Some("2030-01-01T00:00:00Z")),
        ];
        Ok(select_pods(pods, only_node)?.into_iter().map(|(node, _)| node).collect())
    }

    #[test]
    fn only_live_pods_in_the_host_network_are_asked() {
        assert_eq!(nodes(None).unwrap(), ["one", "two"]);
        assert_eq!(nodes(Some("two")).unwrap(), ["two"]);
        let error = nodes(Some("lookalike")).unwrap_err();
        assert_eq!(error.to_string(), "no agent runs on the node lookalike");
        assert!(select_pods(Vec::new(), None).unwrap_err().to_string().contains("kubectl label"));
    }

    #[test]
    fn a_peers_question_goes_to_one_gateway_unless_several_may_have_its_session() {
        let only = |gateway, shared| {
            let status = json!({"gateway": gateway, "accepted": {"activeActive": shared}});
            only_gateway(from_value(status).unwrap())
        };
        assert_eq!(only("one", false).as_deref(), Some("one"));
        assert_eq!([only("one", true), only("", false)], [None, None]);
    }
}
