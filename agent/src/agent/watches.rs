//! The agent's reads from the API server.

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::Api;
use kube::runtime::watcher::Event;

use super::cache::Change;
use super::options::Options;
use crate::kube::client::{Kind, Requests};
use crate::kube::names::{self, KEYS_ROLE};
use crate::kube::policies;
use crate::kube::watch::{Selection, watch};

/// The events of all the agent's watches, as one stream that never ends.
pub fn changes(requests: &Requests, options: &Options) -> BoxStream<'static, Change> {
    fn stream<K: Kind>(
        api: Api<K>,
        selection: Selection,
        wrap: fn(Box<Event<K>>) -> Change,
    ) -> BoxStream<'static, Change> {
        watch(api, selection).map(Box::new).map(wrap).boxed()
    }
    let (client, namespace) = (&requests.0, &options.namespace);
    let keys = Selection::labelled(&names::role_selector(KEYS_ROLE));
    let named = |name| Selection::named(name).optional();
    let always = [
        stream(Api::all(client.clone()), Selection::all().urgent(), Change::Wireguard),
        stream(Api::all(client.clone()), Selection::all().urgent(), Change::Peer),
        policies::watch(requests).map(Box::new).map(Change::Policy).boxed(),
        stream(requests.api(namespace), keys.urgent().optional(), Change::Keys),
        stream(Api::all(client.clone()), Selection::all().optional(), Change::Node),
        stream(requests.api("default"), named("kubernetes"), Change::ApiServers),
        stream(Api::all(client.clone()), Selection::all().optional(), Change::Service),
    ];
    let own = options
        .daemon_set
        .iter()
        .map(|name| stream(requests.api(namespace), named(name), Change::DaemonSet));
    futures::stream::select_all(always.into_iter().chain(own)).boxed()
}
