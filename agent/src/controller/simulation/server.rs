//! Serves the controller's requests from the store, with faults, and checks every write.

use std::collections::BTreeMap;

use fastrand::Rng;
use k8s_openapi::ByteString;
use serde_json::{Value, json};
use wgnode_api::ObjectId;
use wgnode_core::keys::{GatewayKeys, PRIVATE_KEY, SecretKey};

use super::store::Store;
use crate::controller::request::{Answer, Failure, Kind, Request, Target, Verb};
use crate::kube::names::{self, DEFAULT_NAMESPACE, KEYS_ENTRY, MANAGER};

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Writes are answered with this HTTP status.
    Status(u16),
    /// No request is answered while the fault lasts.
    Hang,
    /// Writes succeed and change nothing, as with a CRD that lacks their fields.
    Ignore,
}

pub struct Server {
    pub store: Store,
    /// By the kind and a prefix of the name.
    pub faults: Vec<(Kind, &'static str, Fault)>,
    /// While true, requests fail and everything is delayed at random.
    pub is_chaotic: bool,
    pub rng: Rng,
    /// Each request that was served, as `Verb Kind name`.
    pub requests: Vec<String>,
    /// Each Event, as `name Reason: message`.
    pub events: Vec<String>,
}

impl Server {
    pub fn new(seed: u64) -> Self {
        let (faults, requests, events) = (Vec::new(), Vec::new(), Vec::new());
        let (store, rng) = (Store::default(), Rng::with_seed(seed));
        Self { store, faults, is_chaotic: false, rng, requests, events }
    }

    /// True once in `times` during chaos, and never otherwise.
    pub fn once_in(&mut self, times: u32) -> bool {
        self.is_chaotic && self.rng.u32(..times) == 0
    }

    pub fn new_key(&mut self) -> SecretKey {
        SecretKey::from_entropy(std::array::from_fn(|_| self.rng.u8(..)))
    }

    /// `None` if the request is not served yet.
    pub fn serve(&mut self, request: &Request) -> Option<Result<Answer, Failure>> {
        let Target { kind, id } = &request.target;
        let fault = (self.faults.iter())
            .find(|(faulty, prefix, _)| faulty == kind && id.name.starts_with(prefix))
            .map(|(.., fault)| *fault)
            .filter(|fault| *fault == Fault::Hang || request.verb != Verb::Get);
        if fault == Some(Fault::Hang) || self.once_in(2) {
            return None;
        }
        self.requests.push(format!("{:?} {kind:?} {}", request.verb, id.name));
        let failure = |code| Failure { code, message: format!("the API server says {code:?}") };
        let response = match fault {
            Some(Fault::Status(code)) => Err(code),
            Some(Fault::Ignore) => Ok(self.store.get(&format!("{kind:?}"), id).cloned()),
            _ if self.once_in(6) => Err([403, 409, 429, 500][self.rng.usize(..4)]),
            _ => self.apply(request),
        };
        Some(match response {
            // The request was applied, and its answer is lost.
            _ if self.once_in(10) => Err(failure(None)),
            Ok(Some(object)) => Ok(Answer::parse(*kind, object).unwrap()),
            Ok(None) => Ok(Answer::ABSENT),
            Err(code) => Err(failure(Some(code))),
        })
    }

    /// The entries of a Secret, or none if it does not exist.
    pub fn entries(&self, id: &ObjectId) -> BTreeMap<String, String> {
        let data = self.store.get("Secret", id).and_then(|secret| secret["data"].as_object());
        let text = |value: &Value| {
            String::from_utf8(serde_json::from_value::<ByteString>(value.clone()).unwrap().0)
        };
        data.into_iter()
            .flatten()
            .map(|(name, value)| (name.clone(), text(value).unwrap()))
            .collect()
    }

    fn apply(&mut self, request: &Request) -> Result<Option<Value>, u16> {
        let (kind, id) = (format!("{:?}", request.target.kind), &request.target.id);
        let before = self.store.get(&kind, id).cloned();
        let mut body = match request.adds_key {
            true => request.body_with_key(&self.new_key()),
            false => request.body.clone(),
        };
        // The API server notes who wrote each field. The controller reads that of this one only.
        if request.verb == Verb::Patch && body["spec"]["publicKey"].is_string() {
            let entry = json!({"manager": MANAGER, "fieldsV1": {"f:spec": {"f:publicKey": {}}}});
            body["metadata"]["managedFields"] = json!([entry]);
        }
        let after = match request.verb {
            Verb::Get => return Ok(before),
            Verb::Create => Some(self.store.create(&kind, id, &body)?),
            Verb::Patch => Some(self.store.patch(&kind, id, &body, false)?),
            Verb::PatchStatus => Some(self.store.patch(&kind, id, &body, true)?),
            Verb::Delete => self.store.delete(&kind, id).and(None),
        };
        self.check(&request.target, &before.unwrap_or_default(), after.as_ref());
        Ok(after)
    }

    /// The rules that must hold after each single write, since the controller may die after any.
    fn check(&self, Target { kind, id }: &Target, before: &Value, after: Option<&Value>) {
        let after = after.unwrap_or(&Value::Null);
        let new = |path: &str| {
            let text = after.pointer(path).and_then(Value::as_str);
            text.filter(|_| after.pointer(path) != before.pointer(path))
        };
        match kind {
            Kind::Secret if id.namespace != DEFAULT_NAMESPACE => {
                let key = &before["data"][PRIVATE_KEY];
                assert!(!after.is_null(), "Secret {id} was deleted");
                assert!(key.is_null() || *key == after["data"][PRIVATE_KEY], "{id} lost its key");
            }
            Kind::Wireguard if let Some(public_key) = new("/status/accepted/publicKey") => {
                let copy = ObjectId::new(DEFAULT_NAMESPACE, names::gateway_secret(id));
                let copy = self.entries(&copy).remove(KEYS_ENTRY).expect("gateways have no key");
                let copy: GatewayKeys = serde_json::from_str(&copy).unwrap();
                assert_eq!(copy.private_key.public_key().to_string(), public_key);
            }
            Kind::WireguardPeer if let Some(secret) = new("/status/configSecret") => {
                let has_config = self.entries(&id.sibling(secret)).contains_key(&id.name);
                assert!(has_config, "the status of {id} promises a config that is not stored");
            }
            _ => {}
        }
    }
}
