//! An in-memory API server: conditional writes, the status subresource, and watches by label.

use std::collections::BTreeMap;

use kube::runtime::watcher::Event;
use serde_json::{Value, json};
use wgnode_api::ObjectId;

/// The kinds of which the controller watches only the objects that have our label.
const LABELLED: [&str; 3] = ["Service", "EndpointSlice", "Deployment"];

/// An `Err` is an HTTP status.
pub type Response = Result<Value, u16>;

#[derive(Default)]
pub struct Store {
    objects: BTreeMap<String, BTreeMap<ObjectId, Value>>,
    history: BTreeMap<String, Vec<Event<Value>>>,
    version: u64,
}

impl Store {
    pub fn get(&self, kind: &str, id: &ObjectId) -> Option<&Value> {
        self.objects.get(kind)?.get(id)
    }

    pub fn list(&self, kind: &str) -> impl Iterator<Item = (&ObjectId, &Value)> {
        self.objects.get(kind).into_iter().flatten()
    }

    /// The events with which a watch starts.
    pub fn listing(&self, kind: &str) -> Vec<Event<Value>> {
        let objects = self.list(kind).filter(|(_, object)| is_watched(kind, object));
        let listed = objects.map(|(_, object)| Event::InitApply(object.clone()));
        [Event::Init].into_iter().chain(listed).chain([Event::InitDone]).collect()
    }

    pub fn history(&self, kind: &str) -> &[Event<Value>] {
        self.history.get(kind).map_or(&[], Vec::as_slice)
    }

    pub fn create(&mut self, kind: &str, id: &ObjectId, body: &Value) -> Response {
        if self.get(kind, id).is_some() {
            return Err(409);
        }
        let created = jiff::Timestamp::from_second(self.version.try_into().unwrap()).unwrap();
        let mut object = json!({"metadata": {
            "namespace": id.namespace, "name": id.name, "uid": format!("uid-{}", self.version),
            "generation": 1, "creationTimestamp": created,
        }});
        if kind == "WireguardPeer" {
            // The CRD's default.
            object["status"] = json!({"observedGeneration": -1});
        }
        json_patch::merge(&mut object, body);
        Ok(self.save(kind, id, object))
    }

    pub fn patch(&mut self, kind: &str, id: &ObjectId, patch: &Value, is_status: bool) -> Response {
        let before = self.get(kind, id).ok_or(404_u16)?;
        let seen = &patch["metadata"]["resourceVersion"];
        if !seen.is_null() && *seen != before["metadata"]["resourceVersion"] {
            return Err(409);
        }
        let (mut object, mut patch) = (before.clone(), patch.clone());
        patch.as_object_mut().unwrap().retain(|field, _| (field == "status") == is_status);
        json_patch::merge(&mut object, &patch);
        if object == *before {
            return Ok(object);
        }
        if object["spec"] != before["spec"] {
            let generation = before["metadata"]["generation"].as_u64().unwrap();
            object["metadata"]["generation"] = json!(generation + 1);
        }
        Ok(self.save(kind, id, object))
    }

    pub fn delete(&mut self, kind: &str, id: &ObjectId) -> Option<Value> {
        let mut object = self.objects.get_mut(kind)?.remove(id)?;
        self.stamp(&mut object);
        if is_watched(kind, &object) {
            self.history.entry(kind.to_owned()).or_default().push(Event::Delete(object.clone()));
        }
        Some(object)
    }

    fn stamp(&mut self, object: &mut Value) {
        self.version += 1;
        object["metadata"]["resourceVersion"] = json!(self.version.to_string());
    }

    fn save(&mut self, kind: &str, id: &ObjectId, mut object: Value) -> Value {
        self.stamp(&mut object);
        if kind == "Service" {
            allocate(&mut object["spec"], self.version);
        }
        let all = self.objects.entry(kind.to_owned()).or_default();
        let before = all.insert(id.clone(), object.clone());
        let history = self.history.entry(kind.to_owned()).or_default();
        if is_watched(kind, &object) {
            history.push(Event::Apply(object.clone()));
        } else if before.is_some_and(|before| is_watched(kind, &before)) {
            history.push(Event::Delete(object.clone()));
        }
        object
    }
}

fn is_watched(kind: &str, object: &Value) -> bool {
    !LABELLED.contains(&kind) || object["metadata"]["labels"]["app"] == "wireguard"
}

/// Fills in what the API server gives a Service.
fn allocate(spec: &mut Value, seed: u64) {
    if spec["clusterIP"].is_null() {
        spec["clusterIP"] = json!(format!("10.96.{}.{}", seed / 256 % 256, seed % 256));
        spec["ipFamilies"] = json!(["IPv4"]);
    }
    let has_node_ports = spec["type"] == "NodePort" || spec["type"] == "LoadBalancer";
    for port in spec["ports"].as_array_mut().into_iter().flatten() {
        if has_node_ports && port["nodePort"].is_null() {
            port["nodePort"] = json!(31_000 + seed % 1000);
        }
    }
}
