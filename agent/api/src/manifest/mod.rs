//! Reads manifest files as people save them.
//!
//! A file that cannot be read is an [`Error`]. A mistake inside one object is recorded as that
//! object's [`Object::fault`], so that the other objects still work.

mod fields;
mod lines;
mod secret;
mod text;

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use self::lines::Lines;
pub use self::secret::Secret;
pub use self::text::{Error, MAX_BYTES, decode, documents};
use crate::block::BlockSpec;
use crate::decode::typed;
use crate::group::{API_VERSION, GROUP};
use crate::object::{Object, ObjectId, Spec};
use crate::peer::PeerSpec;
use crate::policy::PolicySpec;
use crate::problem::Problem;
use crate::wireguard::WireguardSpec;

/// wireguard-operator's group before its first stable release.
const FORMER_GROUP: &str = "vpn.example.com";

/// Adds the line number to a problem, given the path of its object within the document.
type Locate<'a> = &'a dyn Fn(&str, Problem) -> Problem;

/// The objects of one file that concern wgnode, in the order written.
#[derive(Clone, Debug, Default)]
pub struct Manifest {
    pub wireguards: Vec<Object<WireguardSpec>>,
    pub peers: Vec<Object<PeerSpec>>,
    pub policies: Vec<Object<PolicySpec>>,
    pub secrets: Vec<Secret>,
    /// The cluster addresses of Services, which rules may name.
    pub services: Vec<(ObjectId, Vec<IpAddr>)>,
}

impl Manifest {
    /// Reads YAML documents or JSON. Objects of other kinds are skipped.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let text = text::decode(bytes)?;
        let (mut manifest, lines) = (Self::default(), Lines::of(&text));
        for (index, mut document) in text::documents::<Value>(&text)?.into_iter().enumerate() {
            drop_nulls(&mut document);
            let locate = |path: &str, problem: Problem| lines.locate(index, path, problem);
            manifest
                .add(document, "", &locate)
                .map_err(|problem| Error::Document { number: index + 1, problem })?;
        }
        Ok(manifest)
    }

    pub fn is_empty(&self) -> bool {
        let Self { wireguards, peers, policies, secrets, services } = self;
        wireguards.len() + peers.len() + policies.len() + secrets.len() + services.len() == 0
    }

    /// `path` leads from the document to this object, through the lists that hold it.
    fn add(&mut self, mut document: Value, path: &str, locate: Locate<'_>) -> Result<(), Problem> {
        if document["kind"].as_str().is_some_and(|kind| kind.ends_with("List")) {
            let Some(Value::Array(items)) = document.get_mut("items").map(Value::take) else {
                return Ok(());
            };
            let add = |(place, item)| self.add(item, &format!("{path}items.{place}."), locate);
            return items.into_iter().enumerate().try_for_each(add);
        }
        let locate = |problem| locate(path, problem);
        self.add_object(&document, &locate).map_err(locate)
    }

    fn add_object(
        &mut self,
        document: &Value,
        locate: &dyn Fn(Problem) -> Problem,
    ) -> Result<(), Problem> {
        if document.is_null() {
            return Ok(());
        }
        let text = |field: &str| document[field].as_str().unwrap_or_default().to_owned();
        let (api_version, kind) = (text("apiVersion"), text("kind"));
        let group = api_version.split('/').next().unwrap_or_default();
        let our_kind =
            [WireguardSpec::KIND, PeerSpec::KIND, PolicySpec::KIND].contains(&kind.as_str());

        if kind.is_empty() {
            return Err(Problem::new("kind", "missing: this is not a Kubernetes object"));
        } else if kind == "Secret" && api_version == "v1" {
            self.secrets.push(Secret::read(&metadata(document)?, document));
        } else if kind == "Service" && api_version == "v1" {
            // A Service with bad metadata is skipped: it must not fail a file in which no rule
            // names it.
            let id = metadata(document).map(|metadata| ObjectId::of(&metadata));
            self.services.extend(id.ok().map(|id| (id, cluster_addresses(&document["spec"]))));
        } else if api_version == API_VERSION && kind == WireguardSpec::KIND {
            self.wireguards.push(object(document, locate)?);
        } else if api_version == API_VERSION && kind == PeerSpec::KIND {
            let mut peer = object(document, locate)?;
            // A peer without its labels would escape the policies that select it.
            match labels(&document["metadata"]["labels"]) {
                Ok(labels) => peer.metadata.labels = labels,
                Err(problem) => _ = peer.fault.get_or_insert(locate(problem)),
            }
            self.peers.push(peer);
        } else if api_version == API_VERSION && kind == PolicySpec::KIND {
            self.policies.push(object(document, locate)?);
        } else if our_kind && group == FORMER_GROUP {
            let cause = format!("{FORMER_GROUP} is wireguard-operator's former group");
            return Err(Problem::new("apiVersion", format!("{cause}: write {API_VERSION}")));
        } else if our_kind {
            let cause = format!("a {kind} needs {API_VERSION}");
            return Err(Problem::new("apiVersion", cause));
        } else if group == GROUP && kind != BlockSpec::KIND {
            let known = "Wireguard, WireguardPeer or WireguardPolicy";
            return Err(Problem::new("kind", format!("{} is not {known}", Problem::quote(&kind))));
        }
        Ok(())
    }
}

/// Reads one resource. Its `status` is ignored: the state folder records what was accepted.
fn object<S: Spec>(
    document: &Value,
    locate: &dyn Fn(Problem) -> Problem,
) -> Result<Object<S>, Problem> {
    Ok(Object::new(metadata(document)?, fields::spec(document).map_err(locate), &document["spec"]))
}

/// An integer or a boolean counts as its text, as in `floor: 3`. A fraction does not: `1.10` reads as `1.1`.
fn labels(written: &Value) -> Result<Option<BTreeMap<String, String>>, Problem> {
    let mut written = written.clone();
    for value in written.as_object_mut().into_iter().flat_map(|labels| labels.values_mut()) {
        if value.is_i64() || value.is_boolean() {
            *value = value.to_string().into();
        }
    }
    typed("metadata.labels", &written)
}

fn cluster_addresses(spec: &Value) -> Vec<IpAddr> {
    let all = spec["clusterIPs"]
        .as_array()
        .map_or(std::slice::from_ref(&spec["clusterIP"]), Vec::as_slice);
    all.iter().filter_map(|address| address.as_str()?.parse().ok()).collect()
}

fn metadata(document: &Value) -> Result<ObjectMeta, Problem> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Names {
        name: String,
        namespace: String,
    }

    let Names { name, namespace } = match document.get("metadata") {
        Some(metadata) => typed("metadata", metadata)?,
        None => Names::default(),
    };
    if name.is_empty() {
        return Err(Problem::new("metadata.name", "missing"));
    }
    Problem::unless_name("metadata.name", &name)?;
    if !namespace.is_empty() {
        Problem::unless_name("metadata.namespace", &namespace)?;
    }
    Ok(ObjectMeta { name: Some(name), namespace: Some(namespace), ..ObjectMeta::default() })
}

/// The API server reads `field: null` as absent, and templates leave many of them.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
