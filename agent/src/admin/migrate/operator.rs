//! Whether wireguard-operator still runs. Its whole-object updates would erase our fields, and it
//! would make its Deployment again.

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

pub async fn check(requests: &Requests, findings: &mut Findings) -> Result<()> {
    let deployments = list(Api::all(requests.0.clone()), ListParams::default()).await?;
    if let Some(running) = deployments.iter().find(|found| is_running_operator(found)) {
        let ObjectId { namespace, name } = ObjectId::of(&running.metadata);
        findings.refuse(format!(
            "wireguard-operator is running. Do not uninstall it, which deletes every key; its VPN \
             pods go on if you run: kubectl scale -n {namespace} deployment/{name} --replicas=0"
        ));
        return Ok(());
    }
    // Its image may have any name in a mirror, but its Lease has only one.
    let named = ListParams::default().fields(&format!("metadata.name={LEADER_LEASE}"));
    let leases = list(Api::all(requests.0.clone()), named).await?;
    if let Some(lease) = leases.iter().find(|lease| is_held(lease)) {
        findings.refuse(format!(
            "wireguard-operator is running, since it holds the Lease {}: scale its Deployment to \
             0, and wait for the Lease to run out",
            ObjectId::of(&lease.metadata)
        ));
    }
    Ok(())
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

fn is_held(lease: &Lease) -> bool {
    let Some(spec) = &lease.spec else { return false };
    let valid = i64::from(spec.lease_duration_seconds.unwrap_or(0));
    spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())
        && (spec.renew_time.as_ref())
            .is_some_and(|time| Timestamp::now().duration_since(time.0).as_secs() < valid)
}
