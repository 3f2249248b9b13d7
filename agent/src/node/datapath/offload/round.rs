//! One round of approvals: ends the expired grants, then carries out the decision on each request.

use anyhow::{Context, Result};
use wgnode_abi::Address;
use wgnode_abi::flow::Tuple;
use wgnode_abi::offload::{APPROVAL_LIFETIME, Approval, Offload, OffloadRequest};

use super::decide::{Decision, Facts, decide};
use super::grants::{Direction, Grant, Grants};

/// What a round changes in the kernel.
pub trait Kernel<A>: Facts<A> {
    fn now(&self) -> u64;
    /// Makes conntrack tolerate the TCP segments that it misses.
    fn relax_conntrack(&mut self, flow: &Tuple<A>);
    /// Leaves an existing offload as it is, since it may be active. Returns whether it added one.
    fn add_offload(&mut self, key: Tuple<A>, offload: Offload<A>) -> bool;
    fn set_approval(&mut self, key: Tuple<A>, approval: Approval<A>) -> Result<()>;
    /// Removes the direction's approval and its offload.
    fn remove(&mut self, direction: &Direction<A>);
}

pub fn run<A: Address>(
    grants: &mut Grants<A>,
    requests: &[OffloadRequest<A>],
    kernel: &mut impl Kernel<A>,
) -> Result<()> {
    for grant in grants.expired(kernel.now()) {
        revoke(grants, &grant.key(), kernel);
        // Packets that took the kernel's path during the offload made conntrack update the entry
        // from stale sequence numbers, which can shorten its timeout. Undo that one last time.
        if grant.is_tcp() && kernel.conntrack_reply(&grant.tracked)?.is_some() {
            kernel.relax_conntrack(&grant.tracked);
        }
    }
    for request in requests {
        match decide(request, kernel).context("querying conntrack")? {
            Decision::Ignore => {}
            Decision::Revoke => revoke(grants, &request.flow, kernel),
            Decision::RelaxOnly(grant) => kernel.relax_conntrack(&grant.tracked),
            Decision::Approve(grant) => approve(grants, grant, kernel)?,
        }
    }
    Ok(())
}

fn approve<A: Address>(
    grants: &mut Grants<A>,
    grant: Grant<A>,
    kernel: &mut impl Kernel<A>,
) -> Result<()> {
    if grant.is_tcp() {
        kernel.relax_conntrack(&grant.tracked);
    }
    for key in grants.conflicts(&grant).iter().flatten() {
        revoke(grants, key, kernel);
    }
    let until = kernel.now() + APPROVAL_LIFETIME;
    grants.insert(grant, until);
    let mut is_new = false;
    for direction in grant.directions() {
        is_new |= kernel.add_offload(direction.offload_key, direction.offload);
    }
    // From here on, the programs remove the offloads when they see a FIN or a reset. One that passed
    // between the decision and now would go unnoticed, so ask conntrack again before approving.
    if is_new && grant.is_tcp() && kernel.conntrack_reply(&grant.tracked)?.is_none() {
        revoke(grants, &grant.key(), kernel);
        return Ok(());
    }
    grant.directions().into_iter().try_for_each(
        |Direction { offload_key, approval_key, .. }| {
            kernel.set_approval(approval_key, Approval { until, offload: offload_key })
        },
    )
}

fn revoke<A: Address>(grants: &mut Grants<A>, key: &Tuple<A>, kernel: &mut impl Kernel<A>) {
    for direction in grants.remove(key).iter().flat_map(Grant::directions) {
        kernel.remove(&direction);
    }
}

#[cfg(test)]
mod tests {
    use wgnode_abi::{SECOND, V4};

    use super::*;
    use crate::node::datapath::offload::fake::{DEVICE, FakeKernel, request};
    use crate::node::testing::{tcp, udp};

    const PEER: &str = "10.8.0.2:4000";
    const SERVER: &str = "192.0.2.2:7";
    const NODE: &str = "192.0.2.1:12000";

    /// The state after a round that has approved `sent`.
    fn approved(sent: Tuple<V4>) -> (Grants<V4>, FakeKernel) {
        let (mut grants, mut kernel) = (Grants::default(), FakeKernel::default());
        kernel.masquerade(sent, NODE);
        run(&mut grants, &[request(sent, 8)], &mut kernel).unwrap();
        (grants, kernel)
    }

    fn is_clear(grants: &Grants<V4>, kernel: &FakeKernel) -> bool {
        grants.is_empty() && kernel.offloads.is_empty() && kernel.approvals.is_empty()
    }

