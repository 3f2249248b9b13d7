//! Checks of policies and of the history. They say nothing while all is well.

use wgnode_core::desired::Network;

use super::checks::Checks;
use crate::inspect::model::HistoryGaps;
use crate::inspect::view::NodeView;

pub fn of_node(view: &NodeView, gaps: HistoryGaps, checks: &mut Checks) {
    if let Some(cause) = view.desired.as_ref().and_then(|desired| desired.policy_error.as_ref()) {
        let cause = format!("{cause}, so the policies that were last seen stay in force");
        checks.warning("policies", cause, "apply this release's CRDs and roles");
    }
    if gaps.dropped_records > 0 {
        let cause = format!("{} records could not be stored", gaps.dropped_records);
        checks.warning(
            "history",
            cause,
            "make room on the state folder's disk; the log has the cause",
        );
    }
    if gaps.unlogged_packets > 0 {
        let cause = format!("{} packets are missing from the flow log", gaps.unlogged_packets);
        checks.warning(
            "history",
            cause,
            "look for a peer that scans, with `wgnode history --event rejected`",
        );
    }
}

pub fn of_network(Network { id, settings, .. }: &Network, checks: &mut Checks) {
    if settings.restrictions.lacks_policies {
        let cause =
            "this gateway has never been able to list its policies, and so rejects everything";
        checks.broken("policies", cause, "apply this release's CRDs and roles");
    }
    for policy in settings.policies.all() {
        if let Some(cause) = policy.refusal() {
            let cause = format!("WireguardPolicy {} is invalid: {cause}", id.sibling(&policy.name));
            checks.broken("policies", cause, "correct its spec");
        }
    }
}
