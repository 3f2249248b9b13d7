//! A full pass: programs every network, in an order that never gives a peer access that it should
//! not have.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, bail, ensure};
use ipnetwork::IpNetwork;
use jiff::Timestamp;
use wgnode_abi::Counter;
use wgnode_api::ObjectId;
use wgnode_core::assemble::{Admitted, Assembly, NodeFacts, assemble};
use wgnode_core::desired::{Network, device_name};
use wgnode_core::diff::{DeviceDiff, DeviceState};
use wgnode_core::pool::Family;

use super::floating::{served_device, without_unplaced};
use super::log::{log_changes, log_diff};
use super::state::Gateway;
use crate::node::datapath::Closed;
use crate::node::facts::node_facts;
use crate::node::local_prefixes;
use crate::node::model::{BoundNetwork, NetworkReport, Report};
use crate::node::mtu::tunnel_mtu;
use crate::node::options::Options;
use crate::node::topology::Topology;
use crate::node::wireguard::Device;
use crate::node::{forwarding, links, return_routes};

const NO_IPV6: &str = "IPv6 is disabled on this node";
const NO_PRESHARED_KEY: &str = "its preshared key has not reached this node";

/// A network whose revocations are applied, and whose grants are not yet.
struct Pending {
    bound: BoundNetwork,
    is_new: bool,
    state: DeviceState,
    diff: DeviceDiff,
}

impl Gateway {
    /// Makes the node match the inputs. It blocks its thread on WireGuard and BPF calls, so run it
    /// on the main task.
    ///
    /// Access is taken away first and given last, with the eBPF maps changed in between. So no peer
    /// is ever on a device without its policy, or under the policy of its address's previous
    /// holder.
    pub async fn apply(&mut self) -> Result<()> {
        let Some(inputs) = &self.inputs else { return Ok(()) };
        self.bound.clear();
        let read_back = self.drift.is_read_back_due();
        self.drift.wake_by(inputs.members().filter_map(|member| member.expires_at));
        if read_back {
            self.devices.invalidate();
            self.abandoned.clear();
            self.firewall.refresh(self.datapath.maps().count(Counter::Opened));
        }
        let topology = Topology::read()?;
        let alias_on = |device| self.datapath.maps().alias_on(device);
        let facts = node_facts(&topology, &self.options, alias_on);
        let facts = NodeFacts { failed: self.abandoned.clone(), ..facts };
        let assembly = assemble(inputs, &facts, Timestamp::now());

        let report = self.program(assembly, topology, read_back).await?;
        log_changes(&std::mem::replace(&mut self.report, report), &self.report);
        self.record_history();
        Ok(())
    }

    /// A network whose pass has failed may still serve its peers, so nothing is recorded for it.
    fn record_history(&mut self) {
        for (id, report) in &self.report {
            let Some(BoundNetwork { admitted, .. }) = self.bound.get(id) else { continue };
            self.history.note_network(&admitted.network, &report.refused);
            if let Some((read_at, sessions)) =
                self.devices.get_mut(id).and_then(Device::take_sessions)
            {
                self.history
                    .note_sessions(&admitted.network, read_at, |key| sessions.get(key)?.seen());
            }
        }
        self.history.keep_only(|id| self.devices.get(id).is_some());
    }

