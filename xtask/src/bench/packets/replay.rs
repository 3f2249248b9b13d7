//! Sends a script's packets through one gateway, and answers each flow at its translated address.

use std::collections::HashMap;
use std::net::SocketAddr;

use anyhow::{Result, ensure};

use super::devices::Device;
use super::frames::{self, Content, ETHERNET_HEADER, LONGEST_OPENING};
use super::gateway::{Gateway, Path};
use super::measure::{Turn, Workload, on_cpus};
use super::script::{Flow, Packets};

pub struct Replay<'a> {
    gateway: &'a Gateway,
    script: &'a dyn Fn(usize) -> Packets,
    /// The source with which each flow's first packet left.
    sources: HashMap<Flow, SocketAddr>,
    pub packets: usize,
}

impl<'a> Replay<'a> {
    /// On a gateway that only forwards, all packets are corrupted, which measures the benchmark's own
    /// overhead.
    pub fn new(gateway: &'a Gateway, script: &'a dyn Fn(usize) -> Packets) -> Result<Self> {
        gateway.uplink.discard_over(LONGEST_OPENING)?;
        Ok(Self { gateway, script, sources: HashMap::new(), packets: 0 })
    }

    pub fn flows(&self) -> usize {
        self.sources.len()
    }

    fn is_harness(&self) -> bool {
        self.gateway.path == Path::Forwarding
    }

    fn frame(&self, from: SocketAddr, to: SocketAddr, content: Content) -> Result<Vec<u8>> {
        let mut frame = frames::frame(from, to, content)?;
        if self.is_harness() {
            frames::corrupt(&mut frame);
        }
        Ok(frame)
    }
}

impl Workload for Replay<'_> {
    fn gateway(&self) -> &Gateway {
        self.gateway
    }

    fn devices(&self) -> [&Device; 2] {
        [&self.gateway.tunnel, &self.gateway.uplink]
    }

    fn turn(&mut self, number: usize) -> Result<Turn> {
        let (Gateway { tunnel, uplink, .. }, script) = (self.gateway, (self.script)(number));
        let send = |device: &Device, packets: Vec<Vec<u8>>| {
            anyhow::Ok(on_cpus(1, &|_| device.write_all(packets.iter()))?[0])
        };
        let [requests, replies] = script;

        let request = |(flow, content): &(Flow, Content)| {
            Ok(tunnel.wrap(&self.frame(flow.peer, flow.server, *content)?[ETHERNET_HEADER..]))
        };
        let outbound = send(tunnel, requests.iter().map(request).collect::<Result<_>>()?)?;
        for (flow, _) in
            requests.iter().filter(|(_, content)| !matches!(content, Content::Segment { .. }))
        {
            let (from, to) = match self.is_harness() {
                true => (flow.peer, flow.server),
                false => self.gateway.next_request()?,
            };
            ensure!(
                to == flow.server,
                "{:?} dropped the first packet of {flow:?}",
                self.gateway.path
            );
            self.sources.insert(*flow, from);
        }
        let reply = |(flow, content): &(Flow, Content)| {
            self.frame(flow.server, self.sources[flow], *content)
        };
        let inbound = send(uplink, replies.iter().map(reply).collect::<Result<_>>()?)?;
        self.packets += requests.len() + replies.len();
        Ok(Turn { spent: [outbound, inbound], sent: [requests.len(), replies.len()] })
    }
}
