//! Flows through one gateway, and what their packets cost.

use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::time::{ClockId, clock_gettime};
use wgnode_lab::site::{GATEWAY, SERVER};

use super::gateway::{Gateway, Path, UPLINK, address};
use super::{devices, frames};
use crate::bench::rules::SERVICE;

#[derive(Clone, Copy)]
pub struct Traffic {
    pub is_ipv6: bool,
    pub size: usize,
    pub flows: u32,
    pub is_to_service: bool,
    /// The first destination port. Each kind of traffic has its own, so that they share no flow.
    pub first_port: u16,
}

impl Traffic {
    /// The flows are spread evenly over the peers, and 1,000 at most go to one port.
    pub fn request(&self, flow: u32, peers: u32) -> Result<Vec<u8>> {
        let peer = (u64::from(flow) * u64::from(peers) / u64::from(self.flows)) as u32;
        let from = SocketAddr::new(address(peer, self.is_ipv6), 30_000 + (flow % 1000) as u16);
        let server =
            if self.is_to_service { SERVICE.into() } else { SERVER[usize::from(self.is_ipv6)] };
        frames::packet(from, (server, self.first_port + (flow / 1000) as u16).into(), self.size)
    }
}

pub struct Load<'a> {
    pub gateway: &'a Gateway,
    /// One packet of each flow: the requests from the peers, and the replies.
    pub packets: [Vec<Vec<u8>>; 2],
}

impl<'a> Load<'a> {
    /// Sends each flow's first packet, reads it from the uplink, checks it, and makes its reply.
    pub fn open(gateway: &'a Gateway, traffic: Traffic) -> Result<Self> {
        devices::remove_sink(&gateway.node, UPLINK)?;
        let (mut packets, mut frame) = ([Vec::new(), Vec::new()], [0; 2048]);
        for flow in 0..traffic.flows {
            let request = traffic.request(flow, gateway.peers)?;
            (&gateway.tunnel.2).write_all(&request)?;
            let (from, to) = loop {
                let length = (&gateway.uplink)
                    .read(&mut frame)
                    .with_context(|| format!("{:?}: flow {flow} did not leave", gateway.path))?;
                if let Some(ends) = frames::endpoints_of(&frame[..length])? {
                    break ends;
                }
            };
            ensure!(
                GATEWAY.contains(&from.ip()) == (gateway.path != Path::Forwarding),
                "{:?}: the source is {from}",
                gateway.path
            );
            packets[0].push(request);
            packets[1].push(frames::frame(to, from, traffic.size)?);
        }
        devices::make_sink(&gateway.node, UPLINK)?;
        Ok(Self { gateway, packets })
    }

    /// Corrupts the packets so that the kernel drops them at once. Sending those measures the
    /// benchmark's own overhead.
    pub fn corrupted(mut self) -> Self {
        self.packets[0].iter_mut().for_each(|packet| frames::corrupt(packet));
        self.packets[1]
            .iter_mut()
            .for_each(|frame| frames::corrupt(&mut frame[frames::ETHERNET_HEADER..]));
        self
    }

    /// Sends the packets of `flows` in each direction, and returns the CPU time that each direction took.
    pub fn burst(&self, flows: impl Iterator<Item = usize> + Clone) -> Result<[Duration; 2]> {
        let send = |direction: usize, device| {
            write_all(device, flows.clone().map(|flow| &self.packets[direction][flow]))
        };
        Ok([send(0, &self.gateway.tunnel.2)?, send(1, &self.gateway.uplink)?])
    }

    /// How many packets have left by the right device, in each direction.
    pub fn delivered(&self) -> Result<[u64; 2]> {
        let (host, tunnel, _) = &self.gateway.tunnel;
        Ok([devices::discarded(&self.gateway.node, UPLINK)?, devices::discarded(host, tunnel)?])
    }
}

/// Writes the packets to the device, and returns the CPU time that this thread spent on it.
pub fn write_all<'a>(
    mut device: &File,
    mut packets: impl Iterator<Item = &'a Vec<u8>>,
) -> Result<Duration> {
    let clock = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
    let started = clock()?;
    packets.try_for_each(|packet| device.write_all(packet))?;
    Ok(clock()? - started)
}
