//! Carries out the calls of one network, as part of each full pass.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::Result;
use tokio::sync::Notify;
use wgnode_core::Host;
use wgnode_core::desired::Network;
use wgnode_core::endpoint::Endpoint;
use wgnode_core::keys::PublicKey;

use super::call::{Call, Step, step};
use super::names::Names;
use crate::node::closed::ClosedDestinations;
use crate::node::wireguard::{Device, Sessions, Wake};

pub struct Dialer {
    /// The index of the device that the calls were made on.
    device: u32,
    names: Names,
    calls: HashMap<PublicKey, Call>,
    /// The endpoints of the live sessions, as the device was last read.
    connected: HashMap<PublicKey, SocketAddr>,
    /// By the peer's name.
    pub states: BTreeMap<String, DialState>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DialState {
    /// Another gateway has the network.
    Standby,
    Resolving,
    Dialling(SocketAddr),
    /// Why there is no address to dial.
    Failed(String),
}

impl Dialer {
    /// `changed` is notified when a name has other addresses.
    pub fn new(changed: Arc<Notify>) -> Self {
        let (calls, connected, states) = Default::default();
        Self { device: 0, names: Names::new(changed), calls, connected, states }
    }

    pub async fn apply(
        &mut self,
        (network, is_active): (&Network, bool),
        device: &Device,
        closed: &ClosedDestinations,
    ) -> Result<()> {
        if std::mem::replace(&mut self.device, device.index) != device.index {
            self.calls.clear();
        }
        let (mut wanted, mut names) = (HashMap::new(), BTreeSet::new());
        self.states.clear();
        for member in network.members() {
            let Some(endpoint) = &member.endpoint else { continue };
            // A standby follows the names too, so that it dials as soon as it takes over.
            if let Host::Name(name) = &endpoint.host {
                names.insert(name.as_str());
            }
            let found = self.addresses(endpoint, closed);
            match found.and_then(|all| is_active.then_some(all).ok_or(DialState::Standby)) {
                Ok(addresses) => _ = wanted.insert(member.public_key, (&member.name, addresses)),
                Err(state) => _ = self.states.insert(member.name.clone(), state),
            }
        }
        self.names.keep_only(&names);

        // A new call must not disturb a session that a failover has just started.
        let is_new = wanted.keys().any(|peer| !self.calls.contains_key(peer));
        match device.sessions() {
            Some(sessions) => self.note_sessions(sessions, wanted.keys()),
            None if is_new => self.note_sessions(&device.handle().read().await?.1, wanted.keys()),
            None => {}
        }
        let (now, mut resets, mut wakes, mut kept) =
            (Instant::now(), Vec::new(), Vec::new(), Vec::new());
        for peer in wanted.keys().chain(self.calls.keys()).copied().collect::<BTreeSet<_>>() {
            let addresses = wanted.get(&peer).map_or(&[][..], |(_, addresses)| addresses);
            let step =
                step(self.calls.get(&peer), addresses, self.connected.get(&peer).copied(), now);
            if matches!(step, Step::Redial(_) | Step::HangUp) {
                self.calls.remove(&peer);
                self.connected.remove(&peer);
                resets.push(peer);
            }
            let address = match step {
                Step::Wait | Step::HangUp => continue,
                Step::Keepalive(address) => {
                    kept.push(peer);
                    address
                }
                Step::Dial(endpoint) | Step::Redial(endpoint) => {
                    wakes.push(Wake { peer, endpoint, initiates: true });
                    endpoint
                }
            };
            self.calls.insert(peer, Call { address, sent_at: now });
        }
        self.states.extend(wanted.iter().filter_map(|(peer, (name, _))| {
            Some(((*name).clone(), DialState::Dialling(self.calls.get(peer)?.address)))
        }));
        let handle = device.handle();
        handle.reset(&resets).await?;
        handle.wake(&wakes).await?;
        handle.keep_alive(&kept).await
    }

    fn addresses(
        &mut self,
        Endpoint { host, port }: &Endpoint,
        closed: &ClosedDestinations,
    ) -> Result<Vec<SocketAddr>, DialState> {
        let (all, error) = match host {
            Host::Address(address) => (vec![address.to_canonical()], None),
            Host::Name(name) => {
                let found = self.names.get(name);
                (found.addresses, found.error.map(|error| format!("{name}: {error}")))
            }
        };
        let all = all.into_iter().map(|address| SocketAddr::new(address, *port));
        let open: Vec<_> = all.clone().filter(|to| closed.for_endpoint(*to).is_none()).collect();
        if !open.is_empty() {
            return Ok(open);
        }
        let cause = all.filter_map(|to| closed.for_endpoint(to)).next().or(error);
        Err(cause.map_or(DialState::Resolving, DialState::Failed))
    }

    fn note_sessions<'a>(
        &mut self,
        sessions: &Sessions,
        peers: impl Iterator<Item = &'a PublicKey>,
    ) {
        let live = |peer: &PublicKey| {
            let seen = sessions.get(peer)?.seen().filter(|seen| seen.ends > SystemTime::now())?;
            Some((*peer, seen.endpoint))
        };
        self.connected = peers.filter_map(live).collect();
    }
}
