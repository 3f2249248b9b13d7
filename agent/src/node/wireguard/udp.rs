//! The userspace device's UDP socket. It answers each client from the address that the client sent
//! to, as the kernel's WireGuard does. gotatun's own lets the route pick the source, and a client's
//! firewall then drops the answers of a gateway that has several addresses.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use gotatun::packet::{Packet, PacketBufPool};
use gotatun::udp::socket::{UdpSocket, UdpSocketFactory};
use gotatun::udp::{UdpRecv, UdpSend, UdpTransportFactory, UdpTransportFactoryParams};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, MultiHeaders, SockaddrStorage, recvmmsg,
    sendmmsg, sendmsg, setsockopt, sockopt,
};
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::sync::mpsc;
use tokio::task::yield_now;

use super::datagrams::{Group, next_group};
use super::thread::{PACKETS_PER_BATCH, PACKETS_PER_TURN, gather};

const SOCKET_BUFFER: usize = 7 << 20;
/// The most datagrams that one system call receives, and the size of one that GRO has merged.
const RECEIVED_AT_ONCE: usize = 8;
const LARGEST: usize = 1 << 16;
/// Anyone can send a datagram, so only this many clients' addresses are kept, in each of two maps.
const MOST_CLIENTS: usize = 1 << 16;

/// A datagram and its client.
type Datagram = (Packet, SocketAddr);

pub struct StickyUdp;

impl UdpTransportFactory for StickyUdp {
    type Send = Sender;
    type Recv = StickySocket;

    async fn bind(
        &mut self,
        params: &UdpTransportFactoryParams,
    ) -> io::Result<(Sender, StickySocket)> {
        let size = Some(SOCKET_BUFFER);
        let (socket, _) = UdpSocketFactory { recv_buffer_size: size, send_buffer_size: size }
            .bind(params)
            .await?;
        // On a dual-stack socket, the IPv6 option covers both families.
        let address = socket.local_addr()?;
        match address.is_ipv6() {
            true => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?,
            false => setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?,
        }
        let socket = StickySocket { socket, sources: Arc::default() };
        let (queue, queued) = mpsc::channel(PACKETS_PER_BATCH);
        tokio::spawn(socket.clone().send_batches(queued));
        Ok((Sender { queue, address }, socket))
    }
}

/// Queues datagrams for [`StickySocket::send_batches`]. gotatun's own batches end with each turn of the
/// thread, and are too short to fill a segmented datagram.
#[derive(Clone)]
pub struct Sender {
    queue: mpsc::Sender<Datagram>,
    address: SocketAddr,
}

impl UdpSend for Sender {
    type SendManyBuf = ();

    async fn send_to(&self, packet: Packet, destination: SocketAddr) -> io::Result<()> {
        self.queue.send((packet, destination)).await.map_err(|_| ErrorKind::BrokenPipe.into())
    }

    fn max_number_of_packets_to_send(&self) -> usize {
        PACKETS_PER_BATCH
    }

    fn local_addr(&self) -> io::Result<Option<SocketAddr>> {
        Ok(Some(self.address))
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

/// A source address, in the form that a control message needs.
enum PacketInfo {
    V4(libc::in_pktinfo),
    V6(libc::in6_pktinfo),
}

impl PacketInfo {
    fn new(source: IpAddr) -> Self {
        let v4 = |address: Ipv4Addr| libc::in_addr { s_addr: address.to_bits().to_be() };
        match source {
            IpAddr::V4(source) => Self::V4(libc::in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: v4(source),
                ipi_addr: v4(Ipv4Addr::UNSPECIFIED),
            }),
            IpAddr::V6(source) => Self::V6(libc::in6_pktinfo {
                ipi6_ifindex: 0,
                ipi6_addr: libc::in6_addr { s6_addr: source.octets() },
            }),
        }
    }

    fn message(&self) -> ControlMessage<'_> {
        match self {
            Self::V4(info) => ControlMessage::Ipv4PacketInfo(info),
            Self::V6(info) => ControlMessage::Ipv6PacketInfo(info),
        }
    }

    fn space(&self) -> Vec<u8> {
        match self {
            Self::V4(_) => nix::cmsg_space!(libc::in_pktinfo),
            Self::V6(_) => nix::cmsg_space!(libc::in6_pktinfo),
        }
    }
}

/// What has been received, and not yet given to gotatun.
pub struct Inbox {
    buffer: Vec<u8>,
    pending: VecDeque<(Range<usize>, SocketAddr)>,
}

impl Default for Inbox {
    fn default() -> Self {
        // Zeroed memory takes no room until it is written.
        Self { buffer: vec![0; RECEIVED_AT_ONCE * LARGEST], pending: VecDeque::new() }
    }
}

