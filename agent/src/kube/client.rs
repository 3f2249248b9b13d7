//! Requests to the API server, each with a deadline and an error that names its object.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::NamespaceResourceScope;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use serde_json::Value;
use wgnode_api::ObjectId;

use super::names::MANAGER;

/// The deadline of every request but a watch.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const PAGE_SIZE: u32 = 500;

pub trait Kind:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static> Kind for K {}

pub trait Namespaced: Kind + Resource<Scope = NamespaceResourceScope> {}
impl<K: Kind + Resource<Scope = NamespaceResourceScope>> Namespaced for K {}

pub async fn config() -> Result<Config> {
    let hint = "no cluster found: set KUBECONFIG, or run this in a pod";
    let mut config = Config::infer().await.context(hint)?;
    config.connect_timeout = Some(Duration::from_secs(5));
    Ok(config)
}

/// `None` if the config names the API server by a host name.
pub fn api_server_address(config: &Config) -> Option<std::net::IpAddr> {
    config.cluster_url.host()?.trim_matches(['[', ']']).parse().ok()
}

pub async fn connect() -> Result<Client> {
    Ok(Client::try_from(config().await?)?)
}

/// Requests by [`ObjectId`], under our field manager.
#[derive(Clone)]
pub struct Requests(pub Client);

impl Requests {
    pub fn api<K: Namespaced>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.0.clone(), namespace)
    }

    pub async fn get<K: Namespaced>(&self, id: &ObjectId) -> Result<Option<K>> {
        send("reading", &K::kind(&()), id, self.api(&id.namespace).get_opt(&id.name)).await
    }

    /// The objects of one namespace, read in pages.
    pub async fn list<K: Namespaced>(&self, namespace: &str) -> Result<Vec<K>> {
        list(self.api(namespace), ListParams::default()).await
    }

    pub async fn create<K: Namespaced + serde::Serialize>(&self, object: &K) -> Result<K> {
        let id = ObjectId::of(object.meta());
        let api = self.api(&id.namespace);
        send("creating", &K::kind(&()), &id, api.create(&post_params(), object)).await
    }

    /// A merge patch that applies only if the object is still as `seen`.
    pub async fn patch<K: Namespaced>(&self, seen: &K, change: Value) -> Result<K> {
        self.merge(&ObjectId::of(seen.meta()), conditional(seen, change)).await
    }

    /// A merge patch that applies whatever the object is like now.
    pub async fn merge<K: Namespaced>(&self, id: &ObjectId, change: Value) -> Result<K> {
        let (api, patch) = (self.api(&id.namespace), Patch::Merge(change));
        send("changing", &K::kind(&()), id, api.patch(&id.name, &patch_params(), &patch)).await
    }

    /// An object that is gone already is no error.
    pub async fn delete<K: Namespaced>(&self, id: &ObjectId) -> Result<()> {
        let api = self.api::<K>(&id.namespace);
        match send("deleting", &K::kind(&()), id, api.delete(&id.name, &DeleteParams::background()))
            .await
        {
            Err(error) if status_code(&error) != Some(404) => Err(error),
            _ => Ok(()),
        }
    }
}

pub async fn list<K: Kind>(api: Api<K>, params: ListParams) -> Result<Vec<K>> {
    list_where(api, params, |_| true).await
}

/// Holds only one page of the others at a time.
pub async fn list_where<K: Kind>(
    api: Api<K>,
    params: ListParams,
    is_wanted: impl Fn(&K) -> bool,
) -> Result<Vec<K>> {
    let (mut params, mut all) = (params.limit(PAGE_SIZE), Vec::new());
    loop {
        let page = within(REQUEST_TIMEOUT, api.list(&params)).await;
        let page = page.with_context(|| format!("listing {}", K::plural(&())))?;
        all.extend(page.items.into_iter().filter(&is_wanted));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

pub async fn within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    let answer = tokio::time::timeout(limit, request).await.ok();
    answer.context("the API server did not answer")?.map_err(simplify_error)
}

pub fn post_params() -> PostParams {
    PostParams { field_manager: Some(MANAGER.to_owned()), ..PostParams::default() }
}

pub fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(MANAGER.to_owned()), ..PatchParams::default() }
}

pub(super) fn conditional<K: Kind>(seen: &K, mut change: Value) -> Value {
    change["metadata"]["resourceVersion"] = seen.meta().resource_version.clone().into();
    change
}

/// An error that the API server answered with.
#[derive(Debug)]
struct Refusal {
    code: u16,
    message: String,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

/// Awaits a request under the deadline. An error names the action and the object.
pub async fn send<T>(
    action: &str,
    kind: &str,
    id: &ObjectId,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    let answer = match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(Err(kube::Error::Api(status))) => {
            // The message for an invalid Secret may quote the request, which holds keys.
            let quotes_keys = kind == "Secret" && matches!(status.code, 400 | 422);
            let message = if quotes_keys { status.reason } else { status.message };
            Err(Refusal { code: status.code, message: message.replace(char::is_control, " ") }
                .into())
        }
        Ok(answer) => answer.map_err(simplify_error),
        Err(_) => Err(anyhow::anyhow!("the API server did not answer")),
    };
    answer.with_context(|| format!("{action} {kind} {id}"))
}

/// Keeps only the root cause. kube, tower and hyper each wrap it in words that add nothing.
pub fn simplify_error(error: impl Into<anyhow::Error>) -> anyhow::Error {
    let error = error.into();
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref());
    match causes.next() {
        Some(kube::Error::Api(status)) => {
            Refusal { code: status.code, message: status.message.replace(char::is_control, " ") }
                .into()
        }
        Some(kube::Error::Service(_) | kube::Error::HyperError(_)) => {
            anyhow::anyhow!("the API server cannot be reached: {}", error.root_cause())
        }
        _ => error,
    }
}

pub fn status_code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.code)
}

/// Someone else changed or removed the object first. That is no fault: look again and retry.
pub fn is_conflict(error: &anyhow::Error) -> bool {
    matches!(status_code(error), Some(404 | 409))
}

/// Within one type, a greater version is a later write (KEP-5504).
pub fn version<K: Resource>(object: &K) -> u64 {
    object.meta().resource_version.as_deref().and_then(|text| text.parse().ok()).unwrap_or(0)
}

/// The merge patch that turns `old` into `new`.
pub fn merge_patch(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return new.clone() };
    let removed =
        old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed =
        (new.iter().filter(|(key, value)| old.get(*key) != Some(value))).map(|(key, value)| {
            (key.clone(), merge_patch(old.get(key).unwrap_or(&Value::Null), value))
        });
    Value::Object(removed.chain(changed).collect())
}
