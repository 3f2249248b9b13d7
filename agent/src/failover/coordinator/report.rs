//! Describes the failover's state.

use tokio::time::Instant;

use super::state::Coordinator;
use crate::failover::network::is_held;
use crate::failover::status::{FailoverStatus, Heartbeats, NetworkFailover, OtherGateway};

impl Coordinator {
    pub(super) fn status(&self, now: Instant) -> FailoverStatus {
        let gateways = &self.leases.gateways;
        let others = gateways.all().filter(|other| other.node != self.setup.node).map(|other| {
            let heartbeats = match self.members.all.get(&other.node).map(|member| member.liveness) {
                None => Heartbeats::Off,
                Some(liveness) if liveness.is_heard(now) => Heartbeats::Arriving,
                Some(liveness) if liveness.silence(now).is_none() && other.is_alive(now) => {
                    Heartbeats::Never
                }
                Some(_) => Heartbeats::Stopped,
            };
            let address = other.report.contact.as_ref().map(|contact| contact.address);
            OtherGateway { node: other.node.clone(), address, heartbeats }
        });
        let networks =
            self.networks.iter().zip(self.local.networks.values()).map(|((id, network), local)| {
                let (held, progress) = (
                    local.placed.iter().filter(|one| is_held(&self.addresses, one, now)),
                    network.progress(),
                );
                NetworkFailover {
                    name: id.clone(),
                    holder: network.election.term().map(|term| term.holder.clone()),
                    addresses: held.map(|placed| placed.address).collect(),
                    replicated: progress.is_complete,
                    handshakes: progress.handshakes,
                    error: network.error.clone().or(progress.error),
                }
            });
        let unlisted = (!gateways.has_listed()).then(|| "the agent cannot list Leases".to_owned());
        FailoverStatus {
            address: self.port.as_ref().ok().map(|port| port.address),
            error: self.port.as_ref().err().cloned().or(unlisted),
            has_raw_sockets: self.notices.is_some(),
            gateways: others.collect(),
            networks: networks.collect(),
            takeovers: self.takeovers,
            dropped: self.setup.directory.drops.by_reason(),
        }
    }
}
