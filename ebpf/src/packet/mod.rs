//! Reads and rewrites headers. Byte offsets appear in this module and nowhere else.

pub mod checksum;
mod family;
mod fields;
mod headers;
mod ipv4;
mod ipv6;
mod mss;
mod parse;
mod rewrite;

pub use self::family::Family;
pub use self::fields::{End, Fragment, Kind, Packet};
pub use self::headers::{
    ACK, ETHERNET_HEADER, EthernetHeader, FIN, RST, SHORT_TRANSPORT_HEADER, SYN,
};
