//! The troubleshooting commands, as far as they read the cluster. The cluster tier has the agents' pods.

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::manifest::{network, peer};
use wgnode_lab::{process, wait};

use crate::site::*;

/// The checks that are not ok. The `agent` check is left out, because no agent here has a pod.
fn failing(report: &Value) -> Vec<&str> {
    let findings = report["findings"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|finding| finding["level"] != "ok");
    findings.map(|finding| text(&finding["check"])).filter(|check| *check != "agent").collect()
}

fn until_found(expected: &[&str], doctor: impl Fn() -> Result<Value>) -> Result<()> {
    wait::until("the findings", PATIENCE, || {
        let report = doctor()?;
        anyhow::ensure!(failing(&report) == expected, "{report}");
        Ok(Some(()))
    })
}

#[test]
fn doctor_names_what_is_wrong_between_a_client_and_its_gateway() -> Outcome {
    let site = Site::new()?;
    let (objects, controller, gateway) = site.serve(json!({"dns": SERVER}))?;
    site.connect("laptop", json!({}))?;
    let doctor = || process::json(&mut site.wgnode_command("doctor -o json")?);
    until_found(&[], doctor)?;

    until_found(&[], || gateway.json("doctor --peer laptop"))?;
    objects.put_secret("laptop-peer", json!({"presharedKey": key_pair()?.0}))?;
    until_found(&["outdated"], || gateway.json("doctor --peer laptop"))?;

    objects.edit(NETWORK, "vpn", json!({"nodeSelector": {"name": "none"}}))?;
    until_found(&["resource", "endpoints"], doctor)?;
    objects.edit(NETWORK, "vpn", json!({"nodeSelector": null}))?;
    until_found(&[], doctor)?;

    controller.kill()?;
    objects.edit("Service", "vpn-svc", json!({"selector": {"app": "web"}}))?;
    until_found(&["service"], doctor)?;
    objects.edit(NETWORK, "vpn", json!({"mtu": "1300"}))?;
    Ok(until_found(&["controller", "service"], doctor)?)
}

#[test]
fn plan_lays_the_files_over_the_cluster_as_kubectl_apply_would() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, gateway) = site.serve(json!({}))?;
    for name in ["laptop", "phone"] {
        objects.add_peer(name, json!({}))?;
        objects.until_ready(PEER, name)?;
    }
    let file = tempfile::NamedTempFile::new()?;
    let plan = |text: String| {
        std::fs::write(&file, text)
            .map_err(Into::into)
            .and_then(|()| site.wgnode(&format!("plan -f {}", file.path().display())))
    };
    assert_eq!(
        plan(
            network("vpn", &format!("externalAddress: {}", gateway.address)) + &peer("laptop", "")
        )?,
        "no changes\n"
    );
    assert_eq!(plan(site.kubectl("get wireguards,wireguardpeers -o yaml")?)?, "no changes\n");
    assert_eq!(
        plan(peer("laptop", "expiresAt: '2040-01-01T00:00:00Z'") + &peer("tablet", ""))?,
        "~ WireguardPeer default/laptop\n    expiresAt: (none) -> 2040-01-01T00:00:00Z\n\
         + WireguardPeer default/tablet\n    addresses: 10.8.0.4\n    network: vpn\n2 changes\n"
    );
    assert!(plan(peer("tablet", "address: 10.8.0.3")).unwrap_err().to_string().contains("phone"));
    let over_the_node = plan(peer("site", &format!("routes: [{}/32]", gateway.address)));
    assert!(over_the_node.unwrap_err().to_string().contains("a node's address"));
    Ok(())
}
