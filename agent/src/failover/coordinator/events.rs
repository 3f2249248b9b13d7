//! Waits for whatever may change a decision, and takes it in.

use std::future::pending;
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until};

use super::state::{Coordinator, Finished};
use crate::failover::local::Local;
use crate::failover::network::is_held;
use crate::failover::wire::Notice;
use crate::kube::clock::Now;
use crate::kube::leases::Leases;
use crate::kube::network_lease::NetworkLease;
use crate::kube::watch::watch;
use crate::telemetry;

/// The time between steps on a gateway that has no other to talk to.
const ALONE: Duration = Duration::from_millis(500);
/// A flood of datagrams must not keep the loop from its steps.
const DATAGRAMS_AT_ONCE: usize = 1024;

impl Coordinator {
    /// Runs until `stop` comes, with the lifetime that the floating addresses get at the end, if any.
    pub async fn run(
        mut self,
        mut local: watch::Receiver<Local>,
        mut stop: oneshot::Receiver<Option<Duration>>,
    ) {
        let api = self.setup.requests.api(&self.setup.namespace);
        let (mut leases, mut buffer) =
            (watch(api, Leases::selection().unmonitored()), vec![0; 1 << 16]);
        let mut wake_at = Instant::now();
        let lifetime = loop {
            let needs_step = tokio::select! {
                lifetime = &mut stop => break lifetime.ok().flatten(),
                Some(event) = leases.next() => !self.leases.apply(event, Now::read()).is_empty(),
                Ok(()) = local.changed() => true,
                Some(finished) = self.tasks.join_next() => self.finish(finished.ok().flatten()),
                _ = or_never(self.port.as_ref().ok().map(|port| port.heartbeats.readable())) => false,
                notice = or_never(self.notices.as_ref().map(|notices| notices.next())) => self.note(notice),
                () = sleep_until(wake_at) => true,
            };
            // After a pause, the queued heartbeats must be read before anything is concluded.
            if self.receive(&mut buffer) || needs_step || Instant::now() >= wake_at {
                self.local = local.borrow_and_update().clone();
                // An agent that applies no revocations falls silent, and its addresses expire.
                let probe_at = if telemetry::stall().is_none() { self.step().await } else { None };
                let pause =
                    if self.members.all.is_empty() { ALONE } else { self.setup.options.interval() };
                let now = Instant::now();
                let times =
                    [Some(self.sent.1), probe_at].into_iter().flatten().filter(|at| *at > now);
                wake_at = times.filter(|_| pause != ALONE).fold(now + pause, Instant::min);
            }
        };
        let now = Instant::now();
        for placed in self.addresses.all() {
            if lifetime.is_some()
                && is_held(&self.addresses, &placed, now)
                && let Err(error) = self.addresses.hold(placed, lifetime).await
            {
                tracing::warn!("{error:#}");
            }
        }
    }

    /// Returns whether a real heartbeat has come.
    fn receive(&mut self, buffer: &mut [u8]) -> bool {
        let (Ok(port), mut has_come) = (&self.port, false) else { return false };
        for _ in 0..DATAGRAMS_AT_ONCE {
            let Ok(length) = port.heartbeats.try_recv(buffer) else { break };
            match self.members.receive(&mut buffer[..length], Instant::now()) {
                Ok(()) => has_come = true,
                Err(refusal) => self.setup.directory.drops.count(refusal),
            }
        }
        has_come
    }

    /// A notice is acted on in the next regular step, since anyone on the link may send many.
    fn note(&mut self, Notice { address, term }: Notice) -> bool {
        let now = Instant::now();
        for (id, local) in &self.local.networks {
            if let Some(network) = self.networks.get_mut(id)
                && local.placed.iter().any(|placed| placed.address == address)
                && network.election.term().is_none_or(|own| own.number != term)
            {
                network.election.note_notice(term, now);
                network.defend(now);
            }
        }
        false
    }

    fn finish(&mut self, finished: Option<Finished>) -> bool {
        let now = Instant::now();
        match finished {
            Some(Finished::Probe { node, began, is_answered }) => {
                let member = self.members.all.get_mut(&node);
                member
                    .into_iter()
                    .for_each(|one| one.liveness.note_result(began, is_answered, now));
            }
            Some(Finished::Request { network, is_claim, result }) => {
                let known = self.networks.get_mut(&network);
                known.into_iter().for_each(|one| one.election.note_answer(result.is_ok(), now));
                match result {
                    Ok(answer) => {
                        if let Some(lease) =
                            NetworkLease::of(&answer.lease).filter(|_| answer.has_swapped)
                        {
                            tracing::info!(
                                "Wireguard {network}: gave its Lease to {}",
                                lease.term.holder
                            );
                            self.takeovers += u64::from(is_claim);
                        }
                        self.leases.remember(answer.lease);
                    }
                    Err(error) => tracing::debug!("Wireguard {network}: {error:#}"),
                }
            }
            None => return false,
        }
        true
    }
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
