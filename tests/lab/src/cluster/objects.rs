//! Reading and writing objects as an administrator.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::api::Api;
use crate::wait;

/// How long to wait for an object to reach a state.
pub const PATIENCE: Duration = Duration::from_secs(40);
/// The namespace in which wgnode is installed.
pub const INSTALL: &str = "wgnode-system";
/// The namespaces that tests may use.
pub const NAMESPACES: [&str; 3] = ["default", "other", "kube-system"];
pub const NETWORK: &str = "Wireguard";
pub const PEER: &str = "WireguardPeer";
pub const BLOCK: &str = "WireguardBlock";
pub const POLICY: &str = "WireguardPolicy";

const WGNODE_API_VERSION: &str = "vpn.wireguard-operator.io/v1alpha1";
/// The kinds that tests may use, each with its API version and its plural.
pub const KINDS: [(&str, &str, &str); 16] = [
    (BLOCK, WGNODE_API_VERSION, "wireguardblocks"),
    (POLICY, WGNODE_API_VERSION, "wireguardpolicies"),
    (PEER, WGNODE_API_VERSION, "wireguardpeers"),
    (NETWORK, WGNODE_API_VERSION, "wireguards"),
    ("Secret", "v1", "secrets"),
    ("Service", "v1", "services"),
    ("Endpoints", "v1", "endpoints"),
    ("ConfigMap", "v1", "configmaps"),
    ("Event", "v1", "events"),
    ("Node", "v1", "nodes"),
    ("ResourceQuota", "v1", "resourcequotas"),
    ("Deployment", "apps/v1", "deployments"),
    ("EndpointSlice", "discovery.k8s.io/v1", "endpointslices"),
    ("Lease", "coordination.k8s.io/v1", "leases"),
    ("PodDisruptionBudget", "policy/v1", "poddisruptionbudgets"),
    ("NetworkPolicy", "networking.k8s.io/v1", "networkpolicies"),
];

/// An unknown kind gives a path that the API server answers with 404.
fn version_and_plural(kind: &str) -> (&'static str, &'static str) {
    KINDS
        .iter()
        .find(|known| known.0 == kind)
        .map_or(("unknown", "unknown"), |(_, version, plural)| (version, plural))
}

pub fn collection(kind: &str, namespace: &str) -> String {
    match version_and_plural(kind) {
        (_, "nodes") => "/api/v1/nodes".to_owned(),
        ("v1", plural) => format!("/api/v1/namespaces/{namespace}/{plural}"),
        (version, plural) => format!("/apis/{version}/namespaces/{namespace}/{plural}"),
    }
}

/// The objects of one namespace.
#[derive(Clone, Copy)]
pub struct Objects<'a> {
    pub api: &'a Api,
    pub namespace: &'a str,
}

