//! The floating addresses' part in a full pass.

use wgnode_api::ObjectId;
use wgnode_core::assemble::Admitted;

use super::state::Gateway;
use crate::node::floating::{hold_only, place_all};
use crate::node::model::{BoundNetwork, Report, ServedDevice};
use crate::node::topology::Topology;

/// Takes the floating addresses out if one of them is on none of the node's links.
pub fn without_unplaced(admitted: &mut Admitted, topology: &Topology) {
    let floating = &mut admitted.network.settings.floating;
    if let Err(problem) = place_all(topology, floating) {
        (*floating, admitted.floating_conflict) = (Default::default(), Some(problem.to_string()));
    }
}

/// `None` for an ActiveActive network, which has no failover of its own.
pub fn served_device(
    bound: &BoundNetwork,
    topology: &Topology,
) -> Option<(ObjectId, ServedDevice)> {
    let Admitted { network, alias, .. } = &bound.admitted;
    let floating = network.settings.floating.clone();
    let device = ServedDevice {
        index: bound.device,
        listen_port: network.listen_port(),
        alias: *alias,
        placed: place_all(topology, &floating).unwrap_or_default(),
        floating,
    };
    (!network.settings.active_active).then(|| (network.id.clone(), device))
}

impl Gateway {
    /// Reports whether each network's addresses can be held, and without a cluster holds them.
    pub(super) async fn apply_floating(&mut self, topology: &Topology, report: &mut Report) {
        self.served.retain(|id, _| report.get(id).is_some_and(|one| one.implementation.is_some()));
        let placed: Vec<_> =
            self.served.values().flat_map(|device| device.placed.clone()).collect();
        let held = match self.options.cluster {
            Some(_) => Ok(()),
            None => hold_only(&self.handle, topology, &placed).await,
        };
        for (id, device) in self.served.iter().filter(|(_, device)| !device.placed.is_empty()) {
            let mut links = device.placed.iter().filter_map(|placed| topology.link(placed.link));
            let unplugged = links.find(|link| !link.has_carrier).map(|link| {
                format!("{}, the link of its floating addresses, has no carrier", link.name)
            });
            let error = held.as_ref().err().map(|error| format!("{error:#}")).or(unplugged);
            let network = report.entry(id.clone()).or_default();
            network.can_float = Some(error.is_none());
            network.error = network.error.take().or(error);
        }
    }
}
