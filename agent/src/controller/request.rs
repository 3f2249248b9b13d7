//! A request to the API server and its answer, as data.

use anyhow::Result;
use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Endpoints, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::core::{ApiResource, PartialObjectMeta};
use serde_json::{Value, from_value, json};
use wgnode_api::{ObjectId, Wireguard, WireguardPeer, WireguardPolicy};
use wgnode_core::keys::{PRIVATE_KEY, PUBLIC_KEY, SecretKey};

use crate::kube::secrets::StoredSecret;

/// The kinds that the controller writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Wireguard,
    WireguardPeer,
    WireguardPolicy,
    Secret,
    Service,
    EndpointSlice,
    Endpoints,
    Deployment,
    Lease,
}

impl Kind {
    pub fn named(self, id: ObjectId) -> Target {
        Target { kind: self, id }
    }

    pub fn resource(self) -> ApiResource {
        match self {
            Self::Wireguard => ApiResource::erase::<Wireguard>(&()),
            Self::WireguardPeer => ApiResource::erase::<WireguardPeer>(&()),
            Self::WireguardPolicy => ApiResource::erase::<WireguardPolicy>(&()),
            Self::Secret => ApiResource::erase::<Secret>(&()),
            Self::Service => ApiResource::erase::<Service>(&()),
            Self::EndpointSlice => ApiResource::erase::<EndpointSlice>(&()),
            Self::Endpoints => ApiResource::erase::<Endpoints>(&()),
            Self::Deployment => ApiResource::erase::<Deployment>(&()),
            Self::Lease => ApiResource::erase::<Lease>(&()),
        }
    }
}

/// The object that a request is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub kind: Kind,
    pub id: ObjectId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    Create,
    Patch,
    PatchStatus,
    Delete,
}

/// It has no `Debug`, since the body of a request for a Secret holds keys.
#[derive(Clone, PartialEq)]
pub struct Request {
    pub target: Target,
    pub verb: Verb,
    /// The new object, or a merge patch.
    pub body: Value,
    /// Whether the sender adds a new key pair to the Secret's data. A plan cannot, since it is pure.
    pub adds_key: bool,
}

impl Request {
    pub fn get(target: Target) -> Self {
        Self::new(target, Verb::Get, Value::Null)
    }

    pub fn delete(target: Target) -> Self {
        Self::new(target, Verb::Delete, Value::Null)
    }

    pub fn create(target: Target, mut object: Value) -> Self {
        let ApiResource { api_version, kind, .. } = target.kind.resource();
        (object["apiVersion"], object["kind"]) = (json!(api_version), json!(kind));
        object["metadata"]["namespace"] = json!(target.id.namespace);
        object["metadata"]["name"] = json!(target.id.name);
        Self::new(target, Verb::Create, object)
    }

    /// Applies only while the object has `version`, so that no one's change is overwritten unseen.
    pub fn patch(target: Target, version: u64, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(version.to_string());
        Self::new(target, Verb::Patch, patch)
    }

    pub fn patch_status(target: Target, version: u64, patch: Value) -> Self {
        Self { verb: Verb::PatchStatus, ..Self::patch(target, version, json!({"status": patch})) }
    }

    /// Sets entries in a Secret that was read as `stored`, or creates it with `metadata`.
    pub fn put_secret(
        id: ObjectId,
        stored: Option<&StoredSecret>,
        metadata: Value,
        data: Value,
    ) -> Self {
        let target = Kind::Secret.named(id);
        match stored {
            Some(stored) => Self::patch(target, stored.version, json!({"data": data})),
            None => Self::create(target, json!({"metadata": metadata, "data": data})),
        }
    }

    /// The version that a patch is conditional on.
    pub fn version(&self) -> Option<u64> {
        version_of(&self.body)
    }

    /// The body to send for a request that has `adds_key`.
    pub fn body_with_key(&self, key: &SecretKey) -> Value {
        let mut body = self.body.clone();
        body["data"][PRIVATE_KEY] = secret_value(key.expose_base64());
        body["data"][PUBLIC_KEY] = secret_value(key.public_key().to_string());
        body
    }

    fn new(target: Target, verb: Verb, body: Value) -> Self {
        Self { target, verb, body, adds_key: false }
    }
}

/// An entry of a Secret's `data`.
pub fn secret_value(bytes: impl Into<Vec<u8>>) -> Value {
    json!(ByteString(bytes.into()))
}

fn version_of(object: &Value) -> Option<u64> {
    object["metadata"]["resourceVersion"].as_str()?.parse().ok()
}

pub enum Object {
    Wireguard(Box<Wireguard>),
    Peer(Box<WireguardPeer>),
    Policy(Box<WireguardPolicy>),
    Secret(Box<StoredSecret>),
    Service(Box<Service>),
    Slice(Box<EndpointSlice>),
    Deployment(Box<PartialObjectMeta<Deployment>>),
    Lease(Box<Lease>),
}

/// The target as a successful request left it.
pub struct Answer {
    /// 0 if there is no object.
    pub version: u64,
    /// `None` if the target does not exist, or was deleted.
    pub object: Option<Object>,
}

impl Answer {
    pub const ABSENT: Self = Self { version: 0, object: None };

    pub fn parse(kind: Kind, json: Value) -> Result<Self> {
        let version = version_of(&json).unwrap_or(0);
        let object = match kind {
            Kind::Wireguard => Object::Wireguard(from_value(json)?),
            Kind::WireguardPeer => Object::Peer(from_value(json)?),
            Kind::WireguardPolicy => Object::Policy(from_value(json)?),
            Kind::Secret => Object::Secret(Box::new(StoredSecret::of(from_value(json)?))),
            Kind::Service => Object::Service(from_value(json)?),
            Kind::EndpointSlice => Object::Slice(from_value(json)?),
            Kind::Deployment => Object::Deployment(from_value(json)?),
            Kind::Lease => Object::Lease(from_value(json)?),
            Kind::Endpoints => return Ok(Self::ABSENT),
        };
        Ok(Self { version, object: Some(object) })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The HTTP status, if the API server answered. Without one the write may have been applied.
    pub code: Option<u16>,
    pub message: String,
}

impl Failure {
    /// Someone else changed or removed the object first. The watch will bring their change.
    pub fn is_conflict(&self) -> bool {
        matches!(self.code, Some(404 | 409))
    }

    /// Validation, a quota or an admission policy said no, and only a person can change that.
    pub fn is_refusal(&self) -> bool {
        matches!(self.code, Some(400 | 403 | 413 | 422))
    }
}
