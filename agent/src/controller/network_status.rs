//! What a network's status should say.

use wgnode_api::{NetworkRecord, Wireguard, WireguardStatus};
use wgnode_core::resolve::{Outcome, Verdict};

use super::gateways::{GatewayHealth, Gateways};
use crate::kube::conditions::{
    Conditions, DEGRADED, MANAGED, PROGRESSING, Phase, READY, STALLED, Standing,
};
use crate::kube::names::{self, GATEWAY_LABEL};
use crate::kube::report::{ServedNetwork, record_hash};

pub struct Facts<'a> {
    pub wireguard: &'a Wireguard,
    pub outcome: &'a Outcome<NetworkRecord>,
    /// Why the Service or a Secret could not be written.
    pub failure: Option<&'a str>,
    pub gateways: &'a Gateways,
    /// The gateway that clients are sent to.
    pub gateway: Option<&'a GatewayHealth>,
    /// It has a tunnel, and no pod of that is ready.
    pub lacks_tunnel: bool,
}

impl Facts<'_> {
    /// What the gateway says of the network, if that is about the present record.
    pub fn confirmation(&self) -> Option<&ServedNetwork> {
        let record = record_hash(self.outcome.record.as_ref()?);
        self.gateway?.network(&self.wireguard.id()).filter(|served| served.record == record)
    }

    pub fn status(&self) -> WireguardStatus {
        let Self { wireguard, outcome, gateway, .. } = self;
        let mut status = wireguard.status.clone();
        let mut standing = self.standing();
        outcome.warnings.iter().for_each(|warning| standing.message += &format!("; {warning}"));

        let blocked = self.confirmation().zip(*gateway).and_then(|(served, gateway)| {
            Some(format!("on {}, {}", gateway.node, served.warning.as_ref()?))
        });
        standing.message.extend(blocked.iter().flat_map(|blocked| ["; ", blocked]));

        let generation = wireguard.metadata.generation;
        let mut conditions = Conditions { list: &mut status.conditions, generation };
        conditions.summarise(&standing);
        conditions.set(
            PROGRESSING,
            standing.phase == Phase::Pending,
            standing.reason,
            &standing.message,
        );
        match (&outcome.degraded, standing.phase) {
            (Some(problem), _) => {
                conditions.set(DEGRADED, true, "KeyUnavailable", &problem.to_string())
            }
            (None, Phase::Error) => {
                conditions.set(DEGRADED, true, standing.reason, &standing.message)
            }
            (None, _) if let Some(blocked) = &blocked => {
                conditions.set(DEGRADED, true, "ForwardingBlocked", blocked)
            }
            (None, _) => conditions.set(DEGRADED, false, "AsExpected", "nothing is wrong"),
        }
        conditions.flag(MANAGED, None);

        if let Some(record) = &outcome.record {
            status.address.clone_from(&record.endpoint_host);
            status.port = record
                .tunnel_port
                .filter(|_| !record.dual_mode)
                .unwrap_or(record.endpoint_port)
                .to_string();
            status.dns.clone_from(&record.dns);
            status.unique_identifier.clone_from(&record.public_key);
        }
        let implementation =
            gateway.and_then(|gateway| gateway.network(&wireguard.id())?.implementation);
        let has_tunnel = outcome.record.as_ref().is_some_and(|record| record.tunnel_port.is_some());
        WireguardStatus {
            status: standing.phase.name().to_owned(),
            message: outcome.degraded.as_ref().map_or(standing.message, ToString::to_string),
            observed_generation: generation,
            tunnel: if has_tunnel { "wstunnel" } else { "disabled" }.to_owned(),
            gateway: gateway.map(|gateway| gateway.node.clone()).unwrap_or_default(),
            implementation: implementation.map(|found| found.to_string()).unwrap_or_default(),
            accepted: outcome.record.clone(),
            ..status
        }
    }

    fn standing(&self) -> Standing {
        let pending = |reason, message: &str| Standing::new(Phase::Pending, reason, message);
        match (&self.outcome.verdict, self.failure) {
            (Verdict::Refused(problem), _) if self.outcome.record.is_some() => {
                let message = format!("{problem}; the last valid settings stay in force");
                return Standing::new(Phase::Error, "Invalid", message);
            }
            (Verdict::Refused(problem), _) => {
                return Standing::new(Phase::Error, "Invalid", problem);
            }
            (_, Some(failure)) => return Standing::new(Phase::Error, "WriteRefused", failure),
            (Verdict::Accepted, None) => {}
            _ => return pending("WaitingForKey", "the server key is being made"),
        }
        let Some(gateway) = self.gateway else { return self.without_gateway() };
        let node = &gateway.node;
        match self.confirmation() {
            _ if !gateway.is_alive() => {
                pending("GatewaySilent", &format!("the agent on {node} has stopped reporting"))
            }
            None => {
                pending("WaitingForGateway", &format!("waiting for {node} to apply the settings"))
            }
            Some(ServedNetwork { error: Some(error), .. }) => {
                Standing::new(Phase::Error, "GatewayError", format!("on {node}: {error}"))
            }
            Some(_)
                if self
                    .outcome
                    .record
                    .as_ref()
                    .is_some_and(|record| record.endpoint_host.is_empty()) =>
            {
                pending(
                    "WaitingForAddress",
                    "the Service has no address yet; with no load balancer, set spec.address or use serviceType NodePort",
                )
            }
            Some(_) if self.lacks_tunnel => {
                let deployment = names::tunnel(&self.wireguard.id());
                pending("WaitingForTunnel", &format!("no pod of Deployment {deployment} is ready"))
            }
            Some(_) => Standing::new(Phase::Ready, "Programmed", format!("served by {node}")),
        }
    }

    fn without_gateway(&self) -> Standing {
        let id = self.wireguard.id();
        let alive = || self.gateways.all().filter(|gateway| gateway.is_alive());
        let failed = alive()
            .find_map(|gateway| Some((&gateway.node, gateway.network(&id)?.error.as_ref()?)));
        let label = format!("kubectl label node NODE {GATEWAY_LABEL}=true");
        let message = match failed {
            Some((node, error)) => {
                return Standing::new(Phase::Error, "GatewayError", format!("on {node}: {error}"));
            }
            None if alive().next().is_none() => {
                format!("there is no gateway; make a node one with: {label}")
            }
            None if self.wireguard.spec.node_selector.is_empty() => {
                "waiting for a gateway to serve it".to_owned()
            }
            None => format!(
                "no gateway that matches spec.nodeSelector serves it; add one with: {label}"
            ),
        };
        Standing::new(Phase::Pending, "NoGateway", message)
    }
}

/// The status of a network that wgnode leaves to wireguard-operator. The rest of it is theirs.
pub fn left_alone(wireguard: &Wireguard) -> WireguardStatus {
    let mut status = WireguardStatus { accepted: None, ..wireguard.status.clone() };
    let id = wireguard.id();
    let message = format!(
        "wireguard-operator's pod serves this network, and wgnode leaves it alone; \
         to take it over, run: wgnode migrate -n {} {}",
        id.namespace, id.name
    );
    let mut conditions =
        Conditions { list: &mut status.conditions, generation: wireguard.metadata.generation };
    // After a rollback, what we said of our gateway is no longer true.
    if wireguard.status.accepted.is_some() {
        [READY, PROGRESSING, DEGRADED, STALLED].iter().for_each(|kind| conditions.flag(kind, None));
        status.message.clone_from(&message);
        status.observed_generation = None;
    }
    conditions.set(MANAGED, false, "MigrationPending", &message);
    WireguardStatus { gateway: String::new(), implementation: String::new(), ..status }
}
