//! The part of `doctor` that checks the cluster itself: its CRDs, and the settings that its CNI needs.

use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use serde_json::Value;

use super::lookup::Cluster;
use crate::inspect::Checks;
use crate::kube::client::{REQUEST_TIMEOUT, within};
use crate::kube::install::OUTDATED_CRD;

impl Cluster {
    /// What does not exist, or may not be read, is not judged.
    pub async fn check_platform(&self, checks: &mut Checks) {
        checks.about("the cluster".to_owned());
        let (cilium, felix) = tokio::join!(
            self.read(("", "v1", "ConfigMap"), Some("kube-system"), "cilium-config"),
            self.read(("crd.projectcalico.org", "v1", "FelixConfiguration"), None, "default"),
        );
        cilium.iter().for_each(|config| check_cilium(&config["data"], checks));
        felix.iter().for_each(|config| check_calico(&config["spec"], checks));
        for ours in wgnode_api::all_crds() {
            let name = text(&ours["metadata"]["name"]);
            let kind = ("apiextensions.k8s.io", "v1", "CustomResourceDefinition");
            if self
                .read(kind, None, name)
                .await
                .is_some_and(|found| lacks_fields(schema(&found), schema(&ours)))
            {
                let (cause, fix) = OUTDATED_CRD.split_once("; ").unwrap_or_default();
                checks.broken("crds", format!("{name} lacks fields: {cause}"), fix);
            }
        }
    }

    async fn read(
        &self,
        (group, version, kind): (&str, &str, &str),
        namespace: Option<&str>,
        name: &str,
    ) -> Option<Value> {
        let (client, resource) = (
            self.requests.0.clone(),
            ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind)),
        );
        let api: Api<DynamicObject> = match namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        Some(within(REQUEST_TIMEOUT, api.get(name)).await.ok()?.data)
    }
}

fn schema(crd: &Value) -> &Value {
    &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
}

/// Whether the API server would drop a field of `ours`.
fn lacks_fields(found: &Value, ours: &Value) -> bool {
    let mut fields = ours["properties"].as_object().into_iter().flatten();
    found.is_null() && !ours.is_null()
        || fields.any(|(name, field)| lacks_fields(&found["properties"][name], field))
        || !ours["items"].is_null() && lacks_fields(&found["items"], &ours["items"])
}

/// `settings` is the data of Cilium's ConfigMap.
fn check_cilium(settings: &Value, checks: &mut Checks) {
    let (devices, mtu) = (text(&settings["devices"]), text(&settings["mtu"]));
    let has_our_devices = devices.is_empty() || devices.contains("wgn");
    if has_our_devices && ["", "0"].contains(&mtu) {
        let cause =
            "Cilium takes the smallest MTU of its devices, so wgnode's would shrink every pod's";
        checks.warning("cni", cause, "set Cilium's Helm value MTU to that of the nodes' network");
    }
    if ["true", "strict"].contains(&text(&settings["kube-proxy-replacement"])) {
        if text(&settings["bpf-lb-external-clusterip"]) != "true" {
            let cause = "Cilium drops peers' packets to a ClusterIP, and so to the cluster's DNS";
            checks.broken("cni", cause, "set Cilium's Helm value bpf.lbExternalClusterIP to true");
        }
        if !has_our_devices {
            let cause = "Cilium's devices leave wgnode's out, so peers reach no Service";
            checks.broken("cni", cause, "add wgn+ to Cilium's Helm value devices");
        }
    }
    checks.otherwise_ok("cni", "Cilium has the settings that wgnode needs");
}

fn check_calico(felix: &Value, checks: &mut Checks) {
    if felix["bpfEnabled"] == true && !text(&felix["bpfL3IfacePattern"]).contains("wgn") {
        let cause = "Calico's eBPF mode leaves wgnode's devices out, so peers reach no Service";
        checks.broken("cni", cause, "add wgn.* to bpfL3IfacePattern in the FelixConfiguration");
    }
    checks.otherwise_ok("cni", "Calico has the settings that wgnode needs");
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn fixes(check: fn(&Value, &mut Checks), settings: Value) -> String {
        let mut checks = Checks::default();
        check(&settings, &mut checks);
        checks.findings.into_iter().filter_map(|finding| finding.fix).collect()
    }

    #[test]
    fn each_setting_that_a_cni_lacks_is_named() {
        let replaced = |external, devices| json!({"mtu": "1500", "kube-proxy-replacement": "true", "bpf-lb-external-clusterip": external, "devices": devices});
        assert!(fixes(check_cilium, json!({})).contains("MTU"));
        assert!(fixes(check_cilium, replaced("false", "")).contains("lbExternalClusterIP"));
        assert!(fixes(check_cilium, replaced("true", "eth+")).contains("wgn+"));
        assert!(fixes(check_calico, json!({"bpfEnabled": true})).contains("bpfL3IfacePattern"));
        assert_eq!(fixes(check_cilium, replaced("true", "eth+ wgn+")), "");
        assert_eq!(fixes(check_cilium, json!({"devices": "eth+"})), "");
        assert_eq!(
            fixes(check_calico, json!({"bpfEnabled": true, "bpfL3IfacePattern": "^wgn.*"})),
            ""
        );
    }

    #[test]
    fn a_crd_is_outdated_if_it_lacks_a_field_at_any_depth() {
        let [_, ours] = wgnode_api::crds();
        assert!(!lacks_fields(schema(&ours), schema(&ours)));
        let mut older = schema(&ours).clone();
        let rule = older.pointer_mut(
            "/properties/spec/properties/egressNetworkPolicies/items/properties/to/properties",
        );
        rule.unwrap().as_object_mut().unwrap().remove("service").unwrap();
        assert!(lacks_fields(&older, schema(&ours)) && !lacks_fields(schema(&ours), &older));
    }
}
