//! What the API server refuses by our CRDs, and what it must go on accepting.

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::wait;

use crate::site::*;

/// A kind, a spec with one mistake, and what the refusal says.
fn mistakes() -> Vec<(&'static str, Value, &'static str)> {
    let rules = json!([{"to": {"port": 70000}}]);
    vec![
        (NETWORK, json!({"mtu": "auto"}), "a_number_in_quotes"),
        (NETWORK, json!({"peerCIDR": "10.8.0.0"}), "an_IPv4_prefix"),
        (NETWORK, json!({"peerCIDRv6": "10.8.0.0/24"}), "an_IPv6_prefix"),
        (NETWORK, json!({"serviceType": "nodeport"}), "LoadBalancer|NodePort"),
        (NETWORK, json!({"port": 70000}), "less than or equal to 65535"),
        (NETWORK, json!({"externalPort": -1}), "greater than or equal to 0"),
        (NETWORK, json!({"agentListenPort": 70000}), "less than or equal to 65535"),
        (PEER, json!({"publicKey": "half a key"}), "a_WireGuard_key"),
        (PEER, json!({"address": "10.8.0.2/32"}), "an_IPv4_address_with_no_prefix"),
        (PEER, json!({"addressV6": "fd00::2/128"}), "an_IPv6_address_with_no_prefix"),
        (PEER, json!({"expiresAt": "2030-01-31"}), "an_RFC_3339_time"),
        (
            PEER,
            json!({"egressNetworkPolicies": [{"to": {"ip": "db.example.com"}}]}),
            "no_host_name",
        ),
        (PEER, json!({"persistentKeepalive": -1}), "greater than or equal to 0"),
        (PEER, json!({"egressNetworkPolicies": rules}), "less than or equal to 65535"),
    ]
}

fn add(objects: Objects, kind: &str, name: &str, spec: &Value) -> Result<Value> {
    match kind {
        PEER => objects.add_peer(name, spec.clone()),
        _ => objects.add_network(name, spec.clone()),
    }
}

#[test]
fn a_mistake_is_refused_when_it_is_applied_and_an_unset_field_is_none() -> Outcome {
    let site = Site::new()?;
    let objects = site.objects("default");
    for (kind, spec, cause) in mistakes() {
        let refusal = add(objects, kind, "wrong", &spec).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
    objects.add_network("vpn", json!({"mtu": "", "peerCIDR": "", "serviceType": "", "port": 0}))?;
    let key = format!("{}\n", key_pair()?.1);
    let spec = json!({"publicKey": key, "address": "", "expiresAt": "2030-01-31T17:00:00.5+01:00"});
    objects.add_peer("laptop", spec)?;

    let typo = "{apiVersion: vpn.wireguard-operator.io/v1alpha1, kind: WireguardPeer,
        metadata: {name: typo}, spec: {wireguardRef: vpn, AllowedIPs: 192.0.2.0/24}}";
    let refusal = site.plane().control.apply(&format!("---\n{typo}")).unwrap_err().to_string();
    assert!(refusal.contains("unknown field \"spec.AllowedIPs\""), "{refusal}");
    Ok(())
}

#[test]
fn a_stored_mistake_is_reported_alone_and_its_object_stays_writable() -> Outcome {
    let site = Site::new()?;
    let objects = site.objects("default");
    let set_schemas = |is_strict: bool| -> Result<()> {
        let shipped = site.wgnode("crds")?;
        // Under another name the API server ignores the rules, as if the old CRDs were installed.
        let rules = if is_strict { &[][..] } else { &["pattern", "minimum", "maximum"] };
        let crds = rules
            .iter()
            .fold(shipped, |crds, rule| crds.replace(&format!(" {rule}:"), &format!(" x-{rule}:")));
        let mut apply = site.plane().control.kubectl_command();
        wgnode_lab::process::run_with_input(
            apply.args(["replace", "--validate=false", "-f", "-"]),
            &crds,
        )?;
        [NETWORK, PEER].iter().try_for_each(|kind| {
            let spec = json!({"wireguardRef": "vpn", "persistentKeepalive": -1});
            let version = "vpn.wireguard-operator.io/v1alpha1";
            let probe = json!({"apiVersion": version, "kind": kind, "metadata": {"name": "x"}, "spec": spec});
            let path = format!("{}?dryRun=All", collection(kind, "default"));
            wait::until("the schema", PATIENCE, || {
                let (code, _) = objects.api.request("POST", &path, &probe)?;
                Ok((code == if is_strict { 422 } else { 201 }).then_some(()))
            })
        })
    };
    set_schemas(false)?;
    let stored: Vec<_> = (mistakes().into_iter().enumerate())
        .map(|(n, (kind, spec, _))| {
            add(objects, kind, &format!("m{n}"), &spec).map(|_| (kind, n, spec))
        })
        .collect();
    set_schemas(true)?;

    let _running = site.serve(json!({}))?;
    for found in stored {
        let (kind, n, spec) = found?;
        let (name, field) = (format!("m{n}"), spec.as_object().unwrap().keys().next().unwrap());
        objects.patch(kind, &name, json!({"metadata": {"labels": {"team": "a"}}}))?;
        objects.edit(kind, &name, json!({"dns": "192.0.2.53"}))?;
        let status = objects.until_reason(kind, &name, "Invalid")?["status"].take();
        assert!(text(&status["message"]).starts_with(&format!("spec.{field}")), "{status}");
    }
    site.connect("good", json!({}))?;
    Ok(())
}
