//! One step of the failover: decides for each network, acts, and tells the other gateways.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::{Instant, timeout};
use wgnode_api::ObjectId;

use super::state::{Coordinator, Finished};
use crate::failover::election::{Facts, Request};
use crate::failover::local::{Outcome, Standing};
use crate::failover::network::{Network, is_held};
use crate::failover::requests;
use crate::failover::transport::{Port, probe};
use crate::failover::wire::Heartbeat;
use crate::kube::report::Contact;

const OPEN_PORT_EVERY: Duration = Duration::from_secs(1);
/// An answer that comes after a probe's own time, but within this, still shows life.
const LATE_ANSWER: Duration = Duration::from_millis(900);

/// What the networks' steps add up to.
#[derive(Default)]
struct Totals {
    heartbeat: Heartbeat,
    standings: BTreeMap<ObjectId, Standing>,
    muted_ports: BTreeSet<u16>,
    /// The networks whose addresses stay on this node.
    holding: BTreeSet<ObjectId>,
    is_handing_over: bool,
}

impl Coordinator {
    /// Returns when the next probe is due.
    pub(super) async fn step(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.open_port(now).await;
        let directory = Arc::clone(&self.setup.directory);
        if self.members.follow(&self.setup.node, &self.leases.gateways, now) {
            *directory.pairings.lock() = self.members.pairings();
        }
        self.networks.retain(|id, _| self.local.networks.contains_key(id));
        directory.replicas.lock().retain(|id, _| self.networks.contains_key(id));

        let mut totals = Totals::default();
        for id in self.local.networks.keys().cloned().collect::<Vec<_>>() {
            self.step_network(id, &mut totals, now).await;
        }
        // An old holder falls silent first, then lets go of the addresses, and only then says so. A
        // packet from its own address would make a client roam there.
        if totals.muted_ports != self.muted_ports
            && directory.maps.mute(&totals.muted_ports).is_ok()
        {
            self.muted_ports = totals.muted_ports;
        }
        self.release_all_but(&totals.holding).await;
        self.send(totals.heartbeat, now);

        let public_key = self.members.public_key().to_string();
        let outcome = Outcome {
            contact: self
                .port
                .as_ref()
                .ok()
                .map(|port| Contact { address: port.address, public_key }),
            networks: totals.standings,
            has_left: self.local.is_leaving && !totals.is_handing_over,
        };
        self.setup.outcome.send_if_modified(|last| std::mem::replace(last, outcome) != *last);
        self.setup.status.send_replace(self.status(now));
        self.probe(now)
    }

    async fn step_network(&mut self, id: ObjectId, totals: &mut Totals, now: Instant) {
        let Self { setup, leases, members, addresses, tasks, .. } = self;
        let (local, lease) = (&self.local.networks[&id], leases.of_network(&id));
        let network = self.networks.entry(id.clone()).or_insert_with(|| Network::new(&id));
        network.follow_device(&id, local, &setup.directory);
        let progress = network.progress();
        let holder = network.election.term().and_then(|term| members.all.get_mut(&term.holder));
        holder
            .filter(|_| progress.has_connected)
            .into_iter()
            .for_each(|one| one.liveness.note_connection());

        let facts = Facts {
            now,
            node: &setup.node,
            network: network.number,
            lease: lease.map(|lease| &lease.term),
            members: &members.all,
            is_fit: local.is_fit,
            is_cordoned: self.local.is_cordoned,
            is_leaving: self.local.is_leaving,
            is_steady: leases
                .gateways
                .all()
                .any(|own| own.node == setup.node && own.can_take_over(now)),
            lacks_addresses: !local.placed.iter().all(|placed| is_held(addresses, placed, now)),
        };
        network.election.observe(&facts);
        let (election, term) = (&network.election, network.election.term().cloned());
        let (is_holder, must_yield) = (election.is_holder(&facts), election.must_yield(now));
        let (may_take, is_watch_behind) =
            (election.may_take(&facts), election.is_watch_behind(&facts));
        totals.is_handing_over |= election.successor(&facts).is_some();

        // Until the Lease is known, what an earlier agent has left is kept.
        if is_holder || term.is_none() && !must_yield {
            totals.holding.insert(id.clone());
            let held = network.hold(&local.placed, may_take, addresses, now).await;
            let error = held.err().map(|error| format!("{error:#}"));
            if let Some(error) = error.as_ref().filter(|_| error != network.error) {
                tracing::error!("Wireguard {id}: {error}");
            }
            network.error = error;
        }
        match term {
            Some(term) if is_holder => {
                let has_addresses =
                    local.placed.iter().all(|placed| is_held(addresses, placed, now));
                if has_addresses {
                    network.serve(&setup.directory, now);
                }
                if members.all.values().any(|other| {
                    other.liveness.is_heard(now)
                        && other.heartbeat.held.contains_key(&network.number)
                }) {
                    network.defend(now);
                }
                totals.heartbeat.held.insert(network.number, term.number);
                totals.standings.insert(id.clone(), Standing::Holder { has_addresses });
            }
            None if !must_yield => {}
            term => {
                let holder = term.map(|term| term.holder).filter(|holder| *holder != setup.node);
                let link = holder.as_ref().and_then(|holder| members.links.get(holder));
                network.stand_by(link.filter(|_| self.port.is_ok()), &setup.directory);
                if local.is_fit && progress.is_complete && !facts.is_leaving {
                    totals.heartbeat.ready.insert(network.number);
                }
                // Behind a Service, clients come here until the slice has moved.
                if !local.placed.is_empty() || is_watch_behind {
                    let device = local.device.as_ref().filter(|_| local.has_clients);
                    totals.muted_ports.extend(device.map(|(device, _)| device.listen_port));
                    let holder = holder.unwrap_or_else(|| "another gateway".to_owned());
                    totals.standings.insert(id.clone(), Standing::Replaced(holder));
                }
            }
        }

        if let Some((request, lease)) =
            network.election.next_request(&facts, Timestamp::now()).zip(lease)
        {
            let (is_claim, swap) = match request {
                Request::Read => (false, None),
                Request::Swap(term) => {
                    (!is_holder && term.holder == setup.node, Some(lease.swap_to(&term)))
                }
            };
            let (requests, lease) = (setup.requests.clone(), leases.id_for(&id));
            tasks.spawn(async move {
                let result = requests::send(&requests, &lease, swap).await.map(Box::new);
                Some(Finished::Request { network: id, is_claim, result })
            });
        }
    }

