//! What someone could do with the portal's own credentials.

use std::io::ErrorKind;

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::client::key_pair;
use wgnode_lab::cluster::objects::{INSTALL, Objects, PATIENCE, PEER, text};
use wgnode_lab::cluster::{Api, lan_address};
use wgnode_lab::portal::{Deployment, NAMESPACE, install};
use wgnode_lab::{process, traffic, wait};

use crate::PORTS;

const ENROLLED_BY: &str = "vpn.wireguard-operator.io/enrolled-by";

#[test]
fn the_portals_account_reads_no_secret_and_writes_only_its_own_peers_and_fields() -> Result<()> {
    let cluster = install(PORTS)?;
    let (mut portal, plane) = (Deployment::start(&cluster, PORTS)?, &cluster.0);
    let api = Api::open(plane, &plane.kubeconfig_for(NAMESPACE, "wgnode-portal")?)?;
    let (objects, as_portal) = (portal.pair.objects, Objects { api: &api, namespace: "default" });
    for right in [
        "get secrets",
        "list secrets",
        "create pods/exec",
        "patch wireguards",
        "patch wireguardpolicies",
    ] {
        for namespace in ["default", INSTALL, NAMESPACE] {
            let line = format!(
                "auth can-i {right} -n {namespace} --as=system:serviceaccount:{NAMESPACE}:wgnode-portal"
            );
            assert_eq!(
                plane.kubectl_command().args(line.split(' ')).output()?.stdout,
                b"no\n",
                "{line}"
            );
        }
    }

    let (id, _) = portal.sign_in("developer")?.enrol("Laptop")?;
    let (own, key) = (id.trim_start_matches("default/"), key_pair()?.1);
    objects.patch(PEER, own, json!({"metadata": {"labels": {"quarantine": "yes"}}}))?;
    objects.add_peer("site", json!({}))?;
    process::run(&mut plane.wgnode("peer add tablet")?)?;
    let assert_denied = |result: Result<Value>, what: &Value| {
        let error = result.expect_err(&what.to_string()).to_string();
        assert!(error.contains("denied request: the portal may"), "{what}: {error}");
    };
    let (spec, metadata) = (|spec| json!({"spec": spec}), |metadata| json!({"metadata": metadata}));
    let (revoke, rekey) = (spec(json!({"disabled": true})), spec(json!({"publicKey": key})));
    let never = [
        spec(json!({"routes": ["10.0.0.0/8"]})),
        spec(json!({"address": "10.8.0.99"})),
        spec(json!({"endpoint": "192.0.2.9:53"})),
        spec(json!({"wireguardRef": "other"})),
        spec(json!({"privateKeyRef": {"secretKeyRef": {"name": "vpn", "key": "privateKey"}}})),
        spec(json!({"publicKey": null})),
        spec(json!({"expiresAt": null})),
        metadata(json!({"labels": {"team-finance": "true"}})),
        metadata(json!({"labels": {"team-engineering": "false"}})),
        metadata(json!({"labels": {ENROLLED_BY: "command"}})),
        metadata(json!({"annotations": {"vpn.wireguard-operator.io/group-labels": "quarantine"}})),
        metadata(json!({"annotations": {"vpn.wireguard-operator.io/provisional": "x"}})),
        metadata(json!({"finalizers": ["example.com/keep"]})),
    ];
    let valid = json!({"metadata": {"labels": {ENROLLED_BY: "portal"}}, "spec": {"wireguardRef": "vpn", "publicKey": key, "expiresAt": "2100-01-01T00:00:00Z"}});
    for change in &never {
        let mut new = valid.clone();
        json_patch::merge(&mut new, change);
        assert_denied(as_portal.create(PEER, "new", new), change);
        assert_denied(as_portal.patch(PEER, own, change.clone()), change);
    }
    as_portal.create(PEER, "new", valid)?;
    for (name, change) in [
        (own, &metadata(json!({"labels": {"quarantine": null}}))),
        (own, &metadata(json!({"annotations": {"vpn.wireguard-operator.io/subject": "admin"}}))),
        ("site", &revoke),
        ("site", &metadata(json!({"labels": {ENROLLED_BY: "portal"}}))),
        ("tablet", &rekey),
    ] {
        assert_denied(as_portal.patch(PEER, name, change.clone()), change);
    }
    ["site", "tablet"]
        .iter()
        .for_each(|name| assert_denied(as_portal.delete(PEER, name), &json!(name)));
    as_portal.patch(PEER, own, revoke)?;
    for change in
        [spec(json!({"disabled": null})), spec(json!({"expiresAt": "2100-01-01T00:00:00Z"})), rekey]
    {
        assert_denied(as_portal.patch(PEER, own, change.clone()), &change);
    }

    // An agent answers only the account that it is told of, and by default nobody.
    let admin = portal.sign_in("admin")?;
    let address = lan_address(portal.pair.gateways[0].last_octet);
    portal.pair.gateways[0].restart_with(&[
        &format!("--portal-address={address}:9590"),
        "--portal-account=default:other",
    ])?;
    portal.pair.gateways[1].restart_with(&[])?;
    wait::until("both gateways to refuse", PATIENCE, || {
        let gateways = admin.get("/api/admin/overview")?["gateways"].take();
        let errors = [0, 1].map(|index| text(&gateways[index]["error"]));
        anyhow::ensure!(
            errors == ["the token is not the portal's", "its agent does not answer the portal"],
            "{errors:?}"
        );
        Ok(Some(()))
    })?;
    let refusal =
        traffic::tcp(plane.netns(), (lan_address(portal.pair.gateways[1].last_octet), 9590))
            .unwrap_err();
    assert_eq!(refusal.downcast::<std::io::Error>()?.kind(), ErrorKind::ConnectionRefused);
    admin.enrol("Without live data")?;

    let exposed = "template deploy/chart --kube-version 1.34.0 -f deploy/examples/portal/values.yaml -s templates/portal.yaml";
    plane.apply(&plane.helm(exposed)?)?;
    assert_eq!(
        plane.get_json(&["-n", NAMESPACE, "ingress/wgnode-portal"])?["spec"]["rules"][0]["host"],
        "vpn.example.com"
    );
    let route =
        plane.helm(&format!("{exposed} --set portal.httpRoute.parentRefs[0].name=public"))?;
    assert!(
        route.contains("kind: HTTPRoute") && route.contains(r#"hostnames: ["vpn.example.com"]"#)
    );
    Ok(())
}
