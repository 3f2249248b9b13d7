//! Decides why the agent is stopping, and what that means for its Lease and its tunnels.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use tokio::time::sleep;
use wgnode_api::ObjectId;

use super::cache::{AgentCache, is_labelled};
use super::options::Options;
use crate::kube::client::{Requests, status_code};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShutdownReason {
    /// Another agent will start, and the kernel serves the tunnels meanwhile.
    Restart,
    /// The agent was stopped, but its pod is not being replaced. The node may be about to reboot.
    Unexplained,
    /// The node is shutting down, so its clients must be sent to another gateway now.
    NodeShutdown,
    /// The node has lost the gateway label.
    Unlabelled,
    /// The agent's DaemonSet is being deleted.
    Uninstalled,
}

#[derive(Debug, PartialEq, Eq)]
pub enum LeaseAction {
    /// Keep the Lease valid through a restart, so that the controller does not fail over.
    Extend,
    LetExpire,
    /// Delete the Lease, so that the controller fails over at once.
    Delete,
}

/// What the API server said after the stop signal. `None` where it was not asked or did not answer.
#[derive(Default)]
struct Answers {
    is_daemon_set_gone: Option<bool>,
    /// An empty Node if the object has been deleted.
    node: Option<Node>,
    pod: Option<Pod>,
}

impl ShutdownReason {
    /// The reason according to the cache alone. When in doubt it is a restart, which removes nothing.
    pub fn as_last_seen(cache: &AgentCache) -> Self {
        match cache.has_lost_label() {
            true => Self::Unlabelled,
            false if cache.has_lost_daemon_set() => Self::Uninstalled,
            false => Self::Restart,
        }
    }

    /// Asks the API server, because the stop signal can arrive before the watch event that explains
    /// it. No request is made once the reason is certain, since any of them may hang.
    pub async fn ask(requests: &Requests, options: &Options, cache: &AgentCache) -> Self {
        let id = |name: &String| ObjectId::new(&options.namespace, name);
        let mut answers = Answers::default();
        if let Some(name) = &options.daemon_set {
            answers.is_daemon_set_gone = is_gone(requests, &id(name)).await;
        }
        if Self::decide(cache, &answers) != Self::Uninstalled {
            let node = Api::<Node>::all(requests.0.clone()).get_opt(&options.node).await;
            answers.node = node.ok().map(Option::unwrap_or_default);
        }
        if let Some(name) = &options.pod
            && answers.node.is_some()
            && Self::decide(cache, &answers) == Self::Restart
        {
            answers.pod = requests.get(&id(name)).await.ok().flatten();
        }
        Self::decide(cache, &answers)
    }

    fn decide(cache: &AgentCache, answers: &Answers) -> Self {
        if answers.is_daemon_set_gone.unwrap_or(cache.has_lost_daemon_set()) {
            return Self::Uninstalled;
        }
        let Some(Node { metadata, status, .. }) = &answers.node else {
            return if cache.has_lost_label() { Self::Unlabelled } else { Self::Restart };
        };
        // In a graceful node shutdown, the kubelet sets this message before it stops the pods.
        let conditions = status.iter().flat_map(|status| status.conditions.iter().flatten());
        let mut messages = conditions.filter_map(|condition| condition.message.as_ref());
        if cache.needs_label() && !metadata.labels.as_ref().is_some_and(is_labelled) {
            Self::Unlabelled
        } else if messages.any(|message| message.contains("node is shutting down")) {
            Self::NodeShutdown
        } else if answers.pod.as_ref().is_some_and(|pod| pod.metadata.deletion_timestamp.is_none())
        {
            Self::Unexplained
        } else {
            Self::Restart
        }
    }

    /// An agent that has not programmed the node cannot vouch for it, so it does not extend the Lease.
    pub fn lease_action(self, has_programmed: bool) -> LeaseAction {
        match self {
            Self::Restart if has_programmed => LeaseAction::Extend,
            Self::Restart | Self::Unexplained => LeaseAction::LetExpire,
            Self::NodeShutdown | Self::Unlabelled | Self::Uninstalled => LeaseAction::Delete,
        }
    }

    /// Why the node's tunnels must be removed, or `None` if they stay. They are removed when no
    /// agent will follow, because the node would otherwise serve revoked peers for ever.
    pub fn cleanup_cause(self) -> Option<&'static str> {
        match self {
            Self::Unlabelled => Some("this node is no longer a gateway"),
            Self::Uninstalled => Some("wgnode is being uninstalled"),
            Self::Restart | Self::Unexplained | Self::NodeShutdown => None,
        }
    }
}

