//! Policies on a real API server: their schema, and what holds with no controller, CRD or right.

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::{process, wait};

use crate::site::*;

const CRD: &str = "wireguardpolicies.vpn.wireguard-operator.io";

fn until_doctor(gateway: &Gateway, text: &str, says_it: bool) -> Result<()> {
    wait::until(text, PATIENCE, || {
        Ok((gateway.json("doctor")?.to_string().contains(text) == says_it).then_some(()))
    })
}

#[test]
fn the_schema_refuses_what_it_can_and_takes_the_example() -> Outcome {
    let site = Site::new()?;
    let objects = site.objects("default");
    let accept = |to: Value| json!([{"action": "Accept", "to": to}]);
    for (rules, cause) in [
        (json!([{"to": {"port": 80}}]), "action: Required value"),
        (json!([{"action": "Allow"}]), "Unsupported value"),
        (accept(json!({"ip": "db.example.com"})), "no_host_name"),
        (accept(json!({"ip": ""})), "at least 1 chars"),
        (accept(json!({"ip": "10.0.0.1", "peers": {}})), "must not validate"),
        (accept(json!({"service": {"namespace": "data"}})), "name: Required value"),
        (accept(json!({"port": 0})), "greater than or equal to 1"),
        (accept(json!({"endPort": 90})), "port: Required value"),
        (
            accept(json!({"peers": {"matchExpressions": [{"key": "a", "operator": "Is"}]}})),
            "Unsupported value",
        ),
    ] {
        let refusal = objects.add_policy("wrong", rules).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    let _running = (site.controller()?, site.gateway("one")?);
    site.plane()
        .control
        .apply(&format!("---\n{}", include_str!("../../deploy/examples/teams.yaml")))?;
    objects
        .until(POLICY, "everyone", |one| is_ready(one) && one["status"]["selectedPeers"] == 4)?;
    let table = site.kubectl("get wireguardpolicy everyone")?;
    assert!(
        table.split_whitespace().collect::<Vec<_>>().join(" ").contains("ready office 4 Enforced"),
        "{table}"
    );
    objects.config_with("wim-laptop", "10.8.0.0/24, 10.20.1.0/24")?;
    objects.until_all_ready(4)?;
    site.settle()?;
    Ok(())
}

#[test]
fn labels_and_policies_apply_with_no_controller_and_the_history_names_who_changed_them() -> Outcome
{
    let site = Site::new()?;
    let (objects, controller, mut gateway) = site.serve(json!({}))?;
    let client = site.connect("laptop", json!({}))?;
    let (selector, config) =
        (json!({"matchLabels": {"team": "guests"}}), objects.config("laptop")?);
    let rules = |ip: &str| json!([{"action": "Reject", "to": {"ip": ip}}]);
    objects.create(POLICY, "guests", json!({"spec": {"wireguardRef": "vpn", "peerSelector": selector, "rules": rules("10.0.0.1")}}))?;
    objects.until_reason(POLICY, "guests", "Enforced")?;
    controller.kill()?;

    objects.edit(POLICY, "guests", json!({"rules": rules(SERVER)}))?;
    assert!(client.pings(SERVER));
    // The API server notes the time of a write only to the second.
    std::thread::sleep(std::time::Duration::from_secs(1));
    site.kubectl("label wireguardpeer laptop team=guests --field-manager=ann")?;
    until_silent(&client, SERVER)?;
    let revoked = &gateway.json("history laptop --event revoked")?["records"][0];
    assert_eq!([&revoked["policy"], &revoked["actor"]], ["guests", "ann"]);

    // The status still has the first form. The gateway has seen the second, and keeps it.
    objects.edit(POLICY, "guests", json!({"rules": rules("10.0.0.300")}))?;
    until_doctor(&gateway, "is invalid", true)?;
    gateway.restart()?;
    client.configure(&config)?;
    until_pings(&client, "10.8.0.1")?;
    assert!(!client.pings(SERVER));
    objects.delete(POLICY, "guests")?;
    until_pings(&client, SERVER)?;
    Ok(())
}

/// Puts the CRDs, the roles and the safeguard back for the next test.
struct Reinstall<'a>(&'a Site);

impl Drop for Reinstall<'_> {
    fn drop(&mut self) {
        self.0.plane().control.install().unwrap();
    }
}

#[test]
fn a_crd_or_a_right_that_is_lost_keeps_the_last_policies_also_over_a_restart() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, mut gateway) = site.serve(json!({}))?;
    let (client, config) = (site.connect("laptop", json!({}))?, objects.config("laptop")?);
    objects.add_policy("closed", json!([{"action": "Reject"}]))?;
    objects.until_reason(POLICY, "closed", "Enforced")?;
    assert!(!client.pings(SERVER));
    let delete = || site.kubectl(&format!("delete crd {CRD}"));
    assert!(delete().unwrap_err().to_string().contains("wgnode keeps this definition"));

    let no_right =
        r#"[{"op":"replace","path":"/rules/0/resources","value":["wireguards","wireguardpeers"]}]"#;
    for cause in ["no right to list", "is not installed"] {
        let reinstall = Reinstall(&site);
        if cause == "no right to list" {
            site.kubectl(&format!("patch clusterrole wgnode-agent --type=json -p {no_right}"))?;
        } else {
            site.kubectl("delete validatingadmissionpolicybinding wgnode-keep-definitions")?;
            wait::until("the CRD's deletion", PATIENCE, || delete().map(Some))?;
        }
        until_doctor(&gateway, cause, true)?;
        let network = objects.until_condition(NETWORK, "vpn", "Degraded", true)?;
        assert!(text(&network["status"]["message"]).contains(cause), "{network}");
        assert!(!client.pings(SERVER));
        gateway.restart()?;
        client.configure(&config)?;
        until_pings(&client, "10.8.0.1")?;
        assert!(!client.pings(SERVER));
        if cause == "is not installed" {
            // With nothing to enforce, a missing CRD holds nothing up.
            objects.add_network(
                "other",
                json!({"externalAddress": "vpn.example.com", "peerCIDR": "10.9.0.0/24"}),
            )?;
            assert!(
                text(&objects.until_ready(NETWORK, "other")?["status"]["message"]).contains(cause)
            );
        }
        drop(reinstall);
        until_doctor(&gateway, cause, false)?;
        objects.until_condition(NETWORK, "vpn", "Degraded", false)?;
    }
    until_pings(&client, SERVER)?;
    Ok(())
}

#[test]
fn plan_shows_who_loses_what_in_the_cluster() -> Outcome {
    let site = Site::new()?;
    let (objects, _controller, _gateway) = site.serve(json!({}))?;
    objects.add_peer("laptop", json!({}))?;
    objects.until_ready(PEER, "laptop")?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(
        &file,
        wgnode_lab::manifest::policy(
            "api",
            "",
            "{action: Reject, to: {service: {name: kubernetes}}}",
        ),
    )?;
    let line = format!("plan --cluster -o json -f {}", file.path().display());
    let access = process::json(&mut site.wgnode_command(&line)?)?["access"].take();
    assert!(text(&access[0]["loses"][0]).ends_with("(Service default/kubernetes)"), "{access}");
    Ok(())
}
