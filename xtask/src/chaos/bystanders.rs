//! Bystanders: clients that send all the time and that no fault is aimed at, so must lose nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use wgnode_lab::client::Client;
use wgnode_lab::traffic::{self, ECHO, Probe};
use wgnode_lab::wait;

/// A datagram counts as lost after this time. The emulated gateway may stall for seconds.
const LOST_AFTER: Duration = Duration::from_secs(5);

/// A stock client with the config that it was first given.
pub struct User {
    pub client: Client,
    pub config: String,
    pub server: IpAddr,
}

impl User {
    /// Waits until the tunnel works. The client is reconfigured to force a handshake, because by
    /// itself it would retry an ended session only after 15 s.
    pub fn reconnect(&self) -> Result<()> {
        wait::until("an answer through the tunnel", Duration::from_secs(60), || {
            let is_answered = || self.client.pings(self.server);
            Ok((is_answered() || self.client.configure(&self.config).is_ok() && is_answered())
                .then_some(()))
        })
    }

    fn probe(&self) -> Result<Probe> {
        let socket = traffic::udp(self.client.host(), 0, (self.server, ECHO))?;
        socket.set_read_timeout(Some(LOST_AFTER))?;
        Probe::paced(socket, Duration::from_millis(20))
    }
}

#[derive(Default)]
pub struct Bystanders {
    /// One client for each network. Its probe is `None` while a fault hits its own gateway.
    users: BTreeMap<&'static str, (User, Option<Probe>)>,
    answered: u64,
}

impl Bystanders {
    pub fn add(&mut self, network: &'static str, user: User) {
        self.users.insert(network, (user, None));
    }

    pub fn user(&self, network: &str) -> &User {
        &self.users[network].0
    }

    /// Returns when a datagram that was sent after this call has been answered.
    pub fn await_round_trip(&self, network: &str) -> Result<()> {
        self.users[network].1.as_ref().context("the bystander is not sending")?.advance(2)
    }

    /// Stops counting the losses of this network's client until the next [`Self::check`].
    pub fn allow_loss(&mut self, network: &str) -> Result<()> {
        let probe = self.users.get_mut(network).and_then(|(_, probe)| probe.take());
        probe.map_or(Ok(()), |probe| self.count(network, probe))
    }

    /// Checks that clients whose loss was allowed can connect again, and that the others lost
    /// nothing.
    pub fn check(&mut self) -> Result<()> {
        let mut ended = Vec::new();
        for (network, (user, probe)) in &mut self.users {
            match probe {
                Some(probe) => probe.advance(2),
                None => user.reconnect(),
            }
            .with_context(|| format!("the bystander of {network}"))?;
            // The new probe starts before the old one ends, so that no moment goes unobserved.
            ended.extend(probe.replace(user.probe()?).map(|probe| (*network, probe)));
        }
        ended.into_iter().try_for_each(|(network, probe)| self.count(network, probe))
    }

    /// Checks only the clients whose loss is not allowed.
    pub fn check_those_unharmed(&mut self) -> Result<()> {
        let harmed: Vec<_> = self.users.extract_if(.., |_, (_, probe)| probe.is_none()).collect();
        let checked = self.check();
        self.users.extend(harmed);
        checked
    }

    fn count(&mut self, network: &str, probe: Probe) -> Result<()> {
        let tally = probe.finish()?;
        self.answered += tally.answered;
        ensure!(tally.lost == 0, "the bystander of {network} lost {} datagrams", tally.lost);
        Ok(())
    }

    pub fn answered(&self) -> u64 {
        self.answered
    }
}
