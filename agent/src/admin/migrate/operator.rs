//! Checks that wireguard-operator is stopped. Its whole-object updates would erase wgnode's status
//! fields, and it would create the VPN pod's Deployment again.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::ListParams;
use wgnode_api::ObjectId;

use super::findings::Findings;
use crate::kube::client::{Requests, list};

const LEADER_LEASE: &str = "a6d3bffc.wireguard-operator.io";

/// The objects are from all namespaces.
pub struct Facts {
    deployments: Vec<Deployment>,
    /// The Leases that have the name of the operator's leader Lease.
    leases: Vec<Lease>,
    now: Timestamp,
}

pub async fn gather(requests: &Requests) -> Result<Facts> {
    let named = ListParams::default().fields(&format!("metadata.name={LEADER_LEASE}"));
    Ok(Facts {
        deployments: list(Api::all(requests.0.clone()), ListParams::default()).await?,
        leases: list(Api::all(requests.0.clone()), named).await?,
        now: Timestamp::now(),
    })
}

pub fn check(facts: &Facts, findings: &mut Findings) {
    if let Some(running) = facts.deployments.iter().find(|found| is_running_operator(found)) {
        let ObjectId { namespace, name } = ObjectId::of(&running.metadata);
        findings.refuse(format!(
            "wireguard-operator is running. Do not uninstall it, which deletes every key; its VPN \
             pods go on if you run: kubectl scale -n {namespace} deployment/{name} --replicas=0"
        ));
        return;
    }
    // A mirrored image may have any name, but the leader Lease always has the same one.
    if let Some(lease) = facts.leases.iter().find(|lease| is_held(lease, facts.now)) {
        findings.refuse(format!(
            "wireguard-operator is running, since it holds the Lease {}: scale its Deployment to \
             0, and wait for the Lease to run out",
            ObjectId::of(&lease.metadata)
        ));
    }
}

fn is_running_operator(deployment: &Deployment) -> bool {
    let spec = &deployment.spec;
    let pods = deployment.status.as_ref().and_then(|status| status.replicas).unwrap_or(0);
    let mut containers = spec.template.spec.iter().flat_map(|pod| &pod.containers);
    (spec.replicas != Some(0) || pods > 0)
        && containers.any(|container| {
            container.name == "manager"
                && container
                    .image
                    .as_ref()
                    .is_some_and(|image| image.contains("wireguard-operator"))
        })
}

fn is_held(lease: &Lease, now: Timestamp) -> bool {
    let Some(spec) = &lease.spec else { return false };
    let valid = i64::from(spec.lease_duration_seconds.unwrap_or(0));
    spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())
        && (spec.renew_time.as_ref())
            .is_some_and(|time| now.duration_since(time.0).as_secs() < valid)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::admin::fixtures::object;

    const IMAGE: &str = "example.com/wireguard-operator/manager:v2";

    fn findings(deployments: Vec<Deployment>, leases: Vec<Lease>) -> Findings {
        let (now, mut findings) = ("2030-01-01T00:00:15Z".parse().unwrap(), Findings::default());
        check(&Facts { deployments, leases, now }, &mut findings);
        findings
    }

    fn deployment(container: &str, image: &str, wanted: i32, pods: i32) -> Vec<Deployment> {
        let template = json!({"spec": {"containers": [{"name": container, "image": image}]}});
        let spec = json!({"replicas": wanted, "selector": {}, "template": template});
        vec![object("old/operator", json!({"spec": spec, "status": {"replicas": pods}}))]
    }

    /// Renewed 15 s ago.
    fn lease(holder: &str, seconds: i32) -> Vec<Lease> {
        let spec = json!({
            "holderIdentity": holder, "leaseDurationSeconds": seconds,
            "renewTime": "2030-01-01T00:00:00.000000Z",
        });
        vec![object("old/leader", json!({"spec": spec}))]
    }

    #[test]
    fn the_operator_is_an_obstacle_until_it_is_scaled_down_and_its_pod_is_gone() {
        for (wanted, pods) in [(1, 0), (0, 1)] {
            findings(deployment("manager", IMAGE, wanted, pods), lease("pod", 60))
                .assert(&["obstacle: *kubectl scale -n old deployment/operator --replicas=0"]);
        }
        findings(deployment("manager", IMAGE, 0, 0), vec![]).assert(&[]);
    }

    #[test]
    fn the_vpn_pod_and_other_operators_are_not_taken_for_it() {
        findings(deployment("agent", IMAGE, 1, 1), vec![]).assert(&[]);
        findings(deployment("manager", "example.com/other", 1, 1), vec![]).assert(&[]);
    }

    #[test]
    fn its_lease_is_an_obstacle_until_it_is_released_or_expires() {
        findings(vec![], lease("pod", 16)).assert(&["obstacle: *it holds the Lease old/leader"]);
        findings(vec![], lease("pod", 15)).assert(&[]);
        findings(vec![], lease("", 16)).assert(&[]);
    }
}
