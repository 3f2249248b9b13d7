//! Reads the NAT mappings of a network's masquerade address on one gateway, and writes them on another.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use aya::maps::{HashMap, MapData};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use wgnode_abi::flow::{Flow, NODE, Owner, PORTS, Tuple, is_dns};
use wgnode_abi::{Address, SECOND, V4, V6, protocol};
use wgnode_core::alias::Alias;

use super::clock::now;
use super::conntrack::Conntrack;
use super::maps::{HasMaps, Maps};
use super::pins::Pins;
use crate::node::model::ServedDevice;

/// A flow in terms that mean the same on every gateway.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    pub peer: u64,
    pub protocol: u8,
    /// As the peer knows itself, without an alias.
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// What the peer has addressed, if that is not `destination`: a Service.
    pub service: Option<SocketAddr>,
    pub translated: SocketAddr,
    pub idle_seconds: u32,
    /// The flow's `outbound_ended` and `inbound_ended`.
    pub ended: [u8; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum FlowKey {
    V4(Tuple<V4>),
    V6(Tuple<V6>),
}

pub struct Mappings {
    maps: Arc<Maps>,
    v4: Mutex<Tables<V4>>,
    v6: Mutex<Tables<V6>>,
}

struct Tables<A: HasMaps> {
    flows: HashMap<MapData, Tuple<A>, Flow<A>>,
    ports: HashMap<MapData, Tuple<A>, Owner<A>>,
    conntrack: Conntrack,
}

impl Mappings {
    pub(super) fn open(pins: &Pins, maps: Arc<Maps>) -> Result<Self> {
        Ok(Self { maps, v4: Mutex::new(Tables::open(pins)?), v6: Mutex::new(Tables::open(pins)?) })
    }

    /// Visits the network's flows that have been answered, and are not closed.
    pub fn for_each(
        &self,
        network: &ServedDevice,
        mut visit: impl FnMut(FlowKey),
    ) -> io::Result<()> {
        fn scan<A: HasMaps>(
            maps: &Maps,
            network: &ServedDevice,
            mut visit: impl FnMut(Tuple<A>),
        ) -> io::Result<()> {
            A::maps(maps).for_each_flow(|key, flow| {
                if flow.is_answered() && !flow.is_closed() && is_replicated(network, &key, &flow) {
                    visit(key);
                }
            })
        }
        if network.floating.masquerade.is_empty() {
            return Ok(());
        }
        scan(&self.maps, network, |key| visit(FlowKey::V4(key)))?;
        scan(&self.maps, network, |key| visit(FlowKey::V6(key)))
    }

    /// The network's flow that has this tuple in either direction.
    pub fn read(&self, network: &ServedDevice, key: FlowKey) -> Option<Mapping> {
        match key {
            FlowKey::V4(tuple) => self.v4.lock().read(network, tuple),
            FlowKey::V6(tuple) => self.v6.lock().read(network, tuple),
        }
    }

    /// Opens, renews or ends the flow. `None` if this node has no such peer or address.
    pub fn write(&self, network: &ServedDevice, mapping: &Mapping) -> Result<Option<FlowKey>> {
        Ok(match mapping.source.is_ipv4() {
            true => self.v4.lock().write(&self.maps, network, mapping)?.map(FlowKey::V4),
            false => self.v6.lock().write(&self.maps, network, mapping)?.map(FlowKey::V6),
        })
    }

    pub fn remove(&self, key: FlowKey) {
        match key {
            FlowKey::V4(key) => self.v4.lock().remove(&key),
            FlowKey::V6(key) => self.v6.lock().remove(&key),
        }
    }
}

/// A lost DNS query or echo is simply sent again.
fn is_replicated<A: Address>(network: &ServedDevice, key: &Tuple<A>, flow: &Flow<A>) -> bool {
    flow.peer != NODE
        && network.floating.masquerade.contains(&flow.address.ip())
        && PORTS.contains(&u16::from_be(flow.port))
        && (key.is(protocol::TCP) || key.is(protocol::UDP))
        && !is_dns(key.protocol, key.destination_port)
}

fn ends<A: Address>(key: &Tuple<A>) -> [SocketAddr; 2] {
    [(key.source, key.source_port), (key.destination, key.destination_port)]
        .map(|(address, port)| SocketAddr::new(address.ip(), u16::from_be(port)))
}

impl Mapping {
    fn of<A: Address>(key: &Tuple<A>, flow: &Flow<A>, alias: Option<Alias>, now: u64) -> Self {
        let [mut source, destination] = ends(key);
        if let Some(Alias { pool, range }) = alias {
            source.set_ip(Alias { pool: range, range: pool }.on_node(source.ip()));
        }
        Self {
            peer: flow.peer,
            protocol: key.protocol as u8,
            source,
            destination,
            service: None,
            translated: SocketAddr::new(flow.address.ip(), u16::from_be(flow.port)),
            idle_seconds: (now.saturating_sub(flow.last_seen()) / SECOND) as u32,
            ended: [flow.outbound_ended, flow.inbound_ended],
        }
    }

    /// The flow has no slot yet. `None` if the addresses are of different families.
    fn flow<A: Address>(&self, alias: Option<Alias>, now: u64) -> Option<(Tuple<A>, Flow<A>)> {
        let source = alias.map_or(self.source.ip(), |alias| alias.on_node(self.source.ip()));
        let key = Tuple {
            source: A::from_ip(source)?,
            destination: A::from_ip(self.destination.ip())?,
            source_port: self.source.port().to_be(),
            destination_port: self.destination.port().to_be(),
            protocol: self.protocol.into(),
        };
        // A node that has just booted cannot express a long idle time, and 0 would mean unanswered.
        let seen_at = now.saturating_sub(u64::from(self.idle_seconds) * SECOND).max(1);
        let flow = Flow {
            peer: self.peer,
            sent_at: seen_at,
            answered_at: seen_at,
            port: self.translated.port().to_be(),
            outbound_ended: self.ended[0],
            inbound_ended: self.ended[1],
            address: A::from_ip(self.translated.ip())?,
            ..Flow::default()
        };
        Some((key, flow))
    }
}

impl<A: HasMaps> Tables<A> {
    fn open(pins: &Pins) -> Result<Self> {
        let (flows, ports) = (pins.map_of::<A, _>("flows")?, pins.map_of::<A, _>("ports")?);
        Ok(Self { flows, ports, conntrack: Conntrack::default() })
    }

    fn read(&mut self, network: &ServedDevice, tuple: Tuple<A>) -> Option<Mapping> {
        let is_reply = network.floating.masquerade.contains(&tuple.destination.ip());
        let key = if is_reply { self.ports.get(&tuple, 0).ok()?.flow(&tuple) } else { tuple };
        let flow =
            self.flows.get(&key, 0).ok().filter(|flow| is_replicated(network, &key, flow))?;
        let ([source, destination], mapping) =
            (ends(&key), Mapping::of(&key, &flow, network.alias, now()));
        let addressed = (!flow.is_closed())
            .then(|| self.conntrack.addressed(mapping.protocol, source, destination));
        Some(Mapping { service: addressed.flatten().filter(|to| *to != destination), ..mapping })
    }

    fn write(
        &mut self,
        maps: &Maps,
        network: &ServedDevice,
        mapping: &Mapping,
    ) -> Result<Option<Tuple<A>>> {
        let known = mapping.flow(network.alias, now()).and_then(|(key, flow): (Tuple<A>, _)| {
            let peer = A::maps(maps).peer_at(key.source)?;
            let placed =
                network.placed.iter().find(|placed| placed.address == flow.address.ip())?;
            (peer.id == flow.peer
                && peer.device == network.index
                && is_replicated(network, &key, &flow))
            .then_some((key, Flow { slot: peer.slot, ..flow }, placed.link))
        });
        let Some((key, flow, uplink)) = known else { return Ok(None) };
        let reply = key.reply_to(flow.address, flow.port);
        if flow.is_closed() || self.flows.get(&key, 0).is_ok_and(|old| !old.has_port_of(&reply)) {
            self.remove(&key);
        }
        if flow.is_closed() {
            return Ok(Some(key));
        }
        // The active gateway has given this port to the flow, so an earlier one that had it is over.
        if let Some(earlier) = self.ports.get(&reply, 0).ok().map(|owner| owner.flow(&reply))
            && earlier != key
            && self.flows.get(&earlier, 0).is_ok_and(|earlier| earlier.has_port_of(&reply))
        {
            self.remove(&earlier);
        }
        let taken_at = (now() / SECOND) as u32;
        let owner =
            Owner { address: key.source, port: key.source_port, padding: 0, uplink, taken_at };
        let has_room =
            self.ports.insert(reply, owner, 0).and_then(|()| self.flows.insert(key, flow, 0));
        ensure!(has_room.is_ok(), "the NAT's table is full");
        let [source, destination] = ends(&key);
        self.conntrack.establish(mapping.protocol, source, destination, mapping.service)?;
        Ok(Some(key))
    }

    /// As in the programs, only whoever removes a flow frees its port.
    fn remove(&mut self, key: &Tuple<A>) {
        if let Ok(flow) = super::syscall::take(&self.flows, key) {
            self.ports.remove(&key.reply_to(flow.address, flow.port)).ok();
            self.conntrack.delete(&key.reversed());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::testing::{pool, tcp, v4};

    #[test]
    fn a_flow_arrives_under_the_standbys_own_alias_and_clock() {
        let alias = |range| Some(Alias { pool: pool("10.8.0.0/24"), range: pool(range) });
        let (address, port, answered_at) = (v4("192.0.2.9"), 12_345u16.to_be(), 900 * SECOND);
        let flow =
            Flow { peer: 7, address, port, answered_at, inbound_ended: 1, ..Flow::default() };
        let key = tcp("250.0.0.2:4000", "192.0.2.2:22");
        let mapping = Mapping::of(&key, &flow, alias("250.0.0.0/24"), 1000 * SECOND);
        assert_eq!(mapping.source.to_string(), "10.8.0.2:4000");

        let (key, copy) = mapping.flow::<V4>(alias("250.0.1.0/24"), 5000 * SECOND).unwrap();
        assert_eq!(key, tcp("250.0.1.2:4000", "192.0.2.2:22"));
        assert_eq!((copy.address, copy.port, copy.inbound_ended), (address, port, 1));
        assert_eq!(copy.last_seen(), 4900 * SECOND);
        assert!(mapping.flow::<V4>(None, SECOND).unwrap().1.is_answered());
        assert!(mapping.flow::<V6>(None, SECOND).is_none());
    }
}
