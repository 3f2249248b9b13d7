//! Plans a network's Lease.

use jiff::Timestamp;
use wgnode_api::ObjectId;

use crate::controller::request::{Kind, Request};
use crate::controller::write::PlanBuilder;
use crate::kube::leases::Leases;
use crate::kube::network_lease::{NetworkLease, Term};

/// Makes `node` the holder. Returns false while the Lease names another: a standby may claim it first,
/// so nothing may follow before the write has succeeded.
pub fn give_to(
    plan: &mut PlanBuilder<'_>,
    leases: &Leases,
    network: &ObjectId,
    node: &str,
    now: Timestamp,
) -> bool {
    let (target, found) = (Kind::Lease.named(leases.id_for(network)), leases.of_network(network));
    let term = Term::after(found.map(|lease| &lease.term), node, now);
    match found {
        Some(lease) if lease.term.holder == node => true,
        Some(lease) => {
            plan.add(Request::patch(target, lease.version, lease.swap_to(&term)));
            false
        }
        // Gateways follow the status until there is a Lease, so nothing waits for this write.
        None => {
            plan.add(Request::create(target, NetworkLease::first(network, &term)));
            true
        }
    }
}

pub fn remove(plan: &mut PlanBuilder<'_>, leases: &Leases, network: &ObjectId) {
    if leases.of_network(network).is_some() {
        plan.add(Request::delete(Kind::Lease.named(leases.id_for(network))));
    }
}
