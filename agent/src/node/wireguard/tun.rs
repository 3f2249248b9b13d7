//! The userspace device's TUN device. Each read and write starts with a virtio header, so that up to
//! 64 KiB of one flow cross the kernel, and the tc programs, as one packet.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use gotatun::packet::{Ip, Packet, PacketBufPool};
use gotatun::tun::{IpRecv, IpSend, MtuWatcher};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, watch};
use tokio::task::yield_now;
use tun_rs::{DeviceBuilder, SyncDevice, VIRTIO_NET_HDR_LEN};

use super::coalesce::next_write;
use super::segment::segments;
use super::thread::{PACKETS_PER_BATCH, PACKETS_PER_TURN, gather};

const LARGEST_READ: usize = VIRTIO_NET_HDR_LEN + (1 << 16);
const MTU_POLL: Duration = Duration::from_secs(1);

type Tun = Arc<AsyncFd<SyncDevice>>;

/// Creates the device, which is down. It exists until both halves and the runtime's tasks are dropped.
pub fn create(name: &str) -> io::Result<(TunWriter, TunReader)> {
    let tun = DeviceBuilder::new().name(name).offload(true).inherit_enable_state().build_sync()?;
    tun.set_nonblocking(true)?;
    let (mtu_sender, mtu) = watch::channel(tun.mtu()?);
    // SAFETY: the device owns its descriptor, and keeps it until it is dropped.
    let tun = Arc::new(unsafe { AsyncFd::register_with_interest(tun, Interest::READABLE) }?);
    let (sender, queue) = mpsc::channel(PACKETS_PER_BATCH);
    tokio::spawn(write_batches(Arc::clone(&tun), queue));
    tokio::spawn(follow_mtu(Arc::clone(&tun), mtu_sender));
    let (buffer, pending) = (vec![0; LARGEST_READ], VecDeque::new());
    Ok((TunWriter(sender), TunReader { tun, mtu: mtu.into(), buffer, pending }))
}

/// gotatun needs the MTU so that its padding does not make a packet larger than that.
async fn follow_mtu(tun: Tun, mtu: watch::Sender<u16>) {
    loop {
        tokio::time::sleep(MTU_POLL).await;
        if let Ok(current) = tun.get_ref().mtu() {
            mtu.send_replace(current);
        }
    }
}

pub struct TunWriter(mpsc::Sender<Packet>);

impl IpSend for TunWriter {
    async fn send(&mut self, packet: Packet<Ip>) -> io::Result<()> {
        self.0.send(packet.into_bytes()).await.map_err(|_| ErrorKind::BrokenPipe.into())
    }
}

async fn write_batches(tun: Tun, mut queue: mpsc::Receiver<Packet>) {
    let mut batch = Vec::new();
    while gather(&mut queue, &mut batch).await {
        let mut rest = &batch[..];
        while let Some(write) = next_write(rest) {
            let parts: Vec<_> = write.parts().map(IoSlice::new).collect();
            // A write to a TUN device never waits. It fails if the device is down or the kernel
            // refuses the packet, and neither must stop the packets that follow.
            if let Err(error) = tun.get_ref().send_vectored(&parts) {
                tracing::trace!("the TUN device refused a packet: {error}");
            }
            rest = &rest[write.packet_count()..];
        }
    }
}

pub struct TunReader {
    tun: Tun,
    mtu: MtuWatcher,
    buffer: Vec<u8>,
    /// Packets that have been read, and not yet given to gotatun.
    pending: VecDeque<Packet<Ip>>,
}

impl IpRecv for TunReader {
    async fn recv<'a>(
        &'a mut self,
        pool: &mut PacketBufPool,
    ) -> io::Result<impl Iterator<Item = Packet<Ip>> + Send + 'a> {
        yield_now().await;
        while self.pending.len() < PACKETS_PER_TURN {
            let mut read = |tun: &SyncDevice| tun.recv(&mut self.buffer);
            let result = match self.pending.is_empty() {
                true => self.tun.async_io(Interest::READABLE, &mut read).await,
                false => self.tun.try_io(Interest::READABLE, &mut read),
            };
            let length = match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                result => result?.min(LARGEST_READ),
            };
            // gotatun would stop the device on an error, so a malformed packet is only dropped.
            let packets = segments(&mut self.buffer[..length], pool).unwrap_or_default();
            self.pending.extend(packets.into_iter().filter_map(|packet| packet.try_into_ip().ok()));
        }
        Ok(self.pending.drain(..self.pending.len().min(PACKETS_PER_TURN)))
    }

    fn mtu(&self) -> MtuWatcher {
        self.mtu.clone()
    }
}
