//! The part of `doctor` that looks at the cluster: the way from a client to its gateway.

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::api::ListParams;
use wgnode_api::{Wireguard, WireguardPeer};

use super::lookup::Cluster;
use crate::inspect::Checks;
use crate::kube::client::list;
use crate::kube::conditions::{DEGRADED, MANAGED, holds};
use crate::kube::names;
use crate::kube::services::{selector, tunnel_port, udp_port};
use crate::kube::slices::SERVICE_NAME;

fn controller_fix() -> String {
    let namespace = names::install_namespace();
    format!(
        "see that the controller runs: kubectl -n {namespace} logs deployment/wgnode-controller"
    )
}

impl Cluster {
    /// Checks the peer's network, or else every network in `namespace`, or else in the cluster.
    pub async fn check(
        &self,
        namespace: Option<&str>,
        peer: Option<&WireguardPeer>,
        checks: &mut Checks,
    ) -> Result<()> {
        let networks: Vec<Wireguard> = match (peer, namespace) {
            (Some(peer), _) => self.0.get(&peer.network()).await?.into_iter().collect(),
            (None, Some(namespace)) => self.0.list(namespace).await?,
            (None, None) => list(Api::all(self.0.0.clone()), ListParams::default()).await?,
        };
        if let Some(peer) =
            peer.filter(|peer| matches!(peer.status.status.as_str(), "" | "pending"))
        {
            let cause = format!("it is not ready: {}", peer.status.message);
            let fix = if peer.status.status.is_empty() {
                controller_fix()
            } else {
                "provide what it waits for".to_owned()
            };
            checks.about(format!("WireguardPeer {}", peer.id())).broken("resource", cause, fix);
        }
        for network in &networks {
            let checks = checks.about(format!("Wireguard {}", network.id()));
            check_status(network, checks);
            if network.status.accepted.is_some() {
                self.check_service(network, checks).await?;
            }
        }
        Ok(())
    }

    async fn check_service(&self, network: &Wireguard, checks: &mut Checks) -> Result<()> {
        let id = names::service(&network.id());
        let Some(service) = self.0.get::<Service>(&id).await? else {
            checks.broken("service", format!("Service {id} does not exist"), controller_fix());
            return Ok(());
        };
        let patch = |change: &str| {
            format!(
                "kubectl -n {} patch service {} -p '{{\"spec\":{{{change}}}}}'",
                id.namespace, id.name
            )
        };
        let spec = service.spec.clone().unwrap_or_default();
        let before = checks.len();
        if selector(&service).is_some() {
            checks.broken(
                "service",
                format!("Service {id} has a selector, so pods get some of its packets"),
                patch(r#""selector":null"#),
            );
        }
        if udp_port(&service).or(tunnel_port(&service)).is_none() {
            checks.broken(
                "service",
                format!("Service {id} has no UDP port"),
                "add the port wireguard, UDP 51820, to it",
            );
        }
        if spec.type_.as_deref() == Some("NodePort")
            && spec.external_traffic_policy.as_deref() == Some("Local")
        {
            let cause = format!(
                "Service {id} has externalTrafficPolicy Local, so only the active gateway's node port answers"
            );
            checks.warning("service", cause, patch(r#""externalTrafficPolicy":"Cluster""#));
        }

        let of_service = ListParams::default().labels(&format!("{SERVICE_NAME}={}", id.name));
        let slices: Vec<EndpointSlice> = list(self.0.api(&id.namespace), of_service).await?;
        let endpoints = slices.iter().flat_map(|slice| slice.endpoints.iter().flatten());
        let nodes: Vec<&str> =
            endpoints.filter_map(|endpoint| endpoint.node_name.as_deref()).collect();
        let gateway = network.status.gateway.as_str();
        if nodes.is_empty() {
            let fix = if gateway.is_empty() {
                "give the network a gateway".to_owned()
            } else {
                controller_fix()
            };
            checks.broken("endpoints", format!("Service {id} has no endpoint"), fix);
        } else if udp_port(&service).is_some() && !nodes.contains(&gateway) {
            checks.broken(
                "endpoints",
                format!("Service {id} leads to {}, and the gateway is {gateway}", nodes.join(", ")),
                controller_fix(),
            );
        } else if checks.len() == before {
            checks.ok("service", format!("Service {id} leads to {}", nodes.join(", ")));
        }
        Ok(())
    }
}

fn check_status(network: &Wireguard, checks: &mut Checks) {
    let (status, fix) =
        (&network.status, "do what the message says; `kubectl describe wireguard` has its history");
    if let Some(unmanaged) = status.conditions.iter().find(|condition| condition.type_ == MANAGED) {
        checks.warning("resource", &unmanaged.message, fix);
    } else if status.observed_generation != network.metadata.generation {
        checks.broken(
            "controller",
            "the controller has not seen its latest spec",
            controller_fix(),
        );
    } else if status.status != "ready" {
        checks.broken("resource", format!("it is {}: {}", status.status, status.message), fix);
    } else if holds(&status.conditions, DEGRADED) {
        checks.warning("resource", &status.message, fix);
    } else {
        checks.ok("resource", &status.message);
    }
}
