//! The part of `doctor` that checks the cluster's objects between a client and its gateway: the
//! resources' status, the Service and its EndpointSlices.

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::Api;
use kube::api::ListParams;
use wgnode_api::{ObjectId, Wireguard, WireguardPeer};

use super::lookup::Cluster;
use crate::inspect::Checks;
use crate::kube::client::list;
use crate::kube::conditions::{DEGRADED, MANAGED, holds};
use crate::kube::names;
use crate::kube::services::{selector, tunnel_port, udp_port};
use crate::kube::slices::SERVICE_NAME;

struct NetworkFacts {
    wireguard: Wireguard,
    service: Option<Service>,
    /// Every slice of the Service, whoever manages it.
    slices: Vec<EndpointSlice>,
}

impl Cluster {
    /// Checks the peer's network; without a peer, every network in `namespace` or in the cluster.
    pub async fn check(
        &self,
        namespace: Option<&str>,
        peer: Option<&WireguardPeer>,
        checks: &mut Checks,
    ) -> Result<()> {
        let requests = &self.requests;
        let networks: Vec<Wireguard> = match (peer, namespace) {
            (Some(peer), _) => requests.get(&peer.network()).await?.into_iter().collect(),
            (None, Some(namespace)) => requests.list(namespace).await?,
            (None, None) => list(Api::all(requests.0.clone()), ListParams::default()).await?,
        };
        let controller_fix = format!(
            "see that the controller runs: kubectl -n {} logs deployment/wgnode-controller",
            names::install_namespace()
        );
        if let Some(peer) = peer {
            check_peer(peer, &controller_fix, checks);
        }
        for wireguard in networks {
            check_network(&self.network_facts(wireguard).await?, &controller_fix, checks);
        }
        Ok(())
    }

    async fn network_facts(&self, wireguard: Wireguard) -> Result<NetworkFacts> {
        let id = names::service(&wireguard.id());
        let mut facts = NetworkFacts { wireguard, service: None, slices: Vec::new() };
        if facts.wireguard.status.accepted.is_some() {
            facts.service = self.requests.get(&id).await?;
        }
        if facts.service.is_some() {
            let of_service = ListParams::default().labels(&format!("{SERVICE_NAME}={}", id.name));
            facts.slices = list(self.requests.api(&id.namespace), of_service).await?;
        }
        Ok(facts)
    }
}

/// Reports a peer that is still waiting. Its gateway reports one that is refused, disabled or expired.
fn check_peer(peer: &WireguardPeer, controller_fix: &str, checks: &mut Checks) {
    let fix = match peer.status.status.as_str() {
        "" => controller_fix,
        "pending" => "provide what it waits for",
        _ => return,
    };
    let cause = format!("it is not ready: {}", peer.status.message);
    checks.about(format!("WireguardPeer {}", peer.id())).broken("resource", cause, fix);
}

fn check_network(facts: &NetworkFacts, controller_fix: &str, checks: &mut Checks) {
    let NetworkFacts { wireguard, service, slices } = facts;
    check_status(wireguard, controller_fix, checks.about(format!("Wireguard {}", wireguard.id())));
    // A network that was never accepted needs no Service yet, and its status has the cause.
    if wireguard.status.accepted.is_none() {
        return;
    }
    let id = names::service(&wireguard.id());
    let Some(service) = service else {
        return checks.broken("service", format!("Service {id} does not exist"), controller_fix);
    };
    check_service(&id, service, checks);

    let endpoints = slices.iter().flat_map(|slice| slice.endpoints.iter().flatten());
    let nodes: Vec<&str> = endpoints.filter_map(|endpoint| endpoint.node_name.as_deref()).collect();
    let (gateway, leads_to) =
        (wireguard.status.gateway.as_str(), format!("Service {id} leads to {}", nodes.join(", ")));
    // Without a UDP port, the endpoints are the WebSocket tunnel's pods, which may run on any node.
    let must_name_gateway = udp_port(service).is_some();
    if nodes.is_empty() {
        let fix = if gateway.is_empty() { "give the network a gateway" } else { controller_fix };
        checks.broken("endpoints", format!("Service {id} has no endpoint"), fix);
    } else if must_name_gateway && !nodes.contains(&gateway) {
        let cause = format!("{leads_to}, and the gateway is {gateway}");
        checks.broken("endpoints", cause, controller_fix);
    } else {
        checks.otherwise_ok("service", leads_to);
    }
}