    #[test]
    fn approving_a_udp_flow_takes_one_query_and_writes_both_directions() {
        let (_, kernel) = approved(udp(PEER, SERVER));
        assert_eq!((kernel.queries, kernel.relaxed.len()), (1, 0));
        assert_eq!((kernel.offloads.len(), kernel.approvals.len()), (2, 2));
        for approval in kernel.approvals.values() {
            assert!(
                approval.until == 2 * SECOND && kernel.offloads.contains_key(&approval.offload)
            );
        }
    }

    #[test]
    fn a_renewal_extends_the_approvals_and_leaves_active_offloads_alone() {
        let sent = tcp(PEER, SERVER);
        let (mut grants, mut kernel) = approved(sent);
        kernel.offloads.values_mut().for_each(|offload| offload.until = 7);
        (kernel.now, kernel.queries) = (SECOND, 0);
        run(&mut grants, &[request(sent, 8)], &mut kernel).unwrap();
        assert!(kernel.offloads.values().map(|offload| offload.until).eq([7, 7]));
        assert!(kernel.approvals.values().map(|approval| approval.until).eq([3 * SECOND; 2]));
        assert_eq!((kernel.queries, kernel.relaxed), (1, vec![sent, sent]));
    }

    #[test]
    fn a_connection_that_closes_just_after_the_decision_is_not_approved() {
        let sent = tcp(PEER, SERVER);
        let mut kernel = FakeKernel { closes_after_query: true, ..FakeKernel::default() };
        kernel.masquerade(sent, NODE);
        let mut grants = Grants::default();
        run(&mut grants, &[request(sent, 8)], &mut kernel).unwrap();
        assert!(is_clear(&grants, &kernel));
    }

    #[test]
    fn a_flow_that_conntrack_has_dropped_is_revoked_at_its_next_request() {
        let sent = udp(PEER, SERVER);
        let (mut grants, mut kernel) = approved(sent);
        kernel.conntrack.clear();
        run(&mut grants, &[request(sent, 8)], &mut kernel).unwrap();
        assert!(is_clear(&grants, &kernel));
    }

    #[test]
    fn a_quiet_connection_is_relaxed_but_not_renewed() {
        let sent = tcp(PEER, SERVER);
        let (mut grants, mut kernel) = approved(sent);
        kernel.now = SECOND;
        run(&mut grants, &[request(sent, 1)], &mut kernel).unwrap();
        assert!(kernel.approvals.values().map(|approval| approval.until).eq([2 * SECOND; 2]));
        assert_eq!(kernel.relaxed.len(), 2);
    }

    #[test]
    fn an_expired_grant_is_removed_and_its_connection_relaxed_only_if_still_established() {
        for (sent, is_open, relaxed) in [
            (tcp(PEER, SERVER), true, 1),
            (tcp(PEER, SERVER), false, 0),
            (udp(PEER, SERVER), true, 0),
        ] {
            let (mut grants, mut kernel) = approved(sent);
            kernel.relaxed.clear();
            kernel.conntrack.retain(|_, _| is_open);
            kernel.now = 2 * SECOND + 1;
            run(&mut grants, &[], &mut kernel).unwrap();
            assert!(is_clear(&grants, &kernel));
            assert_eq!(kernel.relaxed.len(), relaxed, "{sent:?}, open: {is_open}");
        }
    }

    #[test]
    fn a_new_translation_replaces_the_old_entries() {
        let sent = udp(PEER, SERVER);
        let (mut grants, mut kernel) = approved(sent);
        kernel.masquerade(sent, "192.0.2.9:12345");
        run(&mut grants, &[request(sent, 8)], &mut kernel).unwrap();
        let outbound = kernel.offloads[&sent.in_tunnel(DEVICE)];
        assert_eq!(outbound.leaves_as, udp("192.0.2.9:12345", SERVER));
        assert_eq!((kernel.offloads.len(), kernel.approvals.len()), (2, 2));
    }

    #[test]
    fn replies_to_a_reused_port_go_to_its_new_flow() {
        let (mut grants, mut kernel) = approved(udp(PEER, SERVER));
        let successor = udp("10.8.0.3:5000", SERVER);
        kernel.masquerade(successor, NODE);
        run(&mut grants, &[request(successor, 8)], &mut kernel).unwrap();
        assert_eq!(kernel.offloads[&udp(SERVER, NODE)].leaves_as, successor.reversed());
        assert_eq!((kernel.offloads.len(), kernel.approvals.len()), (2, 2));
    }

    #[test]
    fn nothing_is_approved_while_conntrack_cannot_be_queried() {
        let (sent, mut grants) = (udp(PEER, SERVER), Grants::default());
        let mut kernel = FakeKernel { is_broken: true, ..FakeKernel::default() };
        kernel.masquerade(sent, NODE);
        assert!(run(&mut grants, &[request(sent, 8)], &mut kernel).is_err());
        assert!(is_clear(&grants, &kernel));
    }
}