    async fn program(
        &mut self,
        assembly: Assembly,
        mut topology: Topology,
        read_back: bool,
    ) -> Result<Report> {
        // A device that cannot be deleted loses its peers' map entries below, and so its traffic.
        let deleted = self.devices.keep_only(&assembly.wanted(), &topology).await;
        if !matches!(deleted, Ok(0)) {
            topology = Topology::read()?;
        }
        let mut report = Report::new();
        for (id, cause) in assembly.out_of_bounds {
            report.entry(id).or_default().error = Some(cause);
        }
        for id in assembly.skipped {
            report.extend(self.report.get(&id).map(|last| (id, last.clone())));
        }

        let (mut pending, mut unwritable) = (Vec::new(), Vec::new());
        for mut admitted in assembly.networks {
            without_unplaced(&mut admitted, &topology);
            let (id, mtu) = (admitted.network.id.clone(), tunnel_mtu(&admitted.network, &topology));
            match self.revoke(&admitted, &topology).await {
                Ok((device, is_new, state, diff)) => {
                    let bound = BoundNetwork { device, mtu, admitted };
                    pending.push(Pending { bound, is_new, state, diff });
                }
                Err(error) => {
                    report.insert(id.clone(), self.failed(&id, &error));
                    let link = topology.link_named(&device_name(&id)).filter(|link| link.is_ours());
                    let bound = link.map(|link| BoundNetwork { device: link.index, mtu, admitted });
                    unwritable.extend(bound.map(|bound| self.without_new_peers(bound)));
                }
            }
        }

        // Devices that were just created or claimed must be in the topology, to get their programs.
        let is_unknown = |network: &Pending| {
            topology.link(network.bound.device).is_none_or(|link| !link.is_ours())
        };
        if pending.iter().any(is_unknown) {
            topology = Topology::read()?;
        }
        let networks: Vec<_> = pending.iter().map(|one| &one.bound).chain(&unwritable).collect();
        // One more try covers a pin or a device that was being removed during the first.
        let closed = self.closed(&topology);
        let mut enforced =
            self.datapath.apply(&self.handle, &topology, &networks, &closed, read_back).await;
        let has_failure =
            |bound: &&BoundNetwork| self.datapath.failure_on(bound.device, &topology).is_some();
        if enforced.is_err() || read_back && networks.iter().any(has_failure) {
            enforced = self.datapath.apply(&self.handle, &topology, &networks, &closed, true).await;
        }
        let closed = self.closed_destinations(closed, &networks);
        self.apply_cluster_routes(&topology, &closed.tunnels).await;
        self.served = networks.iter().filter_map(|bound| served_device(bound, &topology)).collect();
        let (mut stopped, mut routed) = (BTreeMap::new(), Vec::new());
        for bound @ BoundNetwork { admitted, device, .. } in networks {
            let general = enforced.as_ref().err().map(|error| format!("{error:#}"));
            if let Some(cause) = general.or_else(|| self.datapath.failure_on(*device, &topology)) {
                stopped.insert(admitted.network.id.clone(), self.stop(*device, &cause).await);
            } else {
                routed.extend(bound.routed_prefixes().map(|prefix| (*device, prefix)));
            }
        }

        let mut blocked = enforced.unwrap_or_default();
        for network in pending {
            let Network { id, settings, .. } = &network.bound.admitted.network;
            let (id, if_new) = (id.clone(), network.is_new.then(|| settings.clone()));
            let device = network.bound.device;
            if !stopped.contains_key(&id) {
                let blocked = blocked.remove(&device).unwrap_or_default();
                let granted = self.grant(network, &topology, blocked).await;
                report.insert(id.clone(), granted.unwrap_or_else(|error| self.failed(&id, &error)));
            }
            if let (false, Some(settings)) = (self.bound.contains_key(&id), if_new) {
                routed.retain(|(other, _)| *other != device);
                self.devices.remove(&id).await?;
                self.abandoned.insert(id.clone(), settings);
                report.entry(id).or_default().implementation = None;
            }
        }
        report.extend(stopped);
        self.apply_floating(&topology, &mut report).await;
        self.apply_sites(&closed, &mut report).await;
        // A network whose pass has failed goes on serving, so it keeps these routes too.
        if let Err(error) = return_routes::apply(&self.handle, &topology, &routed).await {
            report
                .values_mut()
                .for_each(|network| _ = network.warning.get_or_insert(format!("{error:#}")));
        }
        deleted.map(|_| report)
    }

    /// The first half of a network's pass: finds or creates its device, and takes access away.
    /// Returns the device's index, whether it is new, and what is left for [`Self::grant`].
    async fn revoke(
        &mut self,
        admitted: &Admitted,
        topology: &Topology,
    ) -> Result<(u32, bool, DeviceState, DeviceDiff)> {
        let network = &admitted.network;
        if let (Some(conflict), []) = (&admitted.pool_conflict, &network.settings.pools[..]) {
            bail!("{conflict}");
        }
        let (device, is_new) = self.devices.ensure(network, topology).await?;
        let (state, diff) = device.plan(network).await?;
        device.revoke(&diff).await?;
        Ok((device.index, is_new, state, diff))
    }

    /// A device that cannot be written may still have revoked keys, so the maps alone must shut them
    /// out. They know a sender only by its address, so none may pass to a new key.
    fn without_new_peers(&mut self, mut bound: BoundNetwork) -> BoundNetwork {
        let (mut peers, maps) =
            (std::mem::take(&mut bound.admitted.network.peers), self.datapath.peer_maps());
        peers.retain(|_, entry| entry.as_ref().is_ok_and(|member| maps.has(&bound, member)));
        bound.admitted.network.peers = peers;
        bound
    }

