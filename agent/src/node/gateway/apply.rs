//! A full pass: programs every network, in an order that never gives a peer access that it should
//! not have.

use std::collections::BTreeMap;

use anyhow::{Context, Error, Result, anyhow, bail};
use jiff::Timestamp;
use wgnode_abi::Counter;
use wgnode_api::ObjectId;
use wgnode_core::assemble::{Admitted, Assembly, NodeFacts, assemble};
use wgnode_core::desired::Network;
use wgnode_core::diff::{DeviceDiff, DeviceState};

use super::closed_ranges::closed_ranges;
use super::log::{log_changes, log_diff};
use super::state::Gateway;
use crate::node::facts::node_facts;
use crate::node::model::{BoundNetwork, NetworkReport, Report};
use crate::node::mtu::tunnel_mtu;
use crate::node::options::Options;
use crate::node::topology::Topology;
use crate::node::{forwarding, links};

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
        let topology = Topology::read(&self.handle).await?;
        let alias_on = |device| self.datapath.maps().alias_on(device);
        let facts = node_facts(&topology, &self.options, alias_on);
        let facts = NodeFacts { failed: self.abandoned.clone(), ..facts };
        let assembly = assemble(inputs, &facts, Timestamp::now());

        let untouched = assembly.untouched.clone();
        let report = self.program(assembly, topology, read_back).await?;
        log_changes(&std::mem::replace(&mut self.report, report), &self.report, &untouched);
        Ok(())
    }

    async fn program(
        &mut self,
        assembly: Assembly,
        mut topology: Topology,
        read_back: bool,
    ) -> Result<Report> {
        if self.devices.keep_only(&assembly.wanted(), &topology).await? > 0 {
            topology = Topology::read(&self.handle).await?;
        }
        let mut report = Report::new();
        for (id, cause) in assembly.out_of_bounds {
            report.entry(id).or_default().error = Some(cause);
        }
        for id in assembly.skipped {
            report.extend(self.report.get(&id).map(|last| (id, last.clone())));
        }

        let mut pending = Vec::new();
        for admitted in assembly.networks {
            let id = admitted.network.id.clone();
            match self.revoke(admitted, &topology).await {
                Ok(network) => pending.push(network),
                Err(error) => _ = report.insert(id.clone(), self.failed(&id, &error)),
            }
        }

        // Devices that were just created or claimed must be in the topology, to get their programs.
        let is_unknown = |network: &Pending| {
            topology.link(network.bound.device).is_none_or(|link| !link.is_ours())
        };
        if pending.iter().any(is_unknown) {
            topology = Topology::read(&self.handle).await?;
        }
        let networks: Vec<_> = pending.iter().map(|network| &network.bound).collect();
        let Options { closed_ranges: listed, close_nodes, .. } = &self.options;
        let nodes = self.inputs.iter().flat_map(|inputs| inputs.cluster.node_addresses());
        let closed = closed_ranges(listed, *close_nodes, &topology, nodes);
        let mut blocked =
            self.datapath.apply(&self.handle, &topology, &networks, &closed, read_back).await;

        for network in pending {
            let Network { id, settings, .. } = &network.bound.admitted.network;
            let (id, if_new) = (id.clone(), network.is_new.then(|| settings.clone()));
            let result = match blocked.as_mut().map(|blocked| blocked.remove(&network.bound.device))
            {
                Ok(blocked) => self.grant(network, &topology, blocked.unwrap_or_default()).await,
                Err(error) => Err(anyhow!("{error:#}")),
            };
            if let (Err(_), Some(settings)) = (&result, if_new) {
                self.devices.remove(&id).await?;
                self.abandoned.insert(id.clone(), settings);
            }
            report.insert(id.clone(), result.unwrap_or_else(|error| self.failed(&id, &error)));
        }
        Ok(report)
    }

    /// The first half of a network's pass: finds or creates its device, and takes access away.
    async fn revoke(&mut self, admitted: Admitted, topology: &Topology) -> Result<Pending> {
        let network = &admitted.network;
        if let (Some(conflict), []) = (&admitted.pool_conflict, &network.settings.pools[..]) {
            bail!("{conflict}");
        }
        let (device, is_new) = self.devices.ensure(network, topology).await?;
        let (state, diff) = device.plan(network).await?;
        device.revoke(&diff).await?;
        let bound =
            BoundNetwork { device: device.index, mtu: tunnel_mtu(network, topology), admitted };
        Ok(Pending { bound, is_new, state, diff })
    }

    /// The second half of a network's pass, once the maps are written: gives access, and configures
    /// the link. `blocked` holds the peers that the maps had no room for.
    async fn grant(
        &mut self,
        pending: Pending,
        topology: &Topology,
        blocked: BTreeMap<String, String>,
    ) -> Result<NetworkReport> {
        let Pending { bound, state, diff, .. } = pending;
        let Admitted { network, refused, pool_conflict, .. } = &bound.admitted;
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
            error: pool_conflict.clone(),
            warning: self.firewall.warning(&network.settings.pools),
            peers: state.peers.len(),
            refused: refused.clone().into_iter().chain(absent).chain(blocked).collect(),
        };

        device.grant(&diff, state).await?;
        links::configure(&self.handle, topology, link, &bound.admitted, bound.mtu).await?;
        network.settings.pools.iter().try_for_each(|pool| forwarding::enable(pool.family()))?;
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
