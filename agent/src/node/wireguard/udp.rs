//! The userspace device's UDP socket. It answers each client from the address that the client sent
//! to, as the kernel's WireGuard does. gotatun's own lets the route pick the source, and a client's
//! firewall then drops the answers of a gateway that has several addresses.

use std::collections::HashMap;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gotatun::packet::{Packet, PacketBufPool};
use gotatun::udp::socket::{UdpSocket, UdpSocketFactory};
use gotatun::udp::{UdpRecv, UdpSend, UdpTransportFactory, UdpTransportFactoryParams};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg,
    sendmmsg, setsockopt, sockopt,
};
use tokio::io::Interest;

const SOCKET_BUFFER: usize = 7 << 20;
/// The most datagrams in one system call, and the size of one that GRO has merged.
const BATCH: usize = 64;
const LARGEST: usize = 1 << 16;
/// Anyone can send a datagram, so only this many clients' addresses are kept, in each of two maps.
const MOST_CLIENTS: usize = 1 << 16;

pub struct StickyUdp;

impl UdpTransportFactory for StickyUdp {
    type Send = StickySocket;
    type Recv = StickySocket;

    async fn bind(
        &mut self,
        params: &UdpTransportFactoryParams,
    ) -> io::Result<(StickySocket, StickySocket)> {
        let size = Some(SOCKET_BUFFER);
        let (socket, _) = UdpSocketFactory { recv_buffer_size: size, send_buffer_size: size }
            .bind(params)
            .await?;
        // On a dual-stack socket, the IPv6 option covers both families.
        let is_ipv6 = socket.local_addr()?.is_ipv6();
        match is_ipv6 {
            true => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
            false => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        }
        let socket = StickySocket { socket, sources: Arc::default() };
        Ok((socket.clone(), socket))
    }
}

#[derive(Clone)]
pub struct StickySocket {
    socket: UdpSocket,
    sources: Arc<Mutex<Sources>>,
}

/// The address that each client last sent to. When `recent` is full it replaces `older`.
#[derive(Default)]
struct Sources {
    recent: HashMap<SocketAddr, IpAddr>,
    older: HashMap<SocketAddr, IpAddr>,
}

impl Sources {
    fn note(&mut self, client: SocketAddr, own: IpAddr) {
        if self.recent.len() >= MOST_CLIENTS {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(client, own);
    }

    fn of(&self, client: &SocketAddr) -> Option<IpAddr> {
        self.recent.get(client).or_else(|| self.older.get(client)).copied()
    }
}

impl StickySocket {
    fn sources(&self) -> MutexGuard<'_, Sources> {
        self.sources.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns how many of the packets were sent.
    fn send_from(
        &self,
        source: Option<IpAddr>,
        packets: &[(Packet, SocketAddr)],
    ) -> io::Result<usize> {
        let (v4, v6);
        let (control, space) = match source {
            Some(IpAddr::V4(source)) => {
                let address =
                    |address: Ipv4Addr| libc::in_addr { s_addr: address.to_bits().to_be() };
                v4 = libc::in_pktinfo {
                    ipi_ifindex: 0,
                    ipi_spec_dst: address(source),
                    ipi_addr: address(Ipv4Addr::UNSPECIFIED),
                };
                (
                    Some(ControlMessage::Ipv4PacketInfo(&v4)),
                    Some(nix::cmsg_space!(libc::in_pktinfo)),
                )
            }
            Some(IpAddr::V6(source)) => {
                v6 = libc::in6_pktinfo {
                    ipi6_ifindex: 0,
                    ipi6_addr: libc::in6_addr { s6_addr: source.octets() },
                };
                (
                    Some(ControlMessage::Ipv6PacketInfo(&v6)),
                    Some(nix::cmsg_space!(libc::in6_pktinfo)),
                )
            }
            None => (None, None),
        };
        let payloads: Vec<_> = packets.iter().map(|(packet, _)| [IoSlice::new(packet)]).collect();
        let targets: Vec<_> =
            packets.iter().map(|(_, to)| Some(SockaddrStorage::from(*to))).collect();
        let (fd, mut headers) =
            (self.socket.socket().as_raw_fd(), MultiHeaders::preallocate(packets.len(), space));
        Ok(sendmmsg(
            fd,
            &mut headers,
            &payloads,
            &targets,
            control.as_slice(),
            MsgFlags::MSG_DONTWAIT,
        )?
        .count())
    }