    fn closed(&self, topology: &Topology) -> Closed {
        let Options { closed_ranges: listed, close_nodes, .. } = &self.options;
        let mut closed = listed.clone();
        if *close_nodes {
            let nodes = self.inputs.iter().flat_map(|inputs| inputs.cluster.node_addresses());
            closed.extend(nodes.map(IpNetwork::from));
            closed.extend(local_prefixes::of(topology));
        }
        // Any node may become a gateway, so the failover port is closed on all.
        let mut gateways = Vec::new();
        if self.options.cluster.as_ref().is_some_and(|cluster| cluster.failover_port != 0) {
            gateways.extend(self.inputs.iter().flat_map(|inputs| inputs.cluster.node_addresses()));
            gateways.extend(Family::ALL.into_iter().filter_map(|one| topology.main_address(one)));
        }
        Closed { ranges: closed, gateways }
    }

    /// Sets down a device whose policy may not be in force. The next pass that succeeds brings it up.
    /// The report names no implementation, so clients are sent to another gateway.
    async fn stop(&self, device: u32, cause: &str) -> NetworkReport {
        let error = match links::set_down(&self.handle, device).await {
            Ok(()) => format!("{cause}; peers' traffic is stopped until policy can be enforced"),
            Err(error) => format!("{cause}; peers' traffic could not be stopped: {error:#}"),
        };
        NetworkReport { error: Some(error), ..NetworkReport::default() }
    }

    /// The second half of a network's pass, once the maps are written: gives access, and configures
    /// the link. `blocked` holds the peers that the maps had no room for.
    async fn grant(
        &mut self,
        pending: Pending,
        topology: &Topology,
        blocked: BTreeMap<String, String>,
    ) -> Result<NetworkReport> {
        let Pending { mut bound, state, diff, .. } = pending;
        let lacks_ipv6 = without_disabled_ipv6(&mut bound.admitted)?;
        let Admitted { network, refused, pool_conflict, floating_conflict, .. } = &bound.admitted;
        let device = self
            .devices
            .get_mut(&network.id)
            .context("the device was deleted while it was being set up")?;
        let link = topology
            .link(device.index)
            .context("the device was deleted while it was being set up")?;
        let absent =
            network.members().filter(|member| !state.peers.contains_key(&member.public_key));
        let absent = absent.map(|member| (member.name.clone(), NO_PRESHARED_KEY.to_owned()));
        let report = NetworkReport {
            implementation: Some(device.implementation()),
            error: pool_conflict.clone().or(floating_conflict.clone()),
            can_float: floating_conflict.as_ref().map(|_| false),
            warning: self.firewall.warning(&network.settings.pools).or(lacks_ipv6),
            warns_of_sites: false,
            peers: state.peers.len(),
            refused: refused.clone().into_iter().chain(absent).chain(blocked).collect(),
        };

        device.grant(&diff, state).await?;
        links::configure(&self.handle, topology, link, &bound.admitted, bound.mtu).await?;
        bound.admitted.ranges.iter().try_for_each(|pool| forwarding::enable(pool.family()))?;
        log_diff(&network.id, &diff);
        self.bound.insert(network.id.clone(), bound);
        Ok(report)
    }

    /// The report for a network whose pass failed. An existing device keeps serving, so the report
    /// still names its implementation: without that, clients would be sent to another gateway.
    fn failed(&self, id: &ObjectId, error: &Error) -> NetworkReport {
        let last = self.report.get(id).cloned().unwrap_or_default();
        let implementation = self.devices.get(id).map(|device| device.implementation());
        NetworkReport { implementation, error: Some(format!("{error:#}")), ..last }
    }
}

/// On a node without IPv6, takes that family's pool and routes out, and returns a warning.
fn without_disabled_ipv6(admitted: &mut Admitted) -> Result<Option<String>> {
    let has_pool = admitted.network.settings.pool(Family::V6).is_some();
    let needs_ipv6 = has_pool || admitted.routes.iter().any(IpNetwork::is_ipv6);
    if !needs_ipv6 || forwarding::has_ipv6(&device_name(&admitted.network.id)) {
        return Ok(None);
    }
    admitted.ranges.retain(|range| range.family() == Family::V4);
    admitted.routes.retain(IpNetwork::is_ipv4);
    ensure!(!admitted.ranges.is_empty(), "{NO_IPV6}; set net.ipv6.conf.all.disable_ipv6 to 0");
    Ok(Some(format!("{NO_IPV6}, so only IPv4 is served")))
}
