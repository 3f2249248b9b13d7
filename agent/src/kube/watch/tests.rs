//! The watch against a scripted API server, on a clock that advances whenever all tasks wait.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures::stream;
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use hyper::{Request, Response};
use k8s_openapi::api::core::v1::Node;
use kube::client::Body;
use serde_json::{Value, json};

use super::*;

/// What the server does with one request.
enum Answer {
    /// Sends these JSON values, and ends the response.
    Complete(Vec<Value>),
    /// Sends the headers, and then nothing more.
    Stalls,
    Fails,
}

fn node(name: &str, version: u64) -> Value {
    json!({"metadata": {"name": name, "resourceVersion": version.to_string()}})
}

fn list(version: u64, names: &[&str]) -> Answer {
    let items: Vec<_> = names.iter().map(|name| node(name, 1)).collect();
    Answer::Complete(vec![
        json!({"metadata": {"resourceVersion": version.to_string()}, "items": items}),
    ])
}

fn added(name: &str, version: u64) -> Answer {
    Answer::Complete(vec![json!({"type": "ADDED", "object": node(name, version)})])
}

/// Runs a watch until the `script` is used up. Returns its requests and its events, in one list.
async fn run(script: impl IntoIterator<Item = Answer>) -> String {
    let script = Arc::new(Mutex::new(VecDeque::from_iter(script)));
    let (log, done) = (Arc::new(Mutex::new(Vec::new())), Arc::new(tokio::sync::Notify::new()));
    let (requests, end) = (Arc::clone(&log), Arc::clone(&done));
    let server = tower::service_fn(move |request: Request<Body>| {
        let query = request.uri().query().unwrap_or_default();
        let answer = script.lock().unwrap().pop_front();
        match (&answer, query.split_once("resourceVersion=")) {
            (None, _) => end.notify_one(),
            (_, Some((_, version))) => requests.lock().unwrap().push(format!("WATCH@{version}")),
            _ if query.ends_with("limit=1") => requests.lock().unwrap().push("PROBE".to_owned()),
            _ => requests.lock().unwrap().push("LIST".to_owned()),
        }
        let line = |value| Ok::<_, Infallible>(Frame::data(Bytes::from(format!("{value}\n"))));
        std::future::ready(
            match answer {
                Some(Answer::Complete(values)) => Ok(stream::iter(values).map(line).boxed()),
                Some(Answer::Stalls) | None => Ok(stream::pending().boxed()),
                Some(Answer::Fails) => Err(std::io::Error::other("connection refused")),
            }
            .map(|body| Response::new(StreamBody::new(body))),
        )
    });
    let events =
        watch(Api::<Node>::all(kube::Client::new(server, "default")), Selection::all().optional());
    let note = async |event: Event<Node>| {
        log.lock().unwrap().push(match event {
            Event::Init => "[".to_owned(),
            Event::InitDone => "]".to_owned(),
            Event::InitApply(node) | Event::Apply(node) | Event::Delete(node) => {
                node.metadata.name.unwrap()
            }
        })
    };
    let all = events.take_until(done.notified()).for_each(note);
    tokio::time::timeout(Duration::from_secs(300), all).await.expect("the watch is stuck");
    log.lock().unwrap().join(" ")
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_ends_in_good_order_is_resumed_where_it_ended() {
    let script = [list(5, &["a"]), added("b", 7), list(9, &[]), added("c", 8)];
    assert_eq!(run(script).await, "LIST [ a ] WATCH@5 b PROBE WATCH@7 c");
}

#[tokio::test(start_paused = true)]
async fn a_list_or_a_watch_that_stalls_is_followed_by_a_new_list() {
    let script = [Answer::Stalls, list(5, &["a"]), Answer::Stalls, list(6, &["b"])];
    assert_eq!(run(script).await, "LIST LIST [ a ] WATCH@5 LIST [ b ]");
}

#[tokio::test(start_paused = true)]
async fn versions_that_go_backwards_cause_a_new_list() {
    let script = [list(50, &[]), added("a", 70), list(60, &[]), list(60, &["b"])];
    assert_eq!(run(script).await, "LIST [ ] WATCH@50 a PROBE LIST [ b ]");
    let script = [list(50, &[]), added("a", 40), list(40, &["b"])];
    assert_eq!(run(script).await, "LIST [ ] WATCH@50 LIST [ b ]");
}

#[tokio::test(start_paused = true)]
async fn an_outage_causes_a_new_list_even_if_versions_have_caught_up() {
    let script = [list(5, &[]), added("a", 6), Answer::Fails, Answer::Fails, list(90, &["b"])];
    assert_eq!(run(script).await, "LIST [ ] WATCH@5 a PROBE LIST LIST [ b ]");
}
