//! Wire formats of the headers. They are naturally aligned, so that a field takes one load.

use core::mem::offset_of;

use wgnode_abi::{V4, V6};

use crate::skb::Plain;

pub const ETHERNET_HEADER: u32 = 14;
/// The length of a UDP or an ICMP header.
pub const SHORT_TRANSPORT_HEADER: u32 = 8;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct EthernetHeader {
    pub macs: [u16; 6],
    pub ether_type: u16,
}

impl EthernetHeader {
    #[inline(always)]
    pub fn new(macs: [u32; 3], ether_type: u32) -> Self {
        // SAFETY: both are twelve bytes of integers.
        let macs = unsafe { core::mem::transmute::<[u32; 3], [u16; 6]>(macs) };
        Self { macs, ether_type: ether_type as u16 }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ipv4Header {
    pub version_and_length: u8,
    pub service: u8,
    pub length: u16,
    pub id: u16,
    pub fragment: u16,
    pub time_to_live: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub source: V4,
    pub destination: V4,
}

impl Ipv4Header {
    pub const TIME_TO_LIVE: u32 = offset_of!(Self, time_to_live) as u32;

    #[inline(always)]
    pub fn words(self) -> [u32; 5] {
        // SAFETY: both are twenty bytes of integers.
        unsafe { core::mem::transmute(self) }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ipv6Header {
    pub version_and_label: u32,
    pub payload_length: u16,
    pub next_header: u8,
    pub hop_limit: u8,
    pub source: V6,
    pub destination: V6,
}

impl Ipv6Header {
    pub const PAYLOAD_LENGTH: u32 = offset_of!(Self, payload_length) as u32;
    pub const SOURCE: u32 = offset_of!(Self, source) as u32;
    pub const DESTINATION: u32 = offset_of!(Self, destination) as u32;
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct TcpHeader {
    pub ports: [u16; 2],
    pub numbers: [u32; 2],
    /// The upper four bits are the header's length in 32-bit words.
    pub length: u8,
    pub flags: u8,
    pub window: u16,
    pub checksum: u16,
    pub urgent: u16,
}

pub(super) const TCP_CHECKSUM: u32 = offset_of!(TcpHeader, checksum) as u32;
pub(super) const UDP_CHECKSUM: u32 = 6;
pub(super) const ICMP_CHECKSUM: u32 = 2;
pub(super) const ECHO_ID: u32 = 4;
pub(super) const SOURCE_PORT: u32 = 0;
pub(super) const DESTINATION_PORT: u32 = 2;

// SAFETY: `repr(C)` integers with no padding.
unsafe impl Plain for EthernetHeader {}
// SAFETY: `repr(C)` integers with no padding.
unsafe impl Plain for Ipv4Header {}
// SAFETY: `repr(C)` integers with no padding.
unsafe impl Plain for Ipv6Header {}
// SAFETY: `repr(C)` integers with no padding.
unsafe impl Plain for TcpHeader {}
