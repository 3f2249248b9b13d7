//! What a network's status should say. `status.gateway` is the failover loop's to write.

use jiff::Timestamp;
use wgnode_api::{NetworkRecord, Wireguard, WireguardStatus};
use wgnode_core::floating::FloatingAddresses;
use wgnode_core::resolve::{Outcome, Verdict};
use wgnode_core::settings::NetworkSettings;

use crate::controller::failover::slices::SliceProgress;
use crate::controller::request::Target;
use crate::kube::clock::Now;
use crate::kube::conditions::{
    Conditions, DEGRADED, INVALID, MANAGED, PROGRESSING, Phase, READY, STALLED, Summary,
};
use crate::kube::gateways::{GatewayHealth, Gateways};
use crate::kube::names::{self, GATEWAY_LABEL};
use crate::kube::report::{Floating, ServedNetwork, generation, record_hash};

pub struct Facts<'a, 'g> {
    pub wireguard: &'a Wireguard,
    pub outcome: &'a Outcome<NetworkRecord>,
    /// Why the Service or a Secret could not be written.
    pub refusal: Option<&'a str>,
    pub failing: Option<&'a Target>,
    /// Why the controller cannot list policies.
    pub policy_error: Option<&'a str>,
    pub gateways: &'g Gateways,
    /// The gateway that `status.gateway` names, if it serves the network.
    pub gateway: Option<&'g GatewayHealth>,
    pub slices: SliceProgress,
    pub now: Now,
}

