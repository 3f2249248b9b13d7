//! One of the controller's loops, connected to the simulated server in place of `write::run`.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::runtime::watcher::Event;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::server::Server;
use crate::controller::cache::watches::Change;
use crate::controller::request::{Answer, Failure, Request, Target};
use crate::controller::write::{Effect, Reconciler, Scheduler};
use crate::kube::clock::Now;

pub struct Process<R> {
    scheduler: Scheduler<R>,
    /// For each watched kind, how much of its history was delivered. `None` until it is listed.
    watches: BTreeMap<&'static str, Option<usize>>,
    pub sent: Vec<Arc<Request>>,
    answers: Vec<(Target, Result<Answer, Failure>)>,
    /// While true, requests are applied and their answers do not arrive.
    pub delays_answers: bool,
}

impl<R: Reconciler> Process<R> {
    pub fn new(reconciler: R, kinds: &[&'static str]) -> Self {
        let watches = kinds.iter().map(|kind| (*kind, None)).collect();
        Self {
            scheduler: Scheduler::new(reconciler),
            watches,
            sent: Vec::new(),
            answers: Vec::new(),
            delays_answers: false,
        }
    }

    pub fn tick(&mut self, now: Now) {
        self.scheduler.observe(Change::Tick, now);
    }

    /// Returns whether there is more to do before time passes.
    pub fn step(&mut self, server: &mut Server, now: Now) -> bool {
        for (kind, delivered) in &mut self.watches {
            let length = server.store.history(kind).len();
            let events = match *delivered {
                _ if server.once_in(2) => continue,
                Some(count) if !server.once_in(200) => server.store.history(kind)[count..].to_vec(),
                _ => server.store.listing(kind),
            };
            *delivered = Some(length);
            events.into_iter().for_each(|event| self.scheduler.observe(change(kind, event), now));
        }
        for (target, result) in
            self.answers.extract_if(.., |_| !self.delays_answers && !server.once_in(2))
        {
            self.scheduler.answer(&target, result, now);
        }
        let effects = self.scheduler.poll(now);
        let is_busy = !effects.is_empty();
        for effect in effects {
            match effect {
                // The last to be sent is served first, so that a missing dependency shows.
                Effect::Send(request) => self.sent.insert(0, request),
                Effect::Publish(event) => {
                    let name = event.object.name.unwrap();
                    server.events.push(format!("{name} {}: {}", event.reason, event.message));
                }
                Effect::PassEnded { .. } => {}
            }
        }
        self.sent.retain(|request| {
            let Some(result) = server.serve(request) else { return true };
            self.answers.push((request.target.clone(), result));
            false
        });
        is_busy || !self.answers.is_empty() && !self.delays_answers
    }
}

fn change(kind: &str, event: Event<Value>) -> Change {
    match kind {
        "Wireguard" => Change::Wireguard(typed(event)),
        "WireguardPeer" => Change::Peer(typed(event)),
        "WireguardPolicy" => Change::Policy(Box::new(Ok(*typed(event)))),
        "cluster-ips" => Change::ClusterIps(typed(event)),
        "Secret" => Change::Secret(typed(event)),
        "Service" => Change::Service(typed(event)),
        "EndpointSlice" => Change::Slice(typed(event)),
        "Deployment" => Change::Deployment(typed(event)),
        "Lease" => Change::Lease(typed(event)),
        "Node" => Change::Node(typed(event)),
        "kube-dns" => Change::Dns(typed(event)),
        _ => panic!("no watch for {kind}"),
    }
}

fn typed<K: DeserializeOwned>(event: Event<Value>) -> Box<Event<K>> {
    let parse = |object| serde_json::from_value(object).unwrap();
    Box::new(match event {
        Event::Init => Event::Init,
        Event::InitApply(object) => Event::InitApply(parse(object)),
        Event::InitDone => Event::InitDone,
        Event::Apply(object) => Event::Apply(parse(object)),
        Event::Delete(object) => Event::Delete(parse(object)),
    })
}
