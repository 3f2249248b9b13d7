//! Everything that differs between IPv4 and IPv6, as a trait. The programs are generic over it.

use wgnode_abi::flow::{Tuple, Way};
use wgnode_abi::{Address, Counter, V6};

use super::checksum::Sum;
use super::fields::{End, Kind, Packet};
use crate::maps::Tables;
use crate::skb::{Plain, Skb, Write};

pub trait Family: Address + Tables + Plain {
    /// The family's EtherType, in network order.
    const ETHER_TYPE: u32;
    const ICMP: u8;
    /// Whether ICMP's checksum covers the addresses, as TCP's and UDP's do.
    const ICMP_COVERS_ADDRESSES: bool;
    /// The type and the code of "port unreachable".
    const PORT_UNREACHABLE: [u8; 2];
    type Header: Plain;

    /// Reads the IP header at `packet.start`, and leaves `packet.transport` after it.
    fn parse(skb: Skb, packet: &mut Packet<Self>) -> Option<()>;
    /// Parses the IP and transport headers: inline for IPv4, and in a global function for IPv6.
    fn read(skb: Skb, packet: &mut Packet<Self>) -> bool;
    fn icmp_kind(icmp_type: u8) -> Kind;
    /// Undoes [`Address::widened`].
    fn narrowed(address: &V6) -> Self;

    /// Writes one address. Returns the change in the header's sum, which an ICMP error that quotes
    /// this header must add to its own checksum.
    fn set_address(skb: Skb, packet: &Packet<Self>, end: End, to: Self) -> Result<Sum, Counter>;

    /// Writes both addresses and ports of a packet without IP options, and decrements its hop
    /// limit.
    fn set_tuple(
        skb: Skb,
        packet: &Packet<Self>,
        to: &Tuple<Self>,
        way: Way,
    ) -> Result<(), Counter>;

    /// Like [`Self::set_tuple`], but takes `hops` off the hop limit, and writes the transport checksum
    /// in the same step. `None` if it has changed nothing, since the packet needs the kernel's
    /// checksum helpers.
    fn set_tuple_and_checksum(
        skb: Skb,
        packet: &Packet<Self>,
        to: &Tuple<Self>,
        hops: u8,
        write: Write,
    ) -> Option<Result<(), Counter>>;

    fn icmp_header(source: Self, destination: Self, payload: u16) -> Self::Header;
}
