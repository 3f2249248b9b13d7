//! The checks before a migration. The unit tests in `agent/src/admin/migrate` cover what each one
//! concludes; this shows that each kind of object is read from the API server.

use jiff::Timestamp;

use super::*;

#[test]
fn a_migration_reads_every_kind_of_object_and_an_obstacle_stops_it_before_any_write() -> Outcome {
    let site = Site::new()?;
    let (Old { objects, mut deployment, .. }, elsewhere) = (office(&site)?, site.objects("other"));
    let pod = json!({"matchLabels": {"app": "wireguard"}});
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
        let spec = json!({"selector": pod, "namespaceSelector": {"matchNames": ["default"]}});
        let monitor = json!({
            "apiVersion": "monitoring.coreos.com/v1", "kind": kind,
            "metadata": {"name": "watch"}, "spec": spec,
        });
        let path = format!("/apis/monitoring.coreos.com/v1/namespaces/other/{plural}");
        objects.api.send("POST", &path, &monitor)?;
    }
    for (kind, name, spec) in [
        ("PodDisruptionBudget", "keep", json!({"selector": pod})),
        ("NetworkPolicy", "fence", json!({"podSelector": pod})),
        ("Service", "stats", json!({"selector": pod["matchLabels"], "ports": [{"port": 9586}]})),
    ] {
        objects.create(kind, name, json!({"spec": spec}))?;
    }
    objects.patch("Secret", "ann-peer", json!({"stringData": {"privateKey": key_pair()?.0}}))?;
    let now = format!("{:.6}", Timestamp::now());
    let held = json!({"holderIdentity": "pod", "leaseDurationSeconds": 600, "renewTime": now});
    elsewhere.create("Lease", "a6d3bffc.wireguard-operator.io", json!({"spec": held}))?;

    let before = everything(objects)?;
    let refusal = site.wgnode("migrate office --timeout 1");
    site.kubectl(
        "delete crd podmonitors.monitoring.coreos.com servicemonitors.monitoring.coreos.com",
    )?;
    assert_eq!(everything(objects)?, before);
    let said = refusal.unwrap_err().to_string();
    for expected in [
        "warning: the stored config will differ in PrivateKey for ann",
        "warning: Service default/stats selects",
        "warning: PodDisruptionBudget default/keep selects",
        "warning: NetworkPolicy default/fence applies",
        "warning: PodMonitor other/watch scrapes",
        "warning: ServiceMonitor other/watch scrapes",
        "obstacle: wireguard-operator is running, since it holds the Lease other/",
        "obstacle: WireguardPeer default/ann: its Secret no longer holds the key",
    ] {
        assert!(said.contains(expected), "{expected}: {said}");
    }

    let manager = json!({"name": "manager", "image": "example.com/wireguard-operator/manager:v2"});
    deployment["spec"]["template"]["spec"]["containers"] = json!([manager]);
    elsewhere.create("Deployment", "operator", json!({"spec": deployment["spec"]}))?;
    let said = site.wgnode("migrate office --dry-run").unwrap_err().to_string();
    assert!(said.contains("kubectl scale -n other deployment/operator --replicas=0"), "{said}");
    Ok(())
}
