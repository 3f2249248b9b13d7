//! Flows through one gateway, and what their packets cost.

use std::fs::File;
use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::time::{ClockId, clock_gettime};
use wgnode_lab::site::{GATEWAY, SERVER};

use super::rig::{Path, Rig, UPLINK, address};
use super::{devices, frames};
use crate::bench::rules::SERVICE;

#[derive(Clone, Copy)]
pub struct Traffic {
    pub is_ipv6: bool,
    pub size: usize,
    pub flows: u32,
    pub is_to_service: bool,
    /// Keeps these flows apart from those of other traffic.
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
    pub rig: &'a Rig,
    /// From the peer, and back.
    pub packets: [Vec<Vec<u8>>; 2],
}

impl<'a> Load<'a> {
    /// Sends each flow's first packet, reads it from the uplink, checks it, and makes its reply.
    pub fn open(rig: &'a Rig, traffic: Traffic) -> Result<Self> {
        devices::remove_sink(&rig.node, UPLINK)?;
        let (mut packets, mut frame) = ([Vec::new(), Vec::new()], [0; 2048]);
        for flow in 0..traffic.flows {
            let request = traffic.request(flow, rig.peers)?;
            (&rig.tunnel.2).write_all(&request)?;
            let (from, to) = loop {
                let length = (&rig.uplink)
                    .read(&mut frame)
                    .with_context(|| format!("{:?}: flow {flow} did not leave", rig.path))?;
                if let Some(ends) = frames::ends_of(&frame[..length])? {
                    break ends;
                }
            };
            ensure!(
                GATEWAY.contains(&from.ip()) == (rig.path != Path::Forwarding),
                "{:?}: the source is {from}",
                rig.path
            );
            packets[0].push(request);
            packets[1].push(frames::frame(to, from, traffic.size)?);
        }
        devices::make_sink(&rig.node, UPLINK)?;
        Ok(Self { rig, packets })
    }

    /// The same packets, but dropped at once: the cost of the harness.
    pub fn spoiled(mut self) -> Self {
        self.packets[0].iter_mut().for_each(|packet| frames::spoil(packet));
        self.packets[1]
            .iter_mut()
            .for_each(|frame| frames::spoil(&mut frame[frames::ETHERNET_HEADER..]));
        self
    }

    /// Sends the packets of `flows` each way, and returns the CPU time that each way took.
    pub fn burst(&self, flows: impl Iterator<Item = usize> + Clone) -> Result<[Duration; 2]> {
        let send = |way: usize, device| {
            write_all(device, flows.clone().map(|flow| &self.packets[way][flow]))
        };
        Ok([send(0, &self.rig.tunnel.2)?, send(1, &self.rig.uplink)?])
    }

    /// How many packets have left by the right device, each way.
    pub fn delivered(&self) -> Result<[u64; 2]> {
        let (host, tunnel, _) = &self.rig.tunnel;
        Ok([devices::sunk(&self.rig.node, UPLINK)?, devices::sunk(host, tunnel)?])
    }
}

/// Returns the CPU time that it took.
pub fn write_all<'a>(
    mut device: &File,
    mut packets: impl Iterator<Item = &'a Vec<u8>>,
) -> Result<Duration> {
    let clock = || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from);
    let started = clock()?;
    packets.try_for_each(|packet| device.write_all(packet))?;
    Ok(clock()? - started)
}
