//! Decides when and where one peer is dialled.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// Passes come every 4 s, so a keepalive leaves before a NAT's usual 30 s are over.
const KEEPALIVE: Duration = Duration::from_secs(20);
/// How long an address may stay unanswered before the next is tried.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub address: SocketAddr,
    /// When it was last dialled or sent a keepalive.
    pub sent_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    /// The session goes on, and the call is to this address.
    Keepalive(SocketAddr),
    Dial(SocketAddr),
    /// Like `Dial`, after the session with another address is discarded.
    Redial(SocketAddr),
    /// Discards the endpoint, and the session with it.
    HangUp,
}

/// `addresses` are those that may be dialled now. `connected` is the endpoint of a live session,
/// which is another if the peer has roamed or has dialled in.
pub fn step(
    call: Option<&Call>,
    addresses: &[SocketAddr],
    connected: Option<SocketAddr>,
    now: Instant,
) -> Step {
    let Some(&first) = addresses.first() else {
        return if call.is_some() { Step::HangUp } else { Step::Wait };
    };
    let listed = connected.filter(|address| addresses.contains(address));
    let Some(Call { address, sent_at }) = call else {
        return connected.map_or(Step::Dial(first), |_| Step::Keepalive(listed.unwrap_or(first)));
    };
    match (addresses.iter().position(|one| one == address), connected) {
        (None, _) => listed.map_or(Step::Redial(first), Step::Keepalive),
        (Some(_), Some(_)) if now >= *sent_at + KEEPALIVE => Step::Keepalive(*address),
        (Some(place), None) if now >= *sent_at + PATIENCE => {
            Step::Dial(addresses[(place + 1) % addresses.len()])
        }
        _ => Step::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_session_is_kept_and_otherwise_each_address_gets_its_turn() {
        let [a, b, roamed] = [1, 2, 3].map(|host| SocketAddr::from(([192, 0, 2, host], 500)));
        let start = Instant::now();
        let call = Call { address: a, sent_at: start };
        for (call, addresses, connected, seconds, expected) in [
            (None, &[][..], None, 0, Step::Wait),
            (None, &[a, b], None, 0, Step::Dial(a)),
            (None, &[a, b], Some(b), 0, Step::Keepalive(b)),
            (None, &[a, b], Some(roamed), 0, Step::Keepalive(a)),
            (Some(call), &[a, b], None, 9, Step::Wait),
            (Some(call), &[a, b], None, 10, Step::Dial(b)),
            (Some(call), &[b, a], None, 10, Step::Dial(b)),
            (Some(call), &[b, a], Some(a), 19, Step::Wait),
            (Some(call), &[a], Some(roamed), 20, Step::Keepalive(a)),
            (Some(call), &[b], Some(a), 0, Step::Redial(b)),
            (Some(call), &[b], Some(b), 0, Step::Keepalive(b)),
            (Some(call), &[], Some(a), 0, Step::HangUp),
        ] {
            let now = start + Duration::from_secs(seconds);
            let found = step(call.as_ref(), addresses, connected, now);
            assert_eq!(found, expected, "{addresses:?}, {connected:?} after {seconds} s");
        }
    }
}
