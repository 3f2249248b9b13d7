//! What the end of this process means for the node.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use tokio::time::sleep;
use wgnode_api::ObjectId;

use super::Options;
use super::cache::{AgentCache, is_labelled};
use crate::kube::client::{Requests, status_code};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ShutdownReason {
    /// Another agent will follow, and the kernel serves the tunnels meanwhile.
    Restart,
    /// Its pod is not being replaced. The node may be about to reboot, so the Lease just runs out.
    Unexplained,
    /// The node is about to stop, and its clients must be sent elsewhere now.
    Shutdown,
    Unlabelled,
    Uninstalled,
}

impl ShutdownReason {
    /// From what the watches last showed. When in doubt, another agent will follow.
    pub fn as_last_seen(view: &AgentCache) -> Self {
        match view.has_lost_label() {
            true => Self::Unlabelled,
            false if view.has_lost_daemon_set() => Self::Uninstalled,
            false => Self::Restart,
        }
    }

    /// The signal may have outrun the watches.
    pub async fn ask(requests: &Requests, options: &Options, view: &AgentCache) -> Self {
        if let Some(name) = &options.daemon_set {
            let id = ObjectId::new(&options.namespace, name);
            if is_gone(requests, &id).await.unwrap_or(view.has_lost_daemon_set()) {
                return Self::Uninstalled;
            }
        }
        let Ok(node) = Api::<Node>::all(requests.0.clone()).get_opt(&options.node).await else {
            return if view.has_lost_label() { Self::Unlabelled } else { Self::Restart };
        };
        let Node { metadata, status, .. } = node.unwrap_or_default();
        let conditions = status.and_then(|status| status.conditions).unwrap_or_default();
        // The kubelet says so before it stops pods for a graceful shutdown.
        let mut messages = conditions.into_iter().filter_map(|condition| condition.message);
        if view.needs_label() && !is_labelled(&metadata.labels.unwrap_or_default()) {
            Self::Unlabelled
        } else if messages.any(|message| message.contains("node is shutting down")) {
            Self::Shutdown
        } else if let Some(name) = &options.pod
            && let Ok(Some(pod)) =
                requests.get::<Pod>(&ObjectId::new(&options.namespace, name)).await
            && pod.metadata.deletion_timestamp.is_none()
        {
            Self::Unexplained
        } else {
            Self::Restart
        }
    }
}

/// `None` if the API server does not say.
async fn is_gone(requests: &Requests, daemon_set: &ObjectId) -> Option<bool> {
    // An API server that has just started refuses everyone until it has read the roles.
    for _ in 0..3 {
        match requests.get::<DaemonSet>(daemon_set).await {
            Ok(found) => {
                return Some(found.is_none_or(|found| found.metadata.deletion_timestamp.is_some()));
            }
            Err(error) if status_code(&error) == Some(403) => sleep(Duration::from_secs(1)).await,
            Err(_) => return None,
        }
    }
    // Our role has gone before us.
    Some(true)
}