impl StickySocket {
    async fn send_batches(self, mut queue: mpsc::Receiver<Datagram>) {
        let mut batch = Vec::new();
        while gather(&mut queue, &mut batch).await {
            // The sort is stable, so each client's datagrams keep their order.
            batch.sort_by_key(|(_, client)| *client);
            let mut rest = &batch[..];
            while let Some(Group { count, segment_size }) = next_group(rest) {
                let group = &rest[..count];
                // Segmentation fails where single datagrams would not: if they need fragmenting,
                // and on older kernels if the uplink has no checksum offload.
                match segment_size {
                    Some(size) if self.send_segmented(group, size).await.is_ok() => {}
                    _ => self.send_each(group).await,
                }
                rest = &rest[count..];
            }
        }
    }

    /// Sends datagrams to one client as one, which the kernel or the network card cuts apart.
    async fn send_segmented(&self, datagrams: &[Datagram], size: u16) -> io::Result<usize> {
        let Some((_, client)) = datagrams.first() else { return Ok(0) };
        let source = self.sources.lock().of(client).map(PacketInfo::new);
        let send = || {
            let mut control = vec![ControlMessage::UdpGsoSegments(&size)];
            control.extend(source.as_ref().map(PacketInfo::message));
            let parts: Vec<_> = datagrams.iter().map(|(packet, _)| IoSlice::new(packet)).collect();
            let (fd, client) = (self.socket.socket().as_raw_fd(), SockaddrStorage::from(*client));
            Ok(sendmsg(fd, &parts, &control, MsgFlags::MSG_DONTWAIT, Some(&client))?)
        };
        self.socket.socket().async_io(Interest::WRITABLE, send).await
    }

    /// A datagram that cannot be sent is dropped, so that one unreachable client harms no other.
    async fn send_each(&self, mut rest: &[Datagram]) {
        while let Some((_, first)) = rest.first() {
            let (source, count) = {
                let sources = self.sources.lock();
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
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    self.send_from(None, &rest[..1])
                }
                result => result,
            };
            let sent = self.socket.socket().async_io(Interest::WRITABLE, send).await;
            rest = &rest[sent.unwrap_or(1).max(1)..];
        }
    }

    /// Returns how many of the datagrams were sent.
    fn send_from(&self, source: Option<IpAddr>, datagrams: &[Datagram]) -> io::Result<usize> {
        let source = source.map(PacketInfo::new);
        let control = source.as_ref().map(PacketInfo::message);
        let payloads: Vec<_> = datagrams.iter().map(|(packet, _)| [IoSlice::new(packet)]).collect();
        let targets: Vec<_> =
            datagrams.iter().map(|(_, to)| Some(SockaddrStorage::from(*to))).collect();
        let mut headers =
            MultiHeaders::preallocate(datagrams.len(), source.as_ref().map(PacketInfo::space));
        let (fd, flags) = (self.socket.socket().as_raw_fd(), MsgFlags::MSG_DONTWAIT);
        Ok(sendmmsg(fd, &mut headers, &payloads, &targets, control.as_slice(), flags)?.count())
    }

    /// Overwrites the inbox's buffer, so nothing may be pending.
    fn receive(&self, Inbox { buffer, pending }: &mut Inbox) -> io::Result<()> {
        let mut parts: Vec<_> =
            buffer.chunks_mut(LARGEST).map(|part| [IoSliceMut::new(part)]).collect();
        let space = nix::cmsg_space!(i32, libc::in6_pktinfo);
        let mut headers = MultiHeaders::<SockaddrStorage>::preallocate(parts.len(), Some(space));
        let fd = self.socket.socket().as_raw_fd();
        let received = recvmmsg(fd, &mut headers, &mut parts, MsgFlags::MSG_DONTWAIT, None)?;
        let mut sources = self.sources.lock();
        for (slot, message) in received.enumerate() {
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
            let (start, end) = (slot * LARGEST, slot * LARGEST + bytes.len());
            let starts = (start..end).step_by(segment.max(1));
            pending.extend(starts.map(|start| (start..end.min(start + segment), client)));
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

impl UdpRecv for StickySocket {
    type RecvManyBuf = Inbox;

    async fn recv_from(&mut self, pool: &mut PacketBufPool) -> io::Result<Datagram> {
        self.socket.recv_from(pool).await
    }

    async fn recv_many_from(
        &mut self,
        inbox: &mut Inbox,
        pool: &mut PacketBufPool,
        packets: &mut Vec<Datagram>,
    ) -> io::Result<()> {
        yield_now().await;
        if inbox.pending.is_empty() {
            self.socket.socket().async_io(Interest::READABLE, || self.receive(inbox)).await?;
        }
        let turn = inbox.pending.drain(..inbox.pending.len().min(PACKETS_PER_TURN));
        packets.extend(
            turn.map(|(place, client)| (pool.get().overwrite_with(&inbox.buffer[place]), client)),
        );
        Ok(())
    }
}