impl<'g> Facts<'_, 'g> {
    /// The gateways that clients are sent to: the named one, and with ActiveActive every live one.
    pub fn in_use(&self) -> impl Iterator<Item = &'g GatewayHealth> {
        let is_shared = self.outcome.record.as_ref().is_some_and(|record| record.active_active);
        let (network, named, now) = (self.wireguard.id(), self.gateway, self.now.instant);
        let others = self.gateways.serving(&network).filter(|other| {
            is_shared && named.is_some_and(|named| named.node != other.node) && other.is_alive(now)
        });
        named.into_iter().chain(others.collect::<Vec<_>>())
    }

    /// The gateway's report, once it has applied the present record and the Service leads there.
    pub fn confirmation(&self, gateway: &'g GatewayHealth) -> Option<&'g ServedNetwork> {
        let record = record_hash(self.outcome.record.as_ref().filter(|_| !self.slices.lacks_port)?);
        gateway.network(&self.wireguard.id()).filter(|served| served.record == record)
    }

    pub fn status(&self) -> WireguardStatus {
        let Self { wireguard, outcome, gateway, .. } = self;
        let mut status = wireguard.status.clone();
        let mut summary = self.summary();
        outcome.warnings.iter().for_each(|warning| summary.message += &format!("; {warning}"));

        let warning = self.in_use().find_map(|gateway| {
            let served = self.confirmation(gateway)?;
            let reason =
                if served.warns_of_sites { "SiteOrDNSFailed" } else { "ForwardingBlocked" };
            Some((reason, format!("on {}, {}", gateway.node, served.warning.as_ref()?)))
        });
        summary.message.extend(warning.iter().flat_map(|(_, cause)| ["; ", cause]));
        let unlisted = self.unlisted_policies();
        summary.message.extend(unlisted.iter().flat_map(|unlisted| ["; ", unlisted]));

        let generation = wireguard.metadata.generation;
        let mut conditions =
            Conditions { list: &mut status.conditions, generation, now: self.now.time };
        conditions.summarise(&summary);
        conditions.set(
            PROGRESSING,
            summary.phase == Phase::Pending,
            summary.reason,
            &summary.message,
        );
        match (&outcome.degraded, summary.phase) {
            (Some(problem), _) => {
                conditions.set(DEGRADED, true, "KeyUnavailable", &problem.to_string())
            }
            (None, Phase::Error) => {
                conditions.set(DEGRADED, true, summary.reason, &summary.message)
            }
            (None, _) if let Some((reason, cause)) = &warning => {
                conditions.set(DEGRADED, true, reason, cause)
            }
            (None, _) if let Some(cause) = unlisted.filter(|_| wireguard.status.policies > 0) => {
                conditions.set(DEGRADED, true, "PoliciesUnavailable", &cause)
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
            let settings = NetworkSettings::from_record(record).ok();
            let dns = settings.and_then(|settings| settings.client_dns());
            status.dns = dns.map_or(record.dns.clone(), |list| list.text);
            status.unique_identifier.clone_from(&record.public_key);
        }
        let implementation =
            gateway.and_then(|gateway| gateway.network(&wireguard.id())?.implementation);
        let has_tunnel = outcome.record.as_ref().is_some_and(|record| record.tunnel_port.is_some());
        WireguardStatus {
            status: summary.phase.name().to_owned(),
            message: outcome.degraded.as_ref().map_or(summary.message, ToString::to_string),
            observed_generation: generation,
            tunnel: if has_tunnel { "wstunnel" } else { "disabled" }.to_owned(),
            implementation: implementation.map(|found| found.to_string()).unwrap_or_default(),
            accepted: outcome.record.clone(),
            ..status
        }
    }

    fn unlisted_policies(&self) -> Option<String> {
        let of_gateway = self.in_use().find_map(|gateway| gateway.report.policy_error.as_deref());
        let cause = of_gateway.or(self.policy_error)?;
        Some(match self.wireguard.status.policies {
            0 => cause.to_owned(),
            _ => format!("{cause}, so the last policies stay in force"),
        })
    }

    fn summary(&self) -> Summary {
        let pending = |reason, message: &str| Summary::new(Phase::Pending, reason, message);
        match (&self.outcome.verdict, self.refusal) {
            (Verdict::Refused(problem), _) if self.outcome.record.is_some() => {
                let message = format!("{problem}; the last valid settings stay in force");
                return Summary::new(Phase::Error, INVALID, message);
            }
            (Verdict::Refused(problem), _) => {
                return Summary::new(Phase::Error, INVALID, problem);
            }
            (_, Some(refusal)) => return Summary::new(Phase::Error, "WriteRefused", refusal),
            (Verdict::Accepted, None) => {}
            _ => return pending("WaitingForKey", "the server key is being made"),
        }
        if let Some(Target { kind, id }) = self.failing {
            return pending("WriteFailing", &format!("cannot write {kind:?} {id}; trying again"));
        }
        let Some(gateway) = self.gateway else { return self.without_gateway() };
        if let Some(summary) = self.in_use().find_map(|gateway| self.unenforced_on(gateway)) {
            return summary;
        }
        if self.outcome.record.as_ref().is_some_and(|record| record.endpoint_host.is_empty()) {
            let message = "the Service has no address yet; with no load balancer, set spec.address \
                           or use serviceType NodePort";
            return pending("WaitingForAddress", message);
        }
        if self.slices.lacks_tunnel {
            let deployment = names::tunnel(&self.wireguard.id());
            return pending(
                "WaitingForTunnel",
                &format!("no pod of Deployment {deployment} is ready"),
            );
        }
        Summary::new(Phase::Ready, "Programmed", format!("served by {}", gateway.node))
    }

    /// Why the gateway cannot be said to enforce the network's present generation.
    fn unenforced_on(&self, gateway: &'g GatewayHealth) -> Option<Summary> {
        let node = &gateway.node;
        if !gateway.is_alive(self.now.instant) {
            let message = format!("the agent on {node} has stopped reporting");
            return Some(Summary::new(Phase::Pending, "GatewaySilent", message));
        }
        let present = generation(self.wireguard, self.wireguard.metadata.generation);
        let is_present = |served: &&ServedNetwork| {
            served.generation.as_ref().is_none_or(|applied| *applied == present)
        };
        let Some(served) = self.confirmation(gateway).filter(is_present) else {
            let floats = !FloatingAddresses::recorded(self.wireguard).is_empty();
            let message = match floats && !gateway.report.follows_leases {
                true => format!("the agent on {node} is too old for floating addresses"),
                false => format!("waiting for {node} to apply the settings"),
            };
            return Some(Summary::new(Phase::Pending, "WaitingForGateway", message));
        };
        if let Some(error) = &served.error {
            return Some(Summary::new(Phase::Error, "GatewayError", format!("on {node}: {error}")));
        }
        // A failover must not make a network unready for the moment until the next report.
        let was_ready = self.wireguard.status.status == Phase::Ready.name()
            && self.wireguard.status.observed_generation == self.wireguard.metadata.generation;
        (served.floating == Some(Floating::Able) && !was_ready).then(|| {
            let message = format!("waiting for {node} to take the floating addresses");
            Summary::new(Phase::Pending, "WaitingForGateway", message)
        })
    }

    fn without_gateway(&self) -> Summary {
        let id = self.wireguard.id();
        let alive = || self.gateways.all().filter(|gateway| gateway.is_alive(self.now.instant));
        let failed = alive()
            .find_map(|gateway| Some((&gateway.node, gateway.network(&id)?.error.as_ref()?)));
        let label = format!("kubectl label node NODE {GATEWAY_LABEL}=true");
        let message = match failed {
            Some((node, error)) => {
                return Summary::new(Phase::Error, "GatewayError", format!("on {node}: {error}"));
            }
            None if let Some(unfit) =
                alive().find(|one| self.gateways.would_not_enforce(one, &id)) =>
            {
                let cause = unfit.report.policy_error.as_deref().unwrap_or("it is too old");
                format!("the agent on {} cannot enforce its policy: {cause}", unfit.node)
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
        Summary::new(Phase::Pending, "NoGateway", message)
    }
}

/// The status of a network that wgnode leaves to wireguard-operator, whose own fields stay.
pub fn unmanaged(wireguard: &Wireguard, now: Timestamp) -> WireguardStatus {
    let mut status = WireguardStatus { accepted: None, ..wireguard.status.clone() };
    status.cluster_routes.clear();
    let id = wireguard.id();
    let message = format!(
        "wireguard-operator's pod serves this network, and wgnode leaves it alone; \
         to take it over, run: wgnode migrate -n {} {}",
        id.namespace, id.name
    );
    let mut conditions =
        Conditions { list: &mut status.conditions, generation: wireguard.metadata.generation, now };
    // After a rollback, the conditions that describe our gateway are no longer true.
    if wireguard.status.accepted.is_some() {
        [READY, PROGRESSING, DEGRADED, STALLED].iter().for_each(|kind| conditions.flag(kind, None));
        status.message.clone_from(&message);
        status.observed_generation = None;
    }
    conditions.set(MANAGED, false, "MigrationPending", &message);
    WireguardStatus { gateway: String::new(), implementation: String::new(), ..status }
}
