//! Programs a plan of cluster routes. As everywhere, what is there is adopted and stays at exit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use rtnetlink::Handle;
use wgnode_api::ObjectId;
use wgnode_core::cluster_routes::{ClusterRoutes, LocalTunnel, RoutePlan, Target};
use wgnode_core::guard::ReservedPrefix;

use super::device;
use crate::node::datapath::{TransitPrograms, remove_transit_filters};
use crate::node::links;
use crate::node::options::ClusterRouteOptions;
use crate::node::topology::{TRANSIT_DEVICE, Topology};
use crate::node::uplinks::uplinks;

pub struct Transit {
    handle: Handle,
    options: ClusterRouteOptions,
    pin: Option<PathBuf>,
    /// Loaded with the first route.
    programs: Option<TransitPrograms>,
}

/// By network, why some of its prefixes are not routed on this node.
pub type TransitReport = BTreeMap<ObjectId, String>;

impl Transit {
    /// `pin` is for a gateway: see [`TransitPrograms::load`].
    pub fn new(handle: Handle, options: ClusterRouteOptions, pin: Option<PathBuf>) -> Self {
        Self { handle, options, pin, programs: None }
    }

    /// `reserved` is what the cluster uses. Call it before a new one of the `tunnels` has a peer.
    pub async fn apply(
        &mut self,
        topology: &Topology,
        (routes, mut reserved): (&ClusterRoutes, Vec<ReservedPrefix>),
        tunnels: &[LocalTunnel],
    ) -> TransitReport {
        let is_ours = |index: u32| topology.link(index).is_some_and(|link| link.is_ours());
        if !routes.networks.is_empty() {
            reserved.extend(topology.reserved_on(|index| !index.is_some_and(is_ours)));
        }
        let plan = routes.plan(&self.options.ranges.cluster_route_ranges, &reserved, tunnels);
        let Err(error) = self.program(topology, routes, &plan, tunnels).await else {
            return plan.refused;
        };
        // With stale maps, a peer could reach another network.
        if let Ok(topology) = Topology::read()
            && let Some(device) = topology.transit.filter(|device| device.link.is_up)
        {
            links::set_down(&self.handle, device.link.index).await.ok();
        }
        let cause = format!("{TRANSIT_DEVICE}: {error:#}");
        routes.networks.iter().map(|network| (network.id.clone(), cause.clone())).collect()
    }

    async fn program(
        &mut self,
        topology: &Topology,
        routes: &ClusterRoutes,
        RoutePlan { targets, .. }: &RoutePlan,
        tunnels: &[LocalTunnel],
    ) -> Result<()> {
        let Some(node) = routes.own().filter(|_| !targets.is_empty()) else {
            self.programs = None;
            return remove(&self.handle, topology).await;
        };
        let programs = match &mut self.programs {
            Some(programs) => programs,
            none => none.insert(TransitPrograms::load(self.pin.as_deref())?),
        };
        let (mut topology, port) = (topology.clone(), self.options.cluster_route_port);
        if topology.transit.as_ref().is_none_or(|device| device.link.port != Some(port)) {
            remove(&self.handle, &topology).await?;
            device::create(&self.handle, port).await?;
            topology = Topology::read()?;
        }
        // These filters need clsact, which a pod's own device must not get.
        topology.lacks_tcx = true;
        let transit =
            topology.transit.as_ref().context("it was deleted while it was being set up")?;
        programs.write(transit.link.index, targets, tunnels.iter().map(|tunnel| tunnel.device))?;
        let diverted: Vec<_> = uplinks(&topology).filter(|_| !tunnels.is_empty()).collect();
        programs.attach(&self.handle, &transit.link, &diverted).await?;

        let remote = targets.iter().filter(|(_, target)| matches!(target, Target::Remote(_)));
        let remote: BTreeSet<IpNetwork> = remote.map(|(prefix, _)| *prefix).collect();
        let sources = device::sources(&topology, node);
        device::configure(&self.handle, (&topology, transit), &sources, &remote).await
    }
}

/// Removes the cluster routes from this node, if it has any.
pub async fn remove(handle: &Handle, topology: &Topology) -> Result<()> {
    device::set_rules(handle, topology, &BTreeSet::new()).await?;
    let Some(device) = &topology.transit else { return Ok(()) };
    remove_transit_filters(handle, &topology.links).await?;
    links::delete(handle, device.link.index).await
}