impl Objects<'_> {
    pub fn path(&self, kind: &str, name: &str) -> String {
        format!("{}/{name}", collection(kind, self.namespace))
    }

    pub fn create(&self, kind: &str, name: &str, object: Value) -> Result<Value> {
        self.create_as("lab", kind, name, object)
    }

    pub fn create_as(
        &self,
        manager: &str,
        kind: &str,
        name: &str,
        mut object: Value,
    ) -> Result<Value> {
        object["apiVersion"] = version_and_plural(kind).0.into();
        (object["kind"], object["metadata"]["name"]) = (kind.into(), name.into());
        let path = format!("{}?fieldManager={manager}", collection(kind, self.namespace));
        self.api.send("POST", &path, &object)
    }

    pub fn find(&self, kind: &str, name: &str) -> Result<Option<Value>> {
        match self.api.request("GET", &self.path(kind, name), &Value::Null)? {
            (200, object) => Ok(Some(object)),
            (404, _) => Ok(None),
            (_, refusal) => bail!("{refusal}"),
        }
    }

    pub fn get(&self, kind: &str, name: &str) -> Result<Value> {
        self.find(kind, name)?.with_context(|| format!("there is no {kind} {name}"))
    }

    pub fn list(&self, kind: &str) -> Result<Vec<Value>> {
        let mut list = self.api.send("GET", &collection(kind, self.namespace), &Value::Null)?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    /// Sends a merge patch. `name` may end in `/status`.
    pub fn patch(&self, kind: &str, name: &str, change: Value) -> Result<Value> {
        self.api.send("PATCH", &self.path(kind, name), &change)
    }

    pub fn edit(&self, kind: &str, name: &str, spec: Value) -> Result<Value> {
        self.patch(kind, name, json!({"spec": spec}))
    }

    pub fn delete(&self, kind: &str, name: &str) -> Result<Value> {
        self.api.send("DELETE", &self.path(kind, name), &Value::Null)
    }

    pub fn add_network(&self, name: &str, spec: Value) -> Result<Value> {
        self.create(NETWORK, name, json!({"spec": spec}))
    }

    /// Creates a peer. It joins the network `vpn`, unless the spec names another.
    pub fn add_peer(&self, name: &str, mut spec: Value) -> Result<Value> {
        if spec["wireguardRef"].is_null() {
            spec["wireguardRef"] = "vpn".into();
        }
        self.create(PEER, name, json!({"spec": spec}))
    }

    /// Creates a policy for every peer of the network `vpn`.
    pub fn add_policy(&self, name: &str, rules: Value) -> Result<Value> {
        self.create(POLICY, name, json!({"spec": {"wireguardRef": "vpn", "rules": rules}}))
    }

    /// Creates the Secret, or sets these entries in it.
    pub fn put_secret(&self, name: &str, entries: Value) -> Result<Value> {
        match self.find("Secret", name)? {
            Some(_) => self.patch("Secret", name, json!({"stringData": entries})),
            None => self.create("Secret", name, json!({"stringData": entries})),
        }
    }

    pub fn secret(&self, name: &str) -> Result<BTreeMap<String, String>> {
        Ok(entries(&self.get("Secret", name)?))
    }

    /// The peer's client config, from the Secret that its status names.
    pub fn config(&self, peer: &str) -> Result<String> {
        let status = self.get(PEER, peer)?["status"].take();
        let secret =
            status["configSecret"].as_str().with_context(|| format!("{peer}: {status}"))?;
        self.secret(secret)?.remove(peer).with_context(|| format!("{secret} lacks {peer}"))
    }

    pub fn config_with(&self, peer: &str, text: &str) -> Result<String> {
        wait::until(&format!("{text:?} in the config of {peer}"), PATIENCE, || {
            Ok(Some(self.config(peer)?).filter(|config| config.contains(text)))
        })
    }

    /// Waits until the object passes `test`, and returns it.
    pub fn until(&self, kind: &str, name: &str, test: impl Fn(&Value) -> bool) -> Result<Value> {
        wait::until(&format!("{kind} {name}"), PATIENCE, || {
            let object = self.get(kind, name)?;
            if test(&object) {
                return Ok(Some(object));
            }
            bail!("it has the spec {} and the status {}", object["spec"], object["status"])
        })
    }

    pub fn until_gone(&self, kind: &str, name: &str) -> Result<()> {
        wait::until(&format!("{kind} {name} to go"), PATIENCE, || {
            Ok(self.find(kind, name)?.is_none().then_some(()))
        })
    }

    /// Waits until `Ready` has this reason for the present spec.
    pub fn until_reason(&self, kind: &str, name: &str, reason: &str) -> Result<Value> {
        self.until(kind, name, |object| {
            object["status"]["observedGeneration"] == object["metadata"]["generation"]
                && condition(object, "Ready")["reason"] == reason
        })
    }

    /// Waits until the condition is `True` or, if `wanted` is false, until it is not.
    pub fn until_condition(
        &self,
        kind: &str,
        name: &str,
        condition: &str,
        wanted: bool,
    ) -> Result<Value> {
        self.until(kind, name, |object| holds(object, condition) == wanted)
    }

    /// Waits until there are `count` peers, all of them ready.
    pub fn until_all_ready(&self, count: usize) -> Result<Vec<Value>> {
        wait::until("every peer", PATIENCE * 5, || {
            let peers = self.list(PEER)?;
            let ready = peers.iter().filter(|peer| is_ready(peer)).count();
            // Poll less often while many are pending: a list of a thousand peers loads the API
            // server.
            std::thread::sleep(Duration::from_millis(2) * u32::try_from(count - ready)?);
            ensure!(ready == count, "{ready} of {count} are ready");
            Ok(Some(peers))
        })
    }

    pub fn until_ready(&self, kind: &str, name: &str) -> Result<Value> {
        self.until_reason(kind, name, "Programmed")
    }
}

/// The object's condition of this type, or null if it has none.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn is_ready(object: &Value) -> bool {
    holds(object, "Ready")
        && object["status"]["observedGeneration"] == object["metadata"]["generation"]
}

pub fn holds(object: &Value, kind: &str) -> bool {
    condition(object, kind)["status"] == "True"
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn entries(secret: &Value) -> BTreeMap<String, String> {
    let decode = |value| {
        String::from_utf8_lossy(&STANDARD.decode(text(value)).unwrap_or_default()).into_owned()
    };
    let data = secret["data"].as_object().into_iter().flatten();
    data.map(|(name, value)| (name.clone(), decode(value))).collect()
}
