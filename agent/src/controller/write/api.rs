//! Sends a plan's requests and Events to the API server.

use std::borrow::Cow;

use anyhow::Result;
use futures::StreamExt;
use kube::Resource;
use kube::api::{DeleteParams, DynamicObject, GetParams, Patch};
use kube::runtime::events::{self, EventType, Recorder};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use wgnode_api::ObjectId;

use crate::controller::events::Event;
use crate::controller::request::{Answer, Failure, Request, Verb};
use crate::entropy;
use crate::kube::client::{
    self, REQUEST_TIMEOUT, Requests, patch_params, post_params, status_code,
};
use crate::kube::names::MANAGER;
use crate::kube::secrets::REQUESTS_AT_ONCE;

/// The API server refuses an Event with a longer note.
const NOTE_BYTES: usize = 1024;
/// The most Events that wait to be sent.
const EVENT_BACKLOG: usize = 1024;

pub async fn send(requests: &Requests, request: &Request) -> Result<Answer, Failure> {
    let may_be_absent = matches!(request.verb, Verb::Get | Verb::Delete);
    let answer = match call(requests, request).await {
        Ok(_) if request.verb == Verb::Delete => Ok(Answer::ABSENT),
        Ok(object) => Answer::parse(request.target.kind, object),
        Err(error) if may_be_absent && status_code(&error) == Some(404) => Ok(Answer::ABSENT),
        Err(error) => Err(error),
    };
    answer.map_err(|error| Failure { code: status_code(&error), message: format!("{error:#}") })
}

async fn call(requests: &Requests, request: &Request) -> Result<Value> {
    let (resource, id) = (request.target.kind.resource(), &request.target.id);
    let url = kube::core::Request::new(DynamicObject::url_path(&resource, Some(&id.namespace)));
    let body = match request.adds_key {
        true => Cow::Owned(request.body_with_key(&entropy::private_key()?)),
        false => Cow::Borrowed(&request.body),
    };
    let (name, patch) = (&id.name, Patch::Merge(&body));
    let (action, http) = match request.verb {
        Verb::Get => ("reading", url.get(name, &GetParams::default())),
        Verb::Create => ("creating", url.create(&post_params(), serde_json::to_vec(&body)?)),
        Verb::Patch => ("changing", url.patch(name, &patch_params(), &patch)),
        Verb::PatchStatus => {
            let http = url.patch_subresource("status", name, &patch_params(), &patch);
            ("writing the status of", http)
        }
        Verb::Delete => ("deleting", url.delete(name, &DeleteParams::background())),
    };
    client::send(action, &resource.kind, id, requests.0.request(http?)).await
}

/// Logs Events, and publishes them with kube's `Recorder` in the background. The status holds all
/// that an Event says, so one that fails or finds the queue full is dropped.
pub struct EventQueue(mpsc::Sender<Event>);

impl EventQueue {
    pub fn start(requests: &Requests, tasks: &mut JoinSet<()>) -> Self {
        let recorder = Recorder::new(requests.0.clone(), MANAGER.into());
        let (sender, mut queue) = mpsc::channel(EVENT_BACKLOG);
        let queued = futures::stream::poll_fn(move |context| queue.poll_recv(context));
        let send = move |event| publish(recorder.clone(), event);
        tasks.spawn(queued.for_each_concurrent(REQUESTS_AT_ONCE, send));
        Self(sender)
    }

    pub fn push(&self, event: Event) {
        let Event { object, message, .. } = &event;
        let [kind, namespace, name] = [&object.kind, &object.namespace, &object.name]
            .map(|field| field.as_deref().unwrap_or_default());
        let id = ObjectId::new(namespace, name);
        match event.type_ {
            EventType::Warning => tracing::warn!("{kind} {id}: {message}"),
            EventType::Normal => tracing::info!("{kind} {id}: {message}"),
        }
        self.0.try_send(event).ok();
    }
}

async fn publish(recorder: Recorder, Event { object, type_, reason, mut message }: Event) {
    message.truncate(message.floor_char_boundary(NOTE_BYTES));
    let action = "Reconcile".to_owned();
    let event = events::Event { type_, reason, note: Some(message), action, secondary: None };
    timeout(REQUEST_TIMEOUT, recorder.publish(&event, &object)).await.ok();
}
