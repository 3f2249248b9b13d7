//! What people and their tools see.

use serde_json::json;
use wgnode_lab::wait;

use crate::site::*;

#[test]
fn status_follows_the_spec_in_conditions_columns_and_events() -> Outcome {
    let site = Site::new()?;
    let objects = site.objects("default");
    // Until a controller has looked, Flux must not take it for healthy.
    assert_eq!(objects.add_peer("laptop", json!({}))?["status"]["observedGeneration"], -1);
    let _running = site.serve(json!({}))?;
    objects.until_ready(PEER, "laptop")?;
    let network = objects.until_ready(NETWORK, "vpn")?;
    for (kind, status) in [("Ready", "True"), ("Progressing", "False"), ("Degraded", "False")] {
        let found = condition(&network, kind);
        assert_eq!((text(&found["status"]), &found["observedGeneration"]), (status, &json!(1)));
    }
    for (kind, columns) in [
        ("wireguards", ["ready", "172.30.0.3", "one"]),
        ("wireguardpeers", ["ready", "10.8.0.2", "Programmed"]),
    ] {
        let table = site.kubectl(&format!("get {kind}"))?;
        assert!(columns.iter().all(|cell| table.split_whitespace().any(|w| w == *cell)), "{table}");
    }

    let mut conditions = network["status"]["conditions"].clone();
    let mut theirs = conditions[0].clone();
    theirs["type"] = "Audited".into();
    conditions.as_array_mut().unwrap().push(theirs.clone());
    objects.patch(NETWORK, "vpn/status", json!({"status": {"conditions": conditions}}))?;
    objects.edit(NETWORK, "vpn", json!({"ipv6Only": true}))?;
    site.kubectl("wait --for=condition=Stalled wireguard/vpn")?;
    objects.edit(NETWORK, "vpn", json!({"ipv6Only": null}))?;
    let network = objects.until_ready(NETWORK, "vpn")?;
    assert!(condition(&network, "Stalled").is_null() && *condition(&network, "Audited") == theirs);

    let warnings = wait::until("the Event", PATIENCE, || {
        let mut events = objects.list("Event")?;
        events.retain(|event| event["type"] == "Warning");
        Ok((!events.is_empty()).then_some(events))
    })?;
    let [event] = &warnings[..] else { panic!("{warnings:?}") };
    assert!(event["reason"] == "Invalid" && event["series"].is_null(), "{event}");
    assert!(text(&event["message"]).contains("spec.ipv6Only: needs a pool"));
    assert_eq!(event["involvedObject"]["uid"], network["metadata"]["uid"]);
    Ok(())
}