    fn receive(
        &self,
        buffer: &mut [u8],
        pool: &PacketBufPool,
        packets: &mut Vec<(Packet, SocketAddr)>,
    ) -> io::Result<()> {
        let mut parts: Vec<_> =
            buffer.chunks_mut(LARGEST).map(|part| [IoSliceMut::new(part)]).collect();
        let space = nix::cmsg_space!(i32, libc::in6_pktinfo);
        let mut headers = MultiHeaders::<SockaddrStorage>::preallocate(parts.len(), Some(space));
        let fd = self.socket.socket().as_raw_fd();
        let received = recvmmsg(fd, &mut headers, &mut parts, MsgFlags::MSG_DONTWAIT, None)?;
        let mut sources = self.sources();
        for message in received {
            let Some((bytes, client)) =
                message.iovs().next().zip(message.address.and_then(socket_address))
            else {
                continue;
            };
            let mut segment = bytes.len();
            for control in message.cmsgs()? {
                match control {
                    ControlMessageOwned::UdpGroSegments(size @ 1..) => segment = size as usize,
                    ControlMessageOwned::Ipv4PacketInfo(info) => {
                        sources.note(
                            client,
                            Ipv4Addr::from_bits(u32::from_be(info.ipi_addr.s_addr)).into(),
                        );
                    }
                    ControlMessageOwned::Ipv6PacketInfo(info) => {
                        sources.note(client, IpAddr::from(info.ipi6_addr.s6_addr).to_canonical());
                    }
                    _ => {}
                }
            }
            for part in bytes.chunks(segment.max(1)) {
                let mut packet = pool.get();
                packet.buf_mut().clear();
                packet.buf_mut().extend_from_slice(part);
                packets.push((packet, client));
            }
        }
        Ok(())
    }
}

fn socket_address(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|address| SocketAddr::from(*address));
    let mut address = v4.or_else(|| address.as_sockaddr_in6().map(|address| (*address).into()))?;
    address.set_ip(address.ip().to_canonical());
    Some(address)
}

impl UdpSend for StickySocket {
    type SendManyBuf = ();

    async fn send_to(&self, packet: Packet, destination: SocketAddr) -> io::Result<()> {
        self.send_many_to(&mut (), &mut vec![(packet, destination)]).await
    }

    /// A packet that cannot be sent is dropped, so that one unreachable client harms no other.
    async fn send_many_to(
        &self,
        (): &mut (),
        packets: &mut Vec<(Packet, SocketAddr)>,
    ) -> io::Result<()> {
        let mut rest = &packets[..];
        while let Some((_, first)) = rest.first() {
            let (source, count) = {
                let sources = self.sources();
                let source = sources.of(first);
                (
                    source,
                    rest.iter()
                        .take_while(|(_, to)| to == first || sources.of(to) == source)
                        .count(),
                )
            };
            let send = || match self.send_from(source, &rest[..count]) {
                // The node may have lost that address.
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                    self.send_from(None, &rest[..1])
                }
                result => result,
            };
            let sent = self.socket.socket().async_io(Interest::WRITABLE, send).await;
            rest = &rest[sent.unwrap_or(1).max(1)..];
        }
        packets.clear();
        Ok(())
    }

    fn max_number_of_packets_to_send(&self) -> usize {
        BATCH
    }

    fn local_addr(&self) -> io::Result<Option<SocketAddr>> {
        self.socket.local_addr().map(Some)
    }
}

impl UdpRecv for StickySocket {
    type RecvManyBuf = Vec<u8>;

    async fn recv_from(&mut self, pool: &mut PacketBufPool) -> io::Result<(Packet, SocketAddr)> {
        self.socket.recv_from(pool).await
    }

    async fn recv_many_from(
        &mut self,
        buffer: &mut Vec<u8>,
        pool: &mut PacketBufPool,
        packets: &mut Vec<(Packet, SocketAddr)>,
    ) -> io::Result<()> {
        if buffer.is_empty() {
            // Zeroed memory takes no room until it is written.
            *buffer = vec![0; BATCH * LARGEST];
        }
        self.socket
            .socket()
            .async_io(Interest::READABLE, || self.receive(buffer, pool, packets))
            .await
    }
}
