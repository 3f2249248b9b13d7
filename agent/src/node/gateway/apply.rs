//! The order in which a node is programmed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Error, Result, anyhow, bail};
use ipnetwork::IpNetwork;
use jiff::Timestamp;
use wgnode_api::ObjectId;
use wgnode_core::assemble::{Admitted, Assembly, NodeFacts, assemble};
use wgnode_core::desired::{Network, device_name};
use wgnode_core::diff::{DeviceDiff, DeviceState};

use super::Gateway;
use crate::node::facts::node_facts;
use crate::node::topology::Topology;
use crate::node::{BoundNetwork, NetworkReport, Report, forwarding, links};

const UNKEYED: &str = "its preshared key has not reached this node";

/// A network between the two halves of its diff.
struct Pending {
    bound: BoundNetwork,
    is_new: bool,
    state: DeviceState,
    diff: DeviceDiff,
}

impl Gateway {
    /// Blocks its thread while it talks to WireGuard and BPF, so it belongs on the main task.
    ///
    /// Access is taken away first and given last, with the eBPF maps changed in between. So no peer
    /// is ever on a device without its policy, or under that of its address's last holder.
    pub async fn apply(&mut self) -> Result<()> {
        let Some(inputs) = &self.inputs else { return Ok(()) };
        self.bound.clear();
        let read_back = self.alarm.is_read_back_due();
        self.alarm.set(inputs.members().filter_map(|member| member.expires_at));
        if read_back {
            self.devices.forget();
            self.abandoned.clear();
            self.firewall.look(self.datapath.maps());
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

        let is_unknown = |network: &Pending| {
            topology.link(network.bound.device).is_none_or(|link| !link.is_ours())
        };
        if pending.iter().any(is_unknown) {
            topology = Topology::read(&self.handle).await?;
        }
        let networks_bound: Vec<_> = pending.iter().map(|network| &network.bound).collect();
        let closed_ranges = self.closed_ranges(&topology);
        let mut closed = self
            .datapath
            .apply(&self.handle, &topology, &networks_bound, &closed_ranges, read_back)
            .await;

        for network in pending {
            let Network { id, settings, .. } = &network.bound.admitted.network;
            let (id, if_new) = (id.clone(), network.is_new.then(|| settings.clone()));
            let result = match closed.as_mut().map(|closed| closed.remove(&network.bound.device)) {
                Ok(closed) => self.grant(network, &topology, closed.unwrap_or_default()).await,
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

    fn closed_ranges(&self, topology: &Topology) -> Vec<IpNetwork> {
        let own = topology.addresses.iter().flat_map(|address| match address.subnet {
            IpNetwork::V4(subnet) if subnet.prefix() < 31 => {
                vec![subnet.ip().into(), subnet.broadcast().into()]
            }
            subnet => vec![subnet.ip()],
        });
        let others = self.inputs.iter().flat_map(|inputs| inputs.cluster.node_addresses());
        let nodes = own.chain(others).filter(|_| self.options.close_nodes);
        nodes.map(IpNetwork::from).chain(self.options.closed_ranges.iter().copied()).collect()
    }

    async fn revoke(&mut self, admitted: Admitted, topology: &Topology) -> Result<Pending> {
        let network = &admitted.network;
        if let (Some(conflict), []) = (&admitted.pool_conflict, &network.settings.pools[..]) {
            bail!("{conflict}");
        }
        let (device, is_new) = self.devices.ensure(network, topology).await?;
        let (state, diff) = device.plan(network).await?;
        device.revoke(&diff).await?;
        let bound =
            BoundNetwork { device: device.index, mtu: links::mtu(network, topology), admitted };
        Ok(Pending { bound, is_new, state, diff })
    }

    async fn grant(
        &mut self,
        pending: Pending,
        topology: &Topology,
        closed: BTreeMap<String, String>,
    ) -> Result<NetworkReport> {
        let Pending { bound, state, diff, .. } = pending;
        let Admitted { network, refused, pool_conflict, .. } = &bound.admitted;
        let device = self.devices.get_mut(&network.id).context("the device has vanished")?;
        let link = topology.link(device.index).context("the device has vanished")?;
        let absent =
            network.members().filter(|member| !state.peers.contains_key(&member.public_key));
        let absent = absent.map(|member| (member.name.clone(), UNKEYED.to_owned()));
        let report = NetworkReport {
            implementation: Some(device.implementation()),
            error: pool_conflict.clone(),
            warning: self.firewall.warning(&network.settings.pools),
            peers: state.peers.len(),
            refused: refused.clone().into_iter().chain(absent).chain(closed).collect(),
        };

        device.grant(&diff, state).await?;
        links::configure(&self.handle, topology, link, &bound).await?;
        network.settings.pools.iter().try_for_each(|pool| forwarding::enable(pool.family()))?;
        log_diff(&network.id, &diff);
        self.bound.insert(network.id.clone(), bound);
        Ok(report)
    }

    /// A device that is there goes on serving, and clients must not be sent away from it.
    fn failed(&self, id: &ObjectId, error: &Error) -> NetworkReport {
        let last = self.report.get(id).cloned().unwrap_or_default();
        let implementation = self.devices.get(id).map(|device| device.implementation());
        NetworkReport { implementation, error: Some(format!("{error:#}")), ..last }
    }
}

pub(super) fn log_diff(network: &ObjectId, diff: &DeviceDiff) {
    if !diff.is_empty() {
        tracing::info!(%network, device = device_name(network), "{diff}");
    }
}

fn log_changes(before: &Report, after: &Report, untouched: &BTreeSet<ObjectId>) {
    let nothing = NetworkReport::default();
    for id in before.keys().filter(|id| !after.contains_key(id) && !untouched.contains(id)) {
        tracing::info!("Wireguard {id} is no longer served here");
    }
    for (id, now) in after {
        let then = before.get(id).unwrap_or(&nothing);
        if let Some(error) = now.error.as_ref().filter(|_| now.error != then.error) {
            tracing::error!("Wireguard {id}: {error}");
        }
        if let Some(warning) = now.warning.as_ref().filter(|_| now.warning != then.warning) {
            tracing::warn!("Wireguard {id}: {warning}");
        }
        for (peer, cause) in
            now.refused.iter().filter(|(peer, cause)| then.refused.get(*peer) != Some(cause))
        {
            tracing::error!("WireguardPeer {}: {cause}", id.sibling(peer));
        }
    }
}
