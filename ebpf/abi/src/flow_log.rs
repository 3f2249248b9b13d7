//! What the programs count of each flow for the history. The agent takes the entries of ended flows out.

use crate::address::{Address, V6};
use crate::flow::Tuple;

/// This bit of a peer's config hash says that its flows are logged. The direct path reads the hash anyway.
pub const IS_LOGGED: u64 = 2;

/// The values of [`LogKey::class`]. Any other is that of a connection whose tuple a later one has taken.
pub const ACCEPTED: u32 = 0;
pub const REJECTED: u32 = 1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LogKey {
    /// As the peer sends it, with its device. Both families share one map.
    pub tuple: Tuple<V6>,
    pub class: u32,
}

impl LogKey {
    #[inline(always)]
    pub fn new<A: Address>(tuple: &Tuple<A>, class: u32) -> Self {
        let Tuple { source, destination, source_port, destination_port, protocol } = *tuple;
        let (source, destination) = (source.widened(), destination.widened());
        Self {
            tuple: Tuple { source, destination, source_port, destination_port, protocol },
            class,
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoggedFlow {
    /// Every packet writes two of the first three fields. Here they share a cache line with the key.
    pub last_at: u64,
    /// The bytes of IP packets from the peer, and to it.
    pub sent: u64,
    pub received: u64,
    pub peer: u64,
    pub started_at: u64,
    /// The source with which the flow left the node. Zeros until it is known.
    pub address: V6,
    pub port: u16,
    /// The FIN and RST flags that the peer has sent, and those that it got.
    pub ended: [u8; 2],
    /// 1 if the first packet went to the peer.
    pub is_inbound: u32,
}

impl LoggedFlow {
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        let [out, back] = self.ended;
        (out | back) & crate::flow::RESET != 0 || out & back & crate::flow::FIN != 0
    }
}
