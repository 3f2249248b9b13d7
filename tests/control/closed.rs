//! Doubt never opens, as far as that depends on what a real API server stores. `chaos` has the
//! revocations under faults.

use serde_json::json;
use wgnode_lab::manifest::network;
use wgnode_lab::process;

use crate::site::*;

#[test]
fn a_peer_that_is_made_again_gets_its_old_key_only_from_a_restored_secret() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    let lost = site.connect("laptop", json!({}))?;
    let (config, secret) = (objects.config("laptop")?, objects.get("Secret", "laptop-peer")?);
    objects.delete(PEER, "laptop")?;
    objects.add_peer("laptop", json!({}))?;
    objects.until_reason(PEER, "laptop", "WaitingForSecret")?;
    until_silent(&lost, SERVER)?;

    objects.delete("Secret", "laptop-peer")?;
    objects.until_ready(PEER, "laptop")?;
    assert_ne!(objects.config("laptop")?, config);

    objects.delete(PEER, "laptop")?;
    objects.delete("Secret", "laptop-peer")?;
    let metadata = json!({"ownerReferences": secret["metadata"]["ownerReferences"]});
    objects.create(
        "Secret",
        "laptop-peer",
        json!({"metadata": metadata, "data": secret["data"]}),
    )?;
    objects.add_peer("laptop", json!({}))?;
    objects.until_ready(PEER, "laptop")?;
    assert_eq!(objects.config("laptop")?, config);
    Ok(())
}

#[test]
fn a_refused_edit_lifts_no_rule_even_for_a_new_agent_and_a_valid_one_is_ready_once_applied()
-> Outcome {
    let site = Site::new()?;
    let (objects, _controller, mut gateway) = site.serve(json!({}))?;
    let (client, config) = (site.connect("laptop", json!({}))?, objects.config("laptop")?);
    objects.edit(NETWORK, "vpn", json!({"egressNetworkPolicies": [{"action": "Reject"}]}))?;
    objects.until_ready(NETWORK, "vpn")?;
    assert!(!client.pings(SERVER));

    objects.edit(NETWORK, "vpn", json!({"egressNetworkPolicies": null, "dns": "not a server"}))?;
    objects.until_reason(NETWORK, "vpn", "Invalid")?;
    gateway.restart()?;
    client.configure(&config)?;
    until_pings(&client, "10.8.0.1")?;
    assert!(!client.pings(SERVER));

    objects.edit(NETWORK, "vpn", json!({"dns": null}))?;
    objects.until_ready(NETWORK, "vpn")?;
    assert!(client.pings(SERVER));
    Ok(())
}

#[test]
fn plan_knows_other_namespaces_and_the_install_settings() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({"agentListenPort": 51900}))?;
    objects.until_ready(NETWORK, "vpn")?;
    let file = tempfile::NamedTempFile::new()?;
    for (namespace, spec, cause) in [
        ("other", "agentListenPort: 51901", None),
        ("other", "agentListenPort: 51900", Some("51900")),
        ("other", "peerCIDR: 10.31.5.0/24", Some("the Service range")),
        (INSTALL, "", Some("wgnode's own namespace")),
    ] {
        std::fs::write(&file, network("second", spec))?;
        let line = format!("plan --cluster -n {namespace} -o json -f {}", file.path().display());
        let errors = process::json(&mut site.wgnode_command(&line)?)?["errors"].take();
        assert!(
            cause.map_or(errors == json!([]), |cause| text(&errors[0]).contains(cause)),
            "{spec}: {errors}"
        );
    }
    Ok(())
}
