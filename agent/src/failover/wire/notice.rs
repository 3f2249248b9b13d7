//! The frame with which the holder of a floating address tells the address's link its term. It reaches
//! an old holder that has lost both the API server and the other gateways.
//!
//! It is not authenticated, since such a gateway may know no key. So it only makes a holder ask the API
//! server, and whoever can send it could as well take the address by ARP.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

const MAGIC: [u8; 4] = *b"wgn1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub address: IpAddr,
    pub term: i64,
}

impl Notice {
    /// IEEE 802's first EtherType for local use.
    pub const ETHER_TYPE: u16 = 0x88b5;

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(&(MAGIC, self)).unwrap_or_default()
    }

    /// Ethernet may have padded the payload.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        postcard::from_bytes(payload.strip_prefix(&MAGIC)?).ok()
    }
}