/// Whether the DaemonSet is deleted or being deleted. `None` if the API server does not answer.
async fn is_gone(requests: &Requests, daemon_set: &ObjectId) -> Option<bool> {
    // An API server that has just started answers 403 until it has loaded the RBAC roles.
    for _ in 0..3 {
        match requests.get::<DaemonSet>(daemon_set).await {
            Ok(found) => {
                return Some(found.is_none_or(|found| found.metadata.deletion_timestamp.is_some()));
            }
            Err(error) if status_code(&error) == Some(403) => sleep(Duration::from_secs(1)).await,
            Err(_) => return None,
        }
    }
    // A lasting 403 means that the uninstall has already deleted the agent's role.
    Some(true)
}

#[cfg(test)]
mod tests {
    use kube::runtime::watcher::Event;
    use serde_json::json;

    use super::super::cache::Change;
    use super::super::fixtures::{NODE, own_node, synced};
    use super::ShutdownReason::*;
    use super::*;
    use crate::kube::names::GATEWAY_LABEL;

    fn node(is_gateway: bool, message: &str) -> Option<Node> {
        let labels = json!({GATEWAY_LABEL: is_gateway.to_string()});
        let conditions = json!([{"type": "Ready", "status": "False", "message": message}]);
        let node = json!({"metadata": {"labels": labels}, "status": {"conditions": conditions}});
        Some(serde_json::from_value(node).unwrap())
    }

    fn pod(deleted_at: Option<&str>) -> Option<Pod> {
        Some(
            serde_json::from_value(json!({"metadata": {"deletionTimestamp": deleted_at}})).unwrap(),
        )
    }

    fn no_daemon_set() -> Change {
        Change::DaemonSet(Box::new(Event::InitDone))
    }

    #[test]
    fn the_api_servers_answers_give_the_reason() {
        let (stopping, deleted) = ("node is shutting down", Some("2030-01-01T00:00:00Z"));
        for (is_gone, node, pod, reason) in [
            (true, node(false, stopping), pod(None), Uninstalled),
            (false, node(false, stopping), pod(None), Unlabelled),
            (false, Some(Node::default()), None, Unlabelled),
            (false, node(true, stopping), pod(None), NodeShutdown),
            (false, node(true, "no network plugin"), pod(None), Unexplained),
            (false, node(true, ""), pod(deleted), Restart),
            (false, node(true, ""), None, Restart),
        ] {
            let answers = Answers { is_daemon_set_gone: Some(is_gone), node, pod };
            assert_eq!(ShutdownReason::decide(&synced([]), &answers), reason);
        }
    }

    #[test]
    fn an_answer_outweighs_the_cache() {
        let answers = Answers { is_daemon_set_gone: Some(false), node: node(true, ""), pod: None };
        let cache = synced([own_node(false), no_daemon_set()]);
        assert_eq!(ShutdownReason::decide(&cache, &answers), Restart);
    }

    #[test]
    fn without_answers_the_cache_gives_the_reason() {
        for (change, reason) in [
            (own_node(true), Restart),
            (own_node(false), Unlabelled),
            (no_daemon_set(), Uninstalled),
        ] {
            let cache = synced([change]);
            assert_eq!(ShutdownReason::as_last_seen(&cache), reason);
            assert_eq!(ShutdownReason::decide(&cache, &Answers::default()), reason);
        }
    }

    #[test]
    fn an_agent_that_was_started_by_hand_needs_no_label() {
        let answers = Answers { node: node(false, ""), ..Answers::default() };
        assert_eq!(ShutdownReason::decide(&AgentCache::new(NODE, false), &answers), Restart);
    }

    #[test]
    fn only_a_restart_holds_off_failover_and_tunnels_go_only_when_no_agent_will_follow() {
        for (reason, action, cleans_up) in [
            (Restart, LeaseAction::Extend, false),
            (Unexplained, LeaseAction::LetExpire, false),
            (NodeShutdown, LeaseAction::Delete, false),
            (Unlabelled, LeaseAction::Delete, true),
            (Uninstalled, LeaseAction::Delete, true),
        ] {
            assert_eq!(reason.lease_action(true), action, "{reason:?}");
            assert_eq!(reason.cleanup_cause().is_some(), cleans_up, "{reason:?}");
        }
        assert_eq!(Restart.lease_action(false), LeaseAction::LetExpire);
    }
}
