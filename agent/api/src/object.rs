//! The parts that the resources share: the stored object, and its name.

use std::fmt::{self, Debug};

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::problem::Problem;
use crate::{decode, group};

/// The spec of one of the kinds, with what the kind's CRD needs.
pub trait Spec: Clone + Debug + Default + PartialEq + DeserializeOwned + JsonSchema {
    type Status: Clone + Debug + Default + PartialEq + Serialize + DeserializeOwned + JsonSchema;
    const KIND: &'static str;
    const PLURAL: &'static str;
    /// The name, JSON path and type of each column of `kubectl get`.
    const COLUMNS: &'static [(&'static str, &'static str, &'static str)];

    /// The fields that can still be recovered from a spec that does not deserialize.
    fn salvage(_spec: &Value) -> Self {
        Self::default()
    }
}

/// A stored object. Unlike kube's derived types it may lack a spec, as wireguard-operator's may.
#[derive(Clone, Debug, Default)]
pub struct Object<S: Spec> {
    pub metadata: ObjectMeta,
    pub spec: S,
    pub status: S::Status,
    /// Why the spec could not be deserialized. If set, `spec` holds only what [`Spec::salvage`]
    /// recovered.
    pub fault: Option<Problem>,
}

/// Never fails because of a bad spec: one such error would end the watch of all objects.
impl<'de, S: Spec> Deserialize<'de> for Object<S> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Loose {
            metadata: ObjectMeta,
            spec: Option<Value>,
            status: Value,
        }

        let Loose { metadata, spec, status } = Loose::deserialize(deserializer)?;
        let read = spec.as_ref().map_or(Ok(S::default()), |spec| decode::typed("spec", spec));
        let status = S::Status::deserialize(status).unwrap_or_default();
        Ok(Self { status, ..Self::new(metadata, read, &spec.unwrap_or_default()) })
    }
}

impl<S: Spec> Object<S> {
    pub(crate) fn new(metadata: ObjectMeta, read: Result<S, Problem>, written: &Value) -> Self {
        let fault = read.as_ref().err().cloned();
        let spec = read.unwrap_or_else(|_| S::salvage(written));
        Self { metadata, spec, status: S::Status::default(), fault }
    }

    /// An object with an empty spec, to stand in for one that cannot be read.
    pub fn named(id: &ObjectId) -> Self {
        let (namespace, name) = (Some(id.namespace.clone()), Some(id.name.clone()));
        Self {
            metadata: ObjectMeta { namespace, name, ..ObjectMeta::default() },
            ..Self::default()
        }
    }

    /// Makes this copy look like an object that waits for a finalizer.
    pub fn mark_deleted(&mut self) {
        self.metadata.deletion_timestamp.get_or_insert(Time(Default::default()));
    }

    pub fn id(&self) -> ObjectId {
        ObjectId::of(&self.metadata)
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }
}

impl<S: Spec> k8s_openapi::Resource for Object<S> {
    const API_VERSION: &'static str = group::API_VERSION;
    const GROUP: &'static str = group::GROUP;
    const KIND: &'static str = S::KIND;
    const VERSION: &'static str = group::VERSION;
    const URL_PATH_SEGMENT: &'static str = S::PLURAL;
    type Scope = NamespaceResourceScope;
}

impl<S: Spec> k8s_openapi::Metadata for Object<S> {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// The namespace and name of an object, written `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ObjectId {
    pub namespace: String,
    pub name: String,
}

impl ObjectId {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    /// An object that names no namespace is in `default`, as it would be for kubectl.
    pub fn of(metadata: &ObjectMeta) -> Self {
        let namespace = metadata.namespace.as_deref().filter(|namespace| !namespace.is_empty());
        Self::new(namespace.unwrap_or("default"), metadata.name.as_deref().unwrap_or_default())
    }

    /// The object called `name` in the same namespace.
    pub fn sibling(&self, name: impl Into<String>) -> Self {
        Self::new(&self.namespace, name)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace.escape_debug(), self.name.escape_debug())
    }
}

impl From<ObjectId> for String {
    fn from(id: ObjectId) -> Self {
        format!("{}/{}", id.namespace, id.name)
    }
}

impl TryFrom<String> for ObjectId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (namespace, name) = text.split_once('/').ok_or("expected namespace/name")?;
        Ok(Self::new(namespace, name))
    }
}
