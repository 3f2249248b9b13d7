//! The part of a full pass that is for sites and names: cluster routes, dialling, and DNS.

use std::collections::BTreeMap;

use wgnode_api::ObjectId;
use wgnode_core::assemble::{Placement, Role};
use wgnode_core::cluster_routes::LocalTunnel;

use super::state::Gateway;
use crate::node::closed::ClosedDestinations;
use crate::node::datapath::Closed;
use crate::node::dial::{DialState, Dialer};
use crate::node::model::{BoundNetwork, Report, SiteReport};
use crate::node::topology::Topology;

impl Gateway {
    pub(super) fn closed_destinations(
        &self,
        closed: Closed,
        networks: &[&BoundNetwork],
    ) -> ClosedDestinations {
        let tunnel = |bound: &&BoundNetwork| LocalTunnel {
            network: bound.admitted.network.id.clone(),
            device: bound.device,
            prefixes: bound.routed_prefixes().collect(),
        };
        let cluster = self.options.cluster.as_ref();
        ClosedDestinations {
            ranges: closed.ranges,
            failover: (closed.gateways, cluster.map_or(0, |cluster| cluster.failover_port)),
            transit_port: self.options.transit_port(),
            tunnels: networks.iter().map(tunnel).collect(),
            has_tenants: cluster.is_some(),
        }
    }

    /// It comes before access is given, since it keeps a new peer from other networks' gateways.
    pub(super) async fn apply_cluster_routes(
        &mut self,
        topology: &Topology,
        tunnels: &[LocalTunnel],
    ) {
        self.sites.clear();
        let Some(inputs) = &self.inputs else { return };
        let routes = &inputs.cluster_routes;
        let reserved =
            if routes.networks.is_empty() { Vec::new() } else { inputs.cluster.reserved() };
        for (id, cause) in self.transit.apply(topology, (routes, reserved), tunnels).await {
            self.sites.entry(id).or_default().cluster_routes = Some(cause);
        }
    }

    /// A failure here stops no tunnel, so it is a warning.
    pub(super) async fn apply_sites(&mut self, closed: &ClosedDestinations, report: &mut Report) {
        self.dns.keep_only(|id| self.devices.get(id).is_some());
        self.dialers.retain(|id, _| self.devices.get(id).is_some());
        let roles = self.roles();
        for (id, bound) in &self.bound {
            let (Some(device), site) =
                (self.devices.get(id), self.sites.entry(id.clone()).or_default())
            else {
                continue;
            };
            site.dns = self.dns.apply(bound, closed).err().map(|error| format!("{error:#}"));
            let dialer =
                self.dialers.entry(id.clone()).or_insert_with(|| Dialer::new(self.drift.trigger()));
            let network = (&bound.admitted.network, roles.get(id) == Some(&Role::Active));
            let dialled = dialer.apply(network, device, closed).await;
            site.dials = dialer.states.clone();
            let warning = dialled.err().map(|error| format!("{error:#}")).or_else(|| warning(site));
            let network = report.entry(id.clone()).or_default();
            network.warns_of_sites = network.warning.is_none() && warning.is_some();
            network.warning = network.warning.take().or(warning);
        }
    }

    fn roles(&self) -> BTreeMap<ObjectId, Role> {
        let all = self.inputs.iter().flat_map(|inputs| {
            inputs.networks.iter().map(|input| (input, input.placement(inputs.gateway.as_ref())))
        });
        let served = all.filter_map(|(input, placement)| match placement {
            Placement::Served(role) => Some((input.wireguard.id(), role)),
            Placement::Absent => None,
        });
        served.collect()
    }
}

fn warning(SiteReport { dns, cluster_routes, dials }: &SiteReport) -> Option<String> {
    let routes = cluster_routes.as_ref().map(|cause| format!("spec.clusterRoutes: {cause}"));
    dns.clone().or(routes).or_else(|| {
        dials.iter().find_map(|(peer, state)| match state {
            DialState::Failed(cause) => {
                Some(format!("WireguardPeer {peer} is not dialled: {cause}"))
            }
            _ => None,
        })
    })
}
