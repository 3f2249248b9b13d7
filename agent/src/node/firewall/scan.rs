//! Looks for blocking chains in both iptables-legacy and nftables.

use wgnode_core::pool::Family;

use super::blocker::{Blocker, Hook};
use super::{legacy, nftables};

/// The start of our devices' names, which a rule that accepts their packets contains.
const OUR_DEVICES: &[u8] = b"wgn";

/// Rules are not evaluated: one whose bytes contain any of `exceptions` is assumed to accept the
/// packets.
fn blockers(hook: Hook, exceptions: &[&[u8]]) -> Vec<Blocker> {
    let is_exception = |rules: &[u8]| {
        exceptions.iter().any(|text| rules.windows(text.len()).any(|part| part == *text))
    };
    let legacy =
        Family::ALL.into_iter().filter_map(|family| legacy::blocker(family, hook, &is_exception));
    legacy.chain(nftables::blockers(hook, &is_exception)).collect()
}

pub fn forwarding_blockers() -> Vec<Blocker> {
    blockers(Hook::Forward, &[OUR_DEVICES])
}

/// The chains that would drop packets to a UDP port. nftables stores a port in network byte order
/// and iptables' matches in host order, so both are searched for.
pub fn port_blockers(port: u16) -> Vec<Blocker> {
    blockers(Hook::Input, &[&port.to_be_bytes(), &port.to_ne_bytes()])
}
