//! The agent's handle on the failover, which runs on tasks of its own: a long pass delays no heartbeat.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::stream::{BoxStream, StreamExt, unfold};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;
use wgnode_api::Wireguard;
use wgnode_core::floating::FloatingAddresses;

use super::coordinator::{Coordinator, Setup};
use super::local::{Local, LocalNetwork, Outcome};
use super::options::Options;
use super::replication::{Directory, feed};
use super::status::FailoverStatus;
use crate::kube::client::Requests;
use crate::node::Gateway;
use crate::node::floating::{HeldAddresses, Placed};
use crate::node::topology::{self, Topology};

const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Failover {
    local: watch::Sender<Local>,
    outcome: watch::Receiver<Outcome>,
    status: watch::Receiver<FailoverStatus>,
    stop: oneshot::Sender<Option<Duration>>,
    coordinator: JoinHandle<()>,
    _feed: JoinSet<std::io::Result<()>>,
}

impl Failover {
    /// `remembered` are the networks of the last agent. Their addresses are renewed from now on, since
    /// the first pass may take longer than those last.
    pub fn start(
        (node, namespace): (&str, &str),
        options: Options,
        requests: Requests,
        gateway: &mut Gateway,
        remembered: impl Iterator<Item = Wireguard>,
    ) -> Result<Self> {
        let (maps, events) = gateway.open_failover()?;
        let directory = Arc::new(Directory {
            maps,
            drops: <_>::default(),
            pairings: <_>::default(),
            replicas: <_>::default(),
        });
        let addresses = HeldAddresses::adopt(topology::connect()?, &Topology::read()?);
        let networks = remembered.map(|wireguard| {
            let floating = FloatingAddresses::recorded(&wireguard);
            let is_its = |placed: &Placed| floating.iter().any(|(_, own)| own == placed.address);
            let placed = addresses.all().into_iter().filter(is_its).collect();
            (wireguard.id(), LocalNetwork { placed, ..LocalNetwork::default() })
        });
        let (local, locals) =
            watch::channel(Local { networks: networks.collect(), ..Local::default() });
        let ((outcomes, outcome), (statuses, status)) =
            (watch::channel(<_>::default()), watch::channel(<_>::default()));
        let mut _feed = JoinSet::new();
        _feed.spawn(feed(events, Arc::clone(&directory)));
        let (node, namespace) = (node.to_owned(), namespace.to_owned());
        let setup = Setup {
            node,
            namespace,
            options,
            requests,
            directory,
            outcome: outcomes,
            status: statuses,
        };
        let (stop, stopping) = oneshot::channel();
        let coordinator = tokio::spawn(Coordinator::new(setup, addresses)?.run(locals, stopping));
        Ok(Self { local, outcome, status, stop, coordinator, _feed })
    }

    pub fn describe(&self, local: Local) {
        self.local.send_modify(|last| *last = Local { is_leaving: last.is_leaving, ..local });
    }

    /// Each new outcome.
    pub fn outcomes(&self) -> BoxStream<'static, Outcome> {
        let next = async |mut outcomes: watch::Receiver<Outcome>| {
            outcomes.changed().await.ok()?;
            let outcome = outcomes.borrow_and_update().clone();
            Some((outcome, outcomes))
        };
        unfold(self.outcome.clone(), next).boxed()
    }

    pub fn status(&self) -> watch::Receiver<FailoverStatus> {
        self.status.clone()
    }

    /// Gives each network that this node holds to a standby that is ready, and claims none any more.
    pub async fn leave(&mut self) {
        self.local.send_modify(|local| local.is_leaving = true);
        timeout(HANDOVER_TIMEOUT, self.outcome.wait_for(|outcome| outcome.has_left)).await.ok();
    }

    /// The floating addresses stay for `lifetime`, or else for what is left of their last.
    pub async fn stop(self, lifetime: Option<Duration>) {
        self.stop.send(lifetime).ok();
        self.coordinator.await.ok();
    }
}
