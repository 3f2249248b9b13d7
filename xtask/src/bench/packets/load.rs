//! UDP flows that stay open, and take turns to send.

use std::net::SocketAddr;

use anyhow::Result;
use wgnode_lab::site::SERVER;

use super::devices::Device;
use super::frames::{self, Content, ETHERNET_HEADER};
use super::gateway::{Gateway, POD, address, destination};
use super::measure::{Turn, Workload, on_cpus};
use crate::bench::rules::SERVICE;

/// Packets each way in one turn.
const BURST: usize = 1600;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Between {
    PeersAndServer,
    PeersAndService,
    PeersAndAllDestinations,
    PodAndAllDestinations,
}

#[derive(Clone, Copy)]
pub struct Traffic {
    pub is_ipv6: bool,
    pub size: usize,
    pub flows: u32,
    pub between: Between,
    /// The destination port. Each kind of traffic has its own, so that they share no flow.
    pub port: u16,
    pub writers: usize,
}

impl Traffic {
    pub const DEFAULT: Self = Self {
        is_ipv6: false,
        size: 64,
        flows: 64,
        between: Between::PeersAndServer,
        port: 9000,
        writers: 1,
    };

    /// A few flows are spread evenly over the peers. Among many, neighbours in the order of sending
    /// share neither a peer nor a destination, so no cache is warm for them.
    fn ends(&self, flow: u32, peers: u32) -> (SocketAddr, SocketAddr) {
        let peer = if self.flows < peers { flow * peers / self.flows } else { flow % peers };
        let (peer, remote) = (address(peer, self.is_ipv6), destination(7 * flow + flow / peers));
        let (from, to) = match self.between {
            Between::PeersAndServer => (peer, SERVER[usize::from(self.is_ipv6)]),
            Between::PeersAndService => (peer, SERVICE.into()),
            Between::PeersAndAllDestinations => (peer, remote.into()),
            Between::PodAndAllDestinations => (POD.into(), remote.into()),
        };
        ((from, 33_000 + (flow % 997) as u16).into(), (to, self.port).into())
    }
}

pub struct Load<'a> {
    gateway: &'a Gateway,
    /// The device on which requests arrive.
    inside: &'a Device,
    /// One packet of each flow: the requests, and the replies.
    packets: [Vec<Vec<u8>>; 2],
    writers: usize,
}

impl<'a> Load<'a> {
    pub fn open(gateway: &'a Gateway, traffic: Traffic) -> Result<Self> {
        Self::open_from(gateway, &gateway.tunnel, traffic, false)
    }

    /// Sends each flow's first packet, reads it from the uplink, checks it, and answers it.
    /// With `is_corrupt` the kernel drops all later packets at once, which measures the benchmark's
    /// own overhead.
    pub fn open_from(
        gateway: &'a Gateway,
        inside: &'a Device,
        traffic: Traffic,
        is_corrupt: bool,
    ) -> Result<Self> {
        gateway.uplink.discard_over(ETHERNET_HEADER + traffic.size)?;
        let start =
            if traffic.between == Between::PodAndAllDestinations { 0 } else { ETHERNET_HEADER };
        let (mut packets, content) = ([Vec::new(), Vec::new()], Content::Datagram(traffic.size));
        for flow in 0..traffic.flows {
            let (from, to) = traffic.ends(flow, gateway.peers);
            let mut request = frames::frame(from, to, content)?;
            inside.write_all([inside.wrap(&request[start..])].iter())?;
            let (from, to) = gateway.next_request()?;
            let mut reply = frames::frame(to, from, content)?;
            gateway.uplink.write_all([&reply].into_iter())?;
            if is_corrupt {
                [&mut request, &mut reply].into_iter().for_each(|frame| frames::corrupt(frame));
            }
            packets[0].push(inside.wrap(&request[start..]));
            packets[1].push(reply);
        }
        gateway.uplink.discard_over(0)?;
        Ok(Self { gateway, inside, packets, writers: traffic.writers })
    }

    /// How many turns it takes until every flow has sent.
    pub fn turns_for_all(&self) -> usize {
        self.packets[0].len().div_ceil(BURST * self.writers)
    }
}

impl Workload for Load<'_> {
    fn gateway(&self) -> &Gateway {
        self.gateway
    }

    fn devices(&self) -> [&Device; 2] {
        [self.inside, &self.gateway.uplink]
    }

    fn turn(&mut self, number: usize) -> Result<Turn> {
        let burst = |writer| {
            // Two writers share no flow, as two queues of a network card do not.
            let flows = (number * BURST..(number + 1) * BURST)
                .map(|n| (n * self.writers + writer) % self.packets[0].len());
            let send = |way: usize| {
                let packets: Vec<_> = flows.clone().map(|flow| &self.packets[way][flow]).collect();
                self.devices()[way].write_all(packets.into_iter())
            };
            Ok(Turn { spent: [send(0)?, send(1)?], sent: [BURST; 2] })
        };
        Ok(on_cpus(self.writers, &burst)?.into_iter().fold(Turn::default(), Turn::and))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn many_flows_use_every_peer_and_every_destination_and_no_two_are_the_same() {
        let traffic = Traffic {
            flows: 100_000,
            between: Between::PeersAndAllDestinations,
            ..Traffic::DEFAULT
        };
        let flows: HashSet<_> = (0..100_000).map(|flow| traffic.ends(flow, 10_000)).collect();
        let peers: HashSet<_> = flows.iter().map(|(from, _)| from.ip()).collect();
        let destinations: HashSet<_> = flows.iter().map(|(_, to)| to.ip()).collect();
        assert_eq!([flows.len(), peers.len(), destinations.len()], [100_000, 10_000, 10_000]);
    }
}
