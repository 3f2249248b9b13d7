//! The part of rules by host name in `trace` and `who-can`.

use std::net::IpAddr;

use wgnode_core::desired::Member;

use crate::inspect::inspection::Inspection;
use crate::inspect::view::Peer;
use crate::node::datapath::OpenedAddresses;

/// The addresses of `host` in the peer's network, or in the first network that has any. It is empty if
/// this gateway has nothing to do with that network's names.
pub(in crate::inspect) async fn resolve(
    inspection: &Inspection,
    peer: Option<Peer<'_>>,
    host: &str,
) -> Vec<IpAddr> {
    for (id, resolver) in &inspection.resolvers {
        if peer.is_none_or(|peer| peer.network.id == *id)
            && let Ok(found @ [_, ..]) = resolver.look_up(host).await.as_deref()
        {
            return found.iter().map(|(address, _)| *address).collect();
        }
    }
    Vec::new()
}

/// The names by which the peer could open a connection to `to`: those that have opened it, and the one
/// that was asked about, which the peer would look up first.
pub fn leading_to(
    inspection: &Inspection,
    (peer, member): (Peer<'_>, &Member),
    to: IpAddr,
    asked: Option<&str>,
) -> Vec<String> {
    let opened = inspection.opened.names(OpenedAddresses::asker_for(peer.network, member), to);
    let current = opened.into_iter().filter(|(_, is_open)| *is_open).map(|(name, _)| name);
    let asked = asked.map(|name| name.trim_end_matches('.').to_ascii_lowercase());
    asked.into_iter().chain(current).collect()
}
