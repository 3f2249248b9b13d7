//! A blocking netlink client. It hands out raw messages, so that a dump of thousands is neither
//! decoded in full nor held in memory.

use std::io;

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NetlinkMessage, NetlinkSerializable,
};
use netlink_sys::{Socket, SocketAddr};

/// The size of a message's netlink header.
pub const HEADER: usize = 16;
/// The kernel puts at most this many bytes in one datagram of a dump.
const BUFFER: usize = 32 << 10;

pub struct Netlink {
    protocol: isize,
    socket: Option<Socket>,
    buffer: Vec<u8>,
}

impl Netlink {
    pub fn new(protocol: isize) -> Self {
        Self { protocol, socket: None, buffer: Vec::new() }
    }

    /// Sends `message`, and calls `each` with every message of the answer, header included. A
    /// request other than a dump must have exactly one answer: an object, an acknowledgement or an
    /// error. A dump that may lack entries, since its table changed meanwhile, fails as interrupted.
    pub fn request<T: NetlinkSerializable>(
        &mut self,
        mut message: NetlinkMessage<T>,
        flags: u16,
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        message.header.flags = NLM_F_REQUEST | flags;
        message.finalize();
        self.buffer.clear();
        self.buffer.reserve(BUFFER);
        self.buffer.resize(message.buffer_len(), 0);
        message.serialize(&mut self.buffer);

        // An early return drops the socket, so that a late answer is not taken for the next
        // request's.
        let socket = self.socket.take().map_or_else(|| Socket::new(self.protocol), Ok)?;
        socket.send_to(&self.buffer, &SocketAddr::new(0, 0), 0)?;
        let mut is_interrupted = false;
        let code = 'answer: loop {
            self.buffer.clear();
            socket.recv(&mut self.buffer, 0)?;
            let mut rest = &self.buffer[..];
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                is_interrupted |= message.flags() & NLM_F_DUMP_INTR != 0;
                if matches!(message.message_type(), NLMSG_ERROR | NLMSG_DONE) {
                    break 'answer message
                        .payload()
                        .first_chunk()
                        .copied()
                        .map_or(0, i32::from_ne_bytes);
                }
                let length = message.length() as usize;
                each(&rest[..length]);
                if flags & NLM_F_DUMP != NLM_F_DUMP {
                    break 'answer 0;
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        };
        self.socket = Some(socket);
        match code {
            ..0 => Err(io::Error::from_raw_os_error(-code)),
            _ if is_interrupted => Err(io::ErrorKind::Interrupted.into()),
            _ => Ok(()),
        }
    }
}
