//! What a migration looks at before it changes anything.

use jiff::Timestamp;

use super::*;

/// Runs a migration that must be refused with `cause` and must change nothing.
fn refused(site: &Site, cause: &str) -> Result<()> {
    let before = everything(site.objects("default"))?;
    let said = site.wgnode("migrate office --timeout 1").unwrap_err().to_string();
    ensure!(said.lines().any(|line| line.contains("obstacle: ") && line.contains(cause)), "{said}");
    ensure!(everything(site.objects("default"))? == before, "something was changed");
    Ok(())
}

#[test]
fn a_migration_that_would_cost_a_client_its_tunnel_is_refused() -> Outcome {
    let site = Site::new()?;
    let objects = office(&site)?.objects;
    let entries = |entries: Value| json!({"stringData": entries});
    let spec = |spec: Value| json!({"spec": spec});
    let rules = json!([{"action": "Accept", "to": {"ip": "db.example.com"}}]);
    let local = json!({"type": "NodePort", "externalTrafficPolicy": "Local"});
    for (kind, name, change, cause) in [
        (
            PEER,
            "ann",
            spec(json!({"egressNetworkPolicies": rules})),
            "host names are not supported",
        ),
        (
            "Secret",
            "office",
            entries(json!({"privateKey": key_pair()?.0})),
            "the key that clients know",
        ),
        (
            "Secret",
            "ann-peer",
            entries(json!({"privateKey": key_pair()?.0})),
            "no longer holds the key",
        ),
        (
            "Secret",
            "ann-peer",
            entries(json!({"presharedKey": key_pair()?.0})),
            "PresharedKey would change",
        ),
        ("Service", "office-svc", spec(local), "externalTrafficPolicy Local"),
    ] {
        let mut before = objects.get(kind, name)?;
        let changed = objects.patch(kind, name, change)?;
        refused(&site, cause)?;
        before["metadata"]["resourceVersion"] = changed["metadata"]["resourceVersion"].clone();
        objects.api.send("PUT", &objects.path(kind, name), &before)?;
    }

    let ports = json!([{"protocol": "UDP", "port": 51820}]);
    let side_door = spec(json!({"selector": {"instance": "office"}, "ports": ports}));
    objects.create("Service", "side-door", side_door)?;
    refused(&site, "Service default/side-door leads clients to the old pod")?;
    objects.delete("Service", "side-door")?;
    site.wgnode("migrate office --dry-run")?;
    Ok(())
}

#[test]
fn a_migration_is_refused_while_the_old_operator_runs() -> Outcome {
    let site = Site::new()?;
    let (mut spec, elsewhere) = (office(&site)?.deployment["spec"].take(), site.objects("other"));
    let manager = json!({"name": "manager", "image": "example.com/wireguard-operator/manager:v2"});
    spec["template"]["spec"]["containers"] = json!([manager]);
    elsewhere.create("Deployment", "operator", json!({"spec": spec}))?;
    refused(&site, "kubectl scale -n other deployment/operator --replicas=0")?;
    site.kubectl("scale -n other deployment/operator --replicas=0")?;

    let (lease, now) = ("a6d3bffc.wireguard-operator.io", format!("{:.6}", Timestamp::now()));
    let held = json!({"holderIdentity": "pod", "leaseDurationSeconds": 600, "renewTime": now});
    elsewhere.create("Lease", lease, json!({"spec": held}))?;
    refused(&site, "it holds the Lease other/")?;
    elsewhere.edit("Lease", lease, json!({"renewTime": "2025-01-01T00:00:00.000000Z"}))?;
    site.wgnode("migrate office --dry-run")?;
    Ok(())
}

#[test]
fn a_dry_run_warns_of_configs_that_differ_and_of_all_that_selects_the_old_pod() -> Outcome {
    let site = Site::new()?;
    let objects = office(&site)?.objects;
    let (pod, unrelated) =
        (json!({"matchLabels": {"app": "wireguard"}}), json!({"matchLabels": {"app": "web"}}));
    objects.edit(PEER, "bob", json!({"dns": "192.0.2.53"}))?;
    objects.edit(NETWORK, "office", json!({"serviceType": "NodePort"}))?;
    for kind in ["PodMonitor", "ServiceMonitor"] {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let crd = json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.monitoring.coreos.com")},
            "spec": {
                "group": "monitoring.coreos.com", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        });
        site.plane().control.apply(&crd.to_string())?;
        site.kubectl("wait --for=condition=Established crd --all")?;
        for (name, selector) in [("watch", &pod), ("unrelated", &unrelated)] {
            let spec =
                json!({"selector": selector, "namespaceSelector": {"matchNames": ["default"]}});
            let monitor = json!({"apiVersion": "monitoring.coreos.com/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
            let path = format!("/apis/monitoring.coreos.com/v1/namespaces/other/{plural}");
            objects.api.send("POST", &path, &monitor)?;
        }
    }
    for (kind, name, spec) in [
        ("PodDisruptionBudget", "keep", json!({"selector": pod})),
        ("PodDisruptionBudget", "unrelated", json!({"selector": unrelated})),
        ("NetworkPolicy", "fence", json!({"podSelector": pod})),
        (
            "NetworkPolicy",
            "door",
            json!({"podSelector": unrelated, "ingress": [{"from": [{"podSelector": pod}]}]}),
        ),
        ("Service", "stats", json!({"selector": pod["matchLabels"], "ports": [{"port": 9586}]})),
    ] {
        objects.create(kind, name, json!({"spec": spec}))?;
    }

    let said = site.wgnode("migrate office --dry-run");
    site.kubectl(
        "delete crd podmonitors.monitoring.coreos.com servicemonitors.monitoring.coreos.com",
    )?;
    let said = said?;
    let expected = [
        "the stored config will differ in DNS for bob",
        "Service default/office-svc is a LoadBalancer, but spec.serviceType means NodePort",
        "Service default/stats selects",
        "PodDisruptionBudget default/keep selects",
        "NetworkPolicy default/door admits",
        "NetworkPolicy default/fence applies",
        "PodMonitor other/watch scrapes",
        "ServiceMonitor other/watch scrapes",
    ];
    let warnings: Vec<_> = said.lines().filter_map(|line| line.strip_prefix("warning: ")).collect();
    assert_eq!(warnings.len(), expected.len(), "{said}");
    assert!(warnings.iter().zip(expected).all(|(line, start)| line.starts_with(start)), "{said}");
    Ok(())
}