    /// Before the first pass, an address that no known network names is left to expire.
    async fn release_all_but(&mut self, holding: &BTreeSet<ObjectId>) {
        for placed in self.addresses.all() {
            let owner =
                self.local.networks.iter().find(|(_, local)| local.placed.contains(&placed));
            if !owner.map_or(!self.local.is_programmed, |(id, _)| holding.contains(id)) {
                match self.addresses.release(placed).await {
                    Ok(()) => tracing::info!("let go of the address {}", placed.address),
                    Err(error) => tracing::debug!("{error:#}"),
                }
            }
        }
    }

    async fn open_port(&mut self, now: Instant) {
        let (Some(address), number) = (self.local.address, self.setup.options.failover_port) else {
            return;
        };
        let address = SocketAddr::new(address, number);
        if number == 0 {
            self.port = Err("--failover-port is 0".to_owned());
        } else if !self.port.as_ref().is_ok_and(|port| port.address == address)
            && now >= self.open_port_at
        {
            self.open_port_at = now + OPEN_PORT_EVERY;
            let port = Port::open(address, Arc::clone(&self.setup.directory))
                .await
                .map_err(|error| format!("{error:#}"));
            if let Some(error) =
                port.as_ref().err().filter(|error| self.port.as_ref().err() != Some(error))
            {
                tracing::warn!("{error}; failover is left to the controller");
            }
            self.port = port;
        }
    }

    /// Sends a heartbeat that is due or has changed. One that the socket has no room for is lost.
    fn send(&mut self, heartbeat: Heartbeat, now: Instant) {
        let Some(port) =
            self.port.as_ref().ok().filter(|_| now >= self.sent.1 || heartbeat != self.sent.0)
        else {
            return;
        };
        for link in self.members.links.values() {
            link.channel
                .seal(&heartbeat)
                .map(|datagram| port.heartbeats.try_send_to(&datagram, link.address));
        }
        self.sent = (heartbeat, now + self.setup.options.interval());
    }

    /// Probes each silent gateway that has one of this node's networks, by its last heartbeat, and has
    /// not been replaced. Returns when the next probe is due.
    fn probe(&mut self, now: Instant) -> Option<Instant> {
        let mut next = None::<Instant>;
        for ((node, member), link) in self.members.all.iter_mut().zip(self.members.links.values()) {
            let is_awaited = |network: &Network| {
                member.heartbeat.held.contains_key(&network.number)
                    && (network.election.is_waiting()
                        || network.election.term().is_some_and(|term| term.holder == *node))
            };
            match member.liveness.probe_at().filter(|_| self.networks.values().any(is_awaited)) {
                Some(at) if at > now => next = Some(next.map_or(at, |next| next.min(at))),
                Some(_) => {
                    member.liveness.note_probe(now);
                    let answer = probe(link.address).boxed().shared();
                    let result = |is_answered| Finished::Probe {
                        node: node.clone(),
                        began: now,
                        is_answered,
                    };
                    let (answered, unanswered) = (result(true), result(false));
                    let in_time = timeout(self.setup.options.interval(), answer.clone());
                    let at_all =
                        timeout(LATE_ANSWER.max(self.setup.options.failover_after), answer);
                    self.tasks.spawn(in_time.map(|result| result.err().map(|_| unanswered)));
                    self.tasks.spawn(at_all.map(|result| result.ok().map(|()| answered)));
                }
                None => {}
            }
        }
        next
    }
}
