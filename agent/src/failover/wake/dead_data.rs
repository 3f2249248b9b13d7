//! Hears the packets that clients send in sessions of the last gateway.
//!
//! A raw socket gets a copy of each datagram as WireGuard does: after kube-proxy's NAT, and only if it
//! is for this host, which a frame that a switch has flooded is not.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use etherparse::{Ipv4HeaderSlice, UdpHeader};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn6, recvmsg, setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use wgnode_core::pool::Family;

use crate::node::datapath::FailoverMaps;

pub struct DeadData {
    pub index: u32,
    pub client: SocketAddr,
    pub gateway: SocketAddr,
}

pub struct Listener {
    socket: AsyncFd<Socket>,
    family: Family,
}

impl Listener {
    pub fn open(family: Family, maps: &FailoverMaps) -> io::Result<Self> {
        let domain = if family == Family::V4 { Domain::IPV4 } else { Domain::IPV6 };
        let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::UDP))?;
        maps.filter_dead_data(&socket)?;
        if family == Family::V6 {
            setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
        }
        // SAFETY: the socket owns its descriptor, and is never replaced.
        Ok(Self { socket: unsafe { AsyncFd::register(socket) }?, family })
    }

    pub async fn next(&self) -> DeadData {
        loop {
            if let Ok(Some(data)) =
                self.socket.async_io(Interest::READABLE, |socket| self.read(socket)).await
            {
                return data;
            }
        }
    }

    fn read(&self, socket: &Socket) -> io::Result<Option<DeadData>> {
        let (mut bytes, mut control) = ([0; 96], nix::cmsg_space!(libc::in6_pktinfo));
        let mut parts = [IoSliceMut::new(&mut bytes)];
        let message = recvmsg::<SockaddrIn6>(
            socket.as_raw_fd(),
            &mut parts,
            Some(&mut control),
            MsgFlags::empty(),
        )?;
        let own = message.cmsgs()?.find_map(|control| match control {
            ControlMessageOwned::Ipv6PacketInfo(info) => Some(IpAddr::from(info.ipi6_addr.s6_addr)),
            _ => None,
        });
        let (sender, length) = (message.address, message.bytes);
        let bytes = &bytes[..length];
        Ok(match self.family {
            Family::V6 => sender.zip(own).and_then(|(from, to)| parse(from.ip().into(), to, bytes)),
            Family::V4 => Ipv4HeaderSlice::from_slice(bytes).ok().and_then(|header| {
                let (from, to) = (header.source_addr().into(), header.destination_addr().into());
                parse(from, to, &bytes[header.slice().len()..])
            }),
        })
    }
}

fn parse(from: IpAddr, to: IpAddr, datagram: &[u8]) -> Option<DeadData> {
    let (header, message) = UdpHeader::from_slice(datagram).ok()?;
    Some(DeadData {
        index: u32::from_le_bytes(*message.get(4..)?.first_chunk()?),
        client: SocketAddr::new(from, header.source_port),
        gateway: SocketAddr::new(to, header.destination_port),
    })
}
