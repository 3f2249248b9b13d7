//! Converts the tuples in the eBPF maps to the form in which the commands show them.

use std::net::SocketAddr;

use wgnode_abi::Address;
use wgnode_abi::flow::Tuple;

use crate::node::BoundNetwork;

/// The source and the destination. If `bound` has an alias, its addresses are translated back to the
/// pool, since those are the ones that the peer's user knows.
pub(super) fn endpoints<A: Address>(
    tuple: &Tuple<A>,
    bound: Option<&BoundNetwork>,
) -> (SocketAddr, SocketAddr) {
    let alias = bound.and_then(|bound| bound.admitted.alias);
    let endpoint = |address: A, port: u16| {
        let address = address.ip().to_canonical();
        SocketAddr::new(alias.map_or(address, |alias| alias.in_tunnel(address)), u16::from_be(port))
    };
    (endpoint(tuple.source, tuple.source_port), endpoint(tuple.destination, tuple.destination_port))
}
