//! The agent's reads from the API server.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use ipnetwork::IpNetwork;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::Api;
use kube::runtime::watcher::{Config, Event};
use tokio::time::timeout;

use super::cache::Change;
use super::options::Options;
use crate::kube::cache::{labelled, named, watch};
use crate::kube::client::{Kind, Requests};
use crate::kube::names::{self, KEYS_ROLE};

/// A full pass waits for the list of Service ranges, so the wait is short.
const LIST_TIMEOUT: Duration = Duration::from_secs(2);

/// The events of all the agent's watches, as one stream that never ends.
pub fn changes(requests: &Requests, options: &Options) -> BoxStream<'static, Change> {
    fn stream<K: Kind>(
        api: Api<K>,
        config: Config,
        wrap: fn(Box<Event<K>>) -> Change,
    ) -> BoxStream<'static, Change> {
        watch(api, config).map(Box::new).map(wrap).boxed()
    }
    let (client, namespace) = (&requests.0, &options.namespace);
    let always = [
        stream(Api::all(client.clone()), Config::default(), Change::Wireguard),
        stream(Api::all(client.clone()), Config::default(), Change::Peer),
        stream(requests.api(namespace), labelled(&names::role_selector(KEYS_ROLE)), Change::Keys),
        stream(Api::all(client.clone()), Config::default(), Change::Node),
        stream(requests.api("default"), named("kubernetes"), Change::ApiServers),
        stream(Api::all(client.clone()), Config::default(), Change::Service),
    ];
    let own = options
        .daemon_set
        .iter()
        .map(|name| stream(requests.api(namespace), named(name), Change::DaemonSet));
    futures::stream::select_all(always.into_iter().chain(own)).boxed()
}

/// The cluster's Service ranges, or `None` if the API server does not answer. The list is empty
/// before Kubernetes 1.33, which has no ServiceCIDR resource.
pub async fn service_ranges(requests: &Requests) -> Option<Vec<IpNetwork>> {
    let api = Api::<ServiceCIDR>::all(requests.0.clone());
    let listed = match timeout(LIST_TIMEOUT, api.list(&Default::default())).await.ok()? {
        Ok(listed) => listed.items,
        Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
        Err(_) => return None,
    };
    let ranges = listed.into_iter().filter_map(|range| range.spec?.cidrs).flatten();
    Some(ranges.filter_map(|range| range.parse().ok()).collect())
}
