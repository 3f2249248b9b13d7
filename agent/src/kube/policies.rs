//! Watches `WireguardPolicy` objects. Their CRD may be missing, as during an upgrade, or be deleted.
//!
//! Deleting a CRD deletes its objects one by one, which would lift every `Reject`. So a policy counts
//! as gone only once its CRD has been seen to stay.

use std::time::Duration;

use anyhow::Result;
use futures::stream::{BoxStream, StreamExt};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::runtime::watcher::Event;
use wgnode_api::{GROUP, ObjectId, PolicySpec, Spec, WireguardPolicy};
use wgnode_core::keys::digest;

use super::cache::Cache;
use super::client::{Requests, status_code, within};
use super::watch::{RETRY, Selection, Watch};

/// A deletion waits this long at most before its `Accept` rules go.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);
pub const NOT_INSTALLED: &str = "the CRD of WireguardPolicy is not installed";

/// An event, or why policies cannot be listed.
pub type PolicyEvent = Result<Event<WireguardPolicy>, String>;

pub fn watch(requests: &Requests) -> BoxStream<'static, PolicyEvent> {
    let watch = Watch::new(Api::all(requests.0.clone()), Selection::all().urgent());
    let state =
        PolicyWatch { watch, crds: Api::all(requests.0.clone()), refusal: None, must_wait: false };
    futures::stream::unfold(state, async |mut state| Some((state.next().await, state))).boxed()
}

struct PolicyWatch {
    watch: Watch<WireguardPolicy>,
    crds: Api<CustomResourceDefinition>,
    refusal: Option<String>,
    must_wait: bool,
}

impl PolicyWatch {
    async fn next(&mut self) -> PolicyEvent {
        loop {
            if std::mem::take(&mut self.must_wait) {
                self.watch.restart();
                tokio::time::sleep(RETRY).await;
            }
            let cause = match self.watch.next_or_refusal().await {
                Err(error) if status_code(&error) == Some(404) => NOT_INSTALLED.to_owned(),
                Err(_) => "there is no right to list WireguardPolicy objects".to_owned(),
                Ok(event @ (Event::Init | Event::InitApply(_) | Event::Apply(_))) => {
                    return Ok(event);
                }
                Ok(event) => match (self.crd_stays().await, event) {
                    (Ok(true), event) => {
                        self.refusal = None;
                        return Ok(event);
                    }
                    (Ok(false), _) => NOT_INSTALLED.to_owned(),
                    // The next listing decides. Until then the policy only rejects.
                    (Err(_), event) => {
                        self.must_wait = true;
                        let Event::Delete(mut policy) = event else { continue };
                        policy.mark_deleted();
                        return Ok(Event::Apply(policy));
                    }
                },
            };
            self.must_wait = true;
            if self.refusal.replace(cause.clone()).as_ref() != Some(&cause) {
                tracing::warn!("{cause}; the policies that were last seen, if any, stay in force");
                return Err(cause);
            }
        }
    }

    async fn crd_stays(&mut self) -> Result<bool> {
        let name = format!("{}.{GROUP}", PolicySpec::PLURAL);
        match within(CHECK_TIMEOUT, self.crds.get_metadata(&name)).await {
            Ok(crd) => Ok(crd.metadata.deletion_timestamp.is_none()),
            // Without the right to look, no policy could ever be deleted.
            Err(error) if status_code(&error) == Some(403) => Ok(true),
            Err(error) if status_code(&error) == Some(404) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

#[derive(Default)]
pub struct PolicyCache {
    pub objects: Cache<WireguardPolicy>,
    /// Why they cannot be listed. `objects` is then out of date.
    pub error: Option<String>,
}

impl PolicyCache {
    /// Whether the API server has listed them, or refused to.
    pub fn has_answered(&self) -> bool {
        self.objects.has_listed() || self.error.is_some()
    }

    /// Returns the policies that have changed, each as it was before.
    pub fn apply(&mut self, event: PolicyEvent) -> Vec<(ObjectId, Option<WireguardPolicy>)> {
        match event {
            Ok(event) => {
                self.error.take_if(|_| matches!(event, Event::InitDone));
                self.objects.apply(event, slim)
            }
            Err(cause) => {
                self.error = Some(cause);
                Vec::new()
            }
        }
    }

    /// The policies that name the network, in their spec or their last good form.
    pub fn of_network<'a>(
        &'a self,
        network: &'a ObjectId,
    ) -> impl Iterator<Item = &'a WireguardPolicy> {
        self.objects
            .in_namespace(&network.namespace)
            .filter(|policy| networks_of(policy).any(|id| id == *network))
    }

    /// Names the present specs of the network's policies. A gateway reports it once it enforces them.
    pub fn digest(&self, network: &ObjectId) -> String {
        let named = self
            .objects
            .in_namespace(&network.namespace)
            .filter(|one| one.spec.wireguard_ref == network.name);
        let versions: Vec<_> =
            named.map(|policy| (&policy.metadata.uid, policy.metadata.generation)).collect();
        digest(serde_json::json!(versions).to_string().as_bytes())
    }
}

pub fn networks_of(policy: &WireguardPolicy) -> impl Iterator<Item = ObjectId> {
    let recorded = policy.status.accepted.iter().map(|record| &record.spec.wireguard_ref);
    recorded.map(|name| policy.id().sibling(name)).chain([policy.network()])
}

pub fn slim(mut policy: WireguardPolicy) -> WireguardPolicy {
    (policy.metadata.managed_fields, policy.metadata.annotations) = (None, None);
    policy
}