fn check_status(wireguard: &Wireguard, controller_fix: &str, checks: &mut Checks) {
    let status = &wireguard.status;
    let fix = "do what the message says; `kubectl describe wireguard` has its history";
    // Only a network that still belongs to wireguard-operator has the condition Managed.
    if let Some(unmanaged) = status.conditions.iter().find(|condition| condition.type_ == MANAGED) {
        checks.warning("resource", &unmanaged.message, fix);
    } else if status.observed_generation != wireguard.metadata.generation {
        checks.broken("controller", "the controller has not seen its latest spec", controller_fix);
    } else if status.status != "ready" {
        checks.broken("resource", format!("it is {}: {}", status.status, status.message), fix);
    } else if holds(&status.conditions, DEGRADED) {
        checks.warning("resource", &status.message, fix);
    } else {
        checks.ok("resource", &status.message);
    }
}

fn check_service(id: &ObjectId, service: &Service, checks: &mut Checks) {
    let ObjectId { namespace, name } = id;
    let patch = |change: &str| {
        format!(r#"kubectl -n {namespace} patch service {name} -p '{{"spec":{{{change}}}}}'"#)
    };
    if selector(service).is_some() {
        let cause = format!("Service {id} has a selector, so pods get some of its packets");
        checks.broken("service", cause, patch(r#""selector":null"#));
    }
    if udp_port(service).or(tunnel_port(service)).is_none() {
        let fix = "add the port wireguard, UDP 51820, to it";
        checks.broken("service", format!("Service {id} has no UDP port"), fix);
    }
    if is_local_node_port(service) {
        let cause = format!(
            "Service {id} has externalTrafficPolicy Local, so only the active gateway's node port \
             answers"
        );
        checks.warning("service", cause, patch(r#""externalTrafficPolicy":"Cluster""#));
    }
}

/// Whether the Service is a NodePort that answers only on the nodes that have an endpoint.
pub(super) fn is_local_node_port(service: &Service) -> bool {
    service.spec.as_ref().is_some_and(|spec| {
        spec.type_.as_deref() == Some("NodePort")
            && spec.external_traffic_policy.as_deref() == Some("Local")
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::admin::fixtures::{condition, object};
    use crate::inspect::fixtures::{assert_finds, assert_healthy};
    use crate::inspect::model::Finding;
    use crate::inspect::model::Level::{Broken, Warning};

    const CONTROLLER: &str = "see the controller";

    /// Checks a healthy network whose objects `change` has edited.
    fn findings(change: impl FnOnce(&mut Value)) -> Vec<Finding> {
        let mut all = json!({
            "status": {"status": "ready", "message": "why", "gateway": "one", "accepted": {}},
            "service": {"ports": [{"protocol": "UDP", "port": 51820}]},
            "endpoints": [{"addresses": ["192.0.2.1"], "nodeName": "one"}],
        });
        change(&mut all);
        let slice = json!({"addressType": "IPv4", "endpoints": all["endpoints"]});
        let service = Some(&all["service"]).filter(|spec| !spec.is_null());
        let facts = NetworkFacts {
            wireguard: object("default/vpn", json!({"status": all["status"]})),
            service: service.map(|spec| object("default/vpn-svc", json!({"spec": spec}))),
            slices: vec![object("default/vpn-svc-ipv4", slice)],
        };
        let mut checks = Checks::default();
        check_network(&facts, CONTROLLER, &mut checks);
        checks.findings
    }

    #[test]
    fn a_healthy_network_says_where_its_service_leads() {
        let found = findings(|_| {});
        assert_healthy(&found);
        assert_eq!(found[1].cause, "Service default/vpn-svc leads to one");
    }

    #[test]
    fn a_status_that_is_stale_or_not_ready_is_broken_and_a_degraded_one_is_a_warning() {
        let with = |field: &str, value| findings(|all| all["status"][field] = value);
        let stale = with("observedGeneration", json!(7));
        assert_finds(&stale, Broken, "controller", "latest spec", CONTROLLER);
        assert_finds(&with("status", json!("error")), Broken, "resource", "error: why", "describe");
        let degraded = |holds| with("conditions", json!([condition(DEGRADED, holds)]));
        assert_finds(&degraded(true), Warning, "resource", "why", "describe");
        assert_healthy(&degraded(false));
    }

    #[test]
    fn a_network_of_the_old_operator_gets_one_warning_and_no_check_of_its_service() {
        let found = findings(|all| {
            all["status"] =
                json!({"observedGeneration": 7, "conditions": [condition(MANAGED, false)]});
            all["service"] = Value::Null;
        });
        assert_finds(&found, Warning, "resource", "about Managed", "describe");
    }

    #[test]
    fn a_service_must_exist_have_a_port_and_have_no_selector() {
        let missing = findings(|all| all["service"] = Value::Null);
        assert_finds(&missing, Broken, "service", "does not exist", CONTROLLER);
        let tcp = findings(|all| all["service"]["ports"][0]["protocol"] = json!("TCP"));
        assert_finds(&tcp, Broken, "service", "no UDP port", "UDP 51820");
        let selects = findings(|all| all["service"]["selector"] = json!({"app": "web"}));
        let fix = r#"kubectl -n default patch service vpn-svc -p '{"spec":{"selector":null}}'"#;
        assert_finds(&selects, Broken, "service", "has a selector", fix);
    }

    #[test]
    fn a_local_traffic_policy_is_a_warning_only_on_a_node_port() {
        let local = |kind| {
            findings(|all| {
                all["service"]["type"] = json!(kind);
                all["service"]["externalTrafficPolicy"] = json!("Local");
            })
        };
        assert_finds(&local("NodePort"), Warning, "service", "Policy Local", "Cluster");
        assert_healthy(&local("LoadBalancer"));
    }

    #[test]
    fn a_service_without_endpoints_blames_the_controller_only_if_there_is_a_gateway() {
        for (gateway, fix) in [("one", CONTROLLER), ("", "give the network a gateway")] {
            let found = findings(|all| {
                all["endpoints"] = json!([]);
                all["status"]["gateway"] = json!(gateway);
            });
            assert_finds(&found, Broken, "endpoints", "has no endpoint", fix);
        }
    }

    #[test]
    fn endpoints_on_another_node_are_broken_unless_they_are_the_tunnels() {
        let found = findings(|all| all["status"]["gateway"] = json!("two"));
        assert_finds(&found, Broken, "endpoints", "to one, and the gateway is two", CONTROLLER);
        assert_healthy(&findings(|all| {
            all["status"]["gateway"] = json!("two");
            all["service"]["ports"] = json!([{"name": "tunnel", "protocol": "TCP", "port": 443}]);
        }));
    }

    #[test]
    fn only_a_peer_that_is_waiting_is_reported_from_the_cluster() {
        let with = |status| {
            let peer =
                object("default/ann", json!({"status": {"status": status, "message": "why"}}));
            let mut checks = Checks::default();
            check_peer(&peer, CONTROLLER, &mut checks);
            checks.findings
        };
        assert_finds(&with(""), Broken, "resource", "not ready", CONTROLLER);
        assert_finds(&with("pending"), Broken, "resource", "not ready: why", "what it waits for");
        assert!(["ready", "error", "disabled"].into_iter().flat_map(with).next().is_none());
    }
}
