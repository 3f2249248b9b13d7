//! NAT flows.
//!
//! Times are nanoseconds of `CLOCK_MONOTONIC_COARSE`. Ports are in network order.

use core::ops::Range;

use crate::address::Address;
use crate::protocol;
use crate::time::SECOND;

/// The NAT's source ports. They lie below the ephemeral and NodePort ranges, because reserving them
/// would not work: netfilter ignores `ip_local_reserved_ports`.
pub const PORTS: Range<u16> = 12_000..20_000;

/// A peer that has this many flows gets ports only from its own window, so that it cannot take all
/// ports towards a destination.
pub const MANY_FLOWS: u64 = 256;
/// The windows lie within the first this many of [`PORTS`]. The rest are for peers with few flows.
const WINDOWED_PORTS: u32 = 7000;
pub const WINDOW: u32 = 5500;

/// The port that `number` selects among all, in network order.
#[inline(always)]
pub fn any_port(number: u32) -> u16 {
    (PORTS.start + (number % u32::from(PORTS.end - PORTS.start)) as u16).to_be()
}

/// The port that `number` selects in the peer's window, in network order.
#[inline(always)]
pub fn port_in_window(peer: u64, number: u32) -> u16 {
    any_port(((peer >> 40) as u32 + number % WINDOW) % WINDOWED_PORTS)
}

/// The peer id of the node's own flows, which are tracked if their source port is in [`PORTS`].
pub const NODE: u64 = 0;

/// Who has opened an untranslated flow: see [`Flow::opener`].
pub mod opener {
    /// The flow may be the peer's own, so its packets are not taken for replies.
    pub const UNKNOWN: u32 = 0;
    /// The node, a pod or another host.
    pub const HOST: u32 = 2;

    /// A peer's id is odd, and so differs from the constants.
    #[inline(always)]
    pub fn peer(id: u64) -> u32 {
        id as u32
    }

    #[inline(always)]
    pub fn is_peer(opener: u32) -> bool {
        opener & 1 != 0
    }
}

/// How long a closed TCP connection or an answered DNS query is safe from being reclaimed.
pub const LINGER: u64 = 2 * SECOND;

/// How long an unanswered flow or DNS query is safe from being reclaimed. A resolver has given up
/// by then (RFC 4787, REQ-5a), and a client that tries again gets a new flow.
const UNANSWERED: u64 = 10 * SECOND;
/// The same for an echo and for a FIN that gets no answer.
const ABANDONED: u64 = 30 * SECOND;
/// The same for an idle UDP flow, which netfilter forgets after this time.
const UDP_IDLE: u64 = 120 * SECOND;
/// How long a Linux server that has closed first keeps the connection in TIME_WAIT, with a margin.
const TIME_WAIT: u64 = 62 * SECOND;

/// The idle timeout of an established TCP connection: 2 h 4 min (RFC 5382, REQ-5).
pub const TCP_ESTABLISHED_SECONDS: u32 = 7440;

/// A packet's 5-tuple. An ICMP echo's id counts as the request's source port and as the reply's
/// destination port. The other port is 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tuple<A> {
    pub source: A,
    pub destination: A,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u32,
}

impl<A: Address> Tuple<A> {
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            protocol: self.protocol,
        }
    }

    /// The tuple of the replies on the wire, after the source is translated to `address` and
    /// `port`.
    #[inline(always)]
    pub fn reply_to(&self, address: A, port: u16) -> Self {
        Self { destination: address, destination_port: port, ..self.reversed() }
    }

    /// Both ports as one word, in the byte order of a TCP or UDP header.
    #[inline(always)]
    pub fn ports(&self) -> u32 {
        let ([a, b], [c, d]) =
            (self.source_port.to_ne_bytes(), self.destination_port.to_ne_bytes());
        u32::from_ne_bytes([a, b, c, d])
    }

    #[inline(always)]
    pub fn is(&self, protocol: u8) -> bool {
        self.protocol == u32::from(protocol)
    }
}

/// The original source of the flow that holds a NAT port. The map's key is the replies' tuple.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner<A> {
    pub address: A,
    pub port: u16,
    pub padding: u16,
    /// The index of the uplink on which the port was allocated.
    pub uplink: u32,
    /// When the port was allocated, in seconds. A flow is inserted just after its port, so a new
    /// port without a flow must not be swept as an orphan.
    pub taken_at: u32,
}

impl<A: Address> Owner<A> {
    /// The key of the flow that `reply` answers.
    #[inline(always)]
    pub fn flow(&self, reply: &Tuple<A>) -> Tuple<A> {
        Tuple { source: self.address, source_port: self.port, ..reply.reversed() }
    }
}

/// The direction of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// From a peer.
    Outbound,
    Inbound,
}

impl Way {
    #[inline(always)]
    pub fn pick<T>(self, outbound: T, inbound: T) -> T {
        match self {
            Self::Outbound => outbound,
            Self::Inbound => inbound,
        }
    }
}

/// A NAT flow, keyed by the tuple that the peer sends. Each direction has its own time and flags,
/// so packets of opposite directions on two CPUs do not overwrite each other's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Flow<A> {
    pub peer: u64,
    pub sent_at: u64,
    /// 0 until the first reply.
    pub answered_at: u64,
    /// The slot of the peer whose quota this flow counts against.
    pub slot: u32,
    /// The translated source port. `address` is the translated source address.
    pub port: u16,
    /// The [`FIN`] and [`RESET`] flags that each side has sent, and [`CLOSED_FIRST`].
    pub outbound_ended: u8,
    pub inbound_ended: u8,
    pub address: A,
    /// Each of its words is [`Self::uplink`], or in an untranslated flow [`Self::opener`].
    pub padding: A,
}

pub const FIN: u8 = 1;
/// This side's FIN came before the other's.
pub const CLOSED_FIRST: u8 = 2;
pub const RESET: u8 = 4;

impl<A: Address> Flow<A> {
    /// Whether the flow keeps its source address. A peer's flow does so if it was opened towards
    /// the peer, and then holds no NAT port.
    #[inline(always)]
    pub fn is_untranslated(&self, key: &Tuple<A>) -> bool {
        self.address.same(&key.source)
    }

    /// The index of the uplink that the flow's source was chosen for. 0 in a flow of release 0.1.0.
    #[inline(always)]
    pub fn uplink(&self) -> u32 {
        self.padding.words().first().copied().unwrap_or(0)
    }

    /// Who has opened the flow towards the peer, as one of [`opener`].
    #[inline(always)]
    pub fn opener(&self, key: &Tuple<A>) -> u32 {
        if self.peer != NODE && self.is_untranslated(key) { self.uplink() } else { opener::UNKNOWN }
    }

    /// Whether `reply` is addressed to this flow's translated address and port.
    #[inline(always)]
    pub fn has_port_of(&self, reply: &Tuple<A>) -> bool {
        self.port == reply.destination_port && self.address.same(&reply.destination)
    }

    #[inline(always)]
    pub fn last_seen(&self) -> u64 {
        self.sent_at.max(self.answered_at)
    }

    #[inline(always)]
    pub fn is_answered(&self) -> bool {
        self.answered_at != 0
    }

    /// Whether the flow has been answered, and neither side has ended it.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.is_answered() && self.outbound_ended | self.inbound_ended == 0
    }

    /// Whether a TCP connection was reset, or finished by both sides.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        let (out, back) = (self.outbound_ended, self.inbound_ended);
        (out | back) & RESET != 0 || out & back & FIN != 0
    }

    /// Whether the flow is finished, and may be removed before it expires when ports, the table or
    /// a quota run short. Otherwise short connections, DNS queries or an outage would use them up.
    #[inline(always)]
    pub fn is_reclaimable(&self, ip_protocol: u32, server_port: u16, now: u64) -> bool {
        let is_waiting = self.answered_at < self.sent_at;
        let idle = match ip_protocol as u8 {
            _ if self.is_closed() => LINGER,
            _ if is_dns(ip_protocol, server_port) && is_waiting => UNANSWERED,
            _ if is_dns(ip_protocol, server_port) => LINGER,
            // Conntrack may still expect a reply for the node or a pod.
            _ if self.peer == NODE => return false,
            _ if !self.is_answered() => UNANSWERED,
            protocol::UDP => UDP_IDLE,
            protocol::TCP if !is_waiting || self.outbound_ended & FIN == 0 => return false,
            _ => ABANDONED,
        };
        self.last_seen() + idle < now
    }

    /// Whether the server may still answer a reclaimable flow, or refuse a new one from its port. Such
    /// a port is reclaimed only as a last resort.
    #[inline(always)]
    pub fn may_be_held(&self, ip_protocol: u32, server_port: u16, now: u64) -> bool {
        self.may_be_in_time_wait(now) || !self.is_closed() && !is_dns(ip_protocol, server_port)
    }

    /// Whether the server may still have the connection in TIME_WAIT.
    #[inline(always)]
    pub fn may_be_in_time_wait(&self, now: u64) -> bool {
        self.inbound_ended & (CLOSED_FIRST | RESET) == CLOSED_FIRST
            && now < self.last_seen() + TIME_WAIT
    }

    #[deprecated(note = "renamed to `is_reclaimable`")]
    #[inline(always)]
    pub fn is_spent(&self, ip_protocol: u32, server_port: u16, now: u64) -> bool {
        self.is_reclaimable(ip_protocol, server_port, now)
    }

    /// When the flow expires if it stays idle. The timeouts are those of RFC 4787 for UDP, RFC 5382
    /// for TCP and RFC 5508 for ICMP.
    pub fn expires_at(&self, ip_protocol: u32) -> u64 {
        let seconds = match u8::try_from(ip_protocol) {
            Ok(protocol::TCP) if self.is_open() => TCP_ESTABLISHED_SECONDS,
            Ok(protocol::TCP) => 240,
            Ok(protocol::UDP) => 300,
            _ => 60,
        };
        self.last_seen().wrapping_add(u64::from(seconds) * SECOND)
    }
}

#[inline(always)]
pub fn is_dns(ip_protocol: u32, server_port: u16) -> bool {
    ip_protocol == u32::from(protocol::UDP) && server_port == 53u16.to_be()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::V4;
    use crate::protocol::{ICMP, TCP, UDP};

    const START: u64 = 1000 * SECOND;

    fn flow(is_answered: bool, outbound_ended: u8, inbound_ended: u8) -> Flow<V4> {
        let answered_at = if is_answered { START } else { 0 };
        Flow {
            peer: 1,
            sent_at: START,
            answered_at,
            outbound_ended,
            inbound_ended,
            ..Flow::default()
        }
    }

    #[test]
    fn only_an_established_tcp_connection_gets_the_long_timeout() {
        for (protocol, flow, seconds) in [
            (TCP, flow(true, 0, 0), 7440),
            (TCP, flow(false, 0, 0), 240),
            (TCP, flow(true, FIN, 0), 240),
            (TCP, flow(true, 0, RESET), 240),
            (UDP, flow(true, 0, 0), 300),
            (ICMP, flow(true, 0, 0), 60),
        ] {
            assert_eq!(flow.expires_at(protocol.into()), START + seconds * SECOND, "{flow:?}");
        }
    }

    #[test]
    fn finished_and_unanswered_flows_become_reclaimable_and_open_connections_do_not() {
        for (protocol, port, flow, expected) in [
            (TCP, 80, flow(true, FIN, FIN), Some(3)),
            (TCP, 80, flow(true, 0, RESET), Some(3)),
            (TCP, 80, flow(true, FIN, 0), None),
            (TCP, 53, flow(true, 0, 0), None),
            (UDP, 53, flow(true, 0, 0), Some(3)),
            (UDP, 53, flow(false, 0, 0), Some(11)),
            (UDP, 443, flow(true, 0, 0), Some(121)),
            (UDP, 443, flow(false, 0, 0), Some(11)),
            (TCP, 80, flow(false, 0, 0), Some(11)),
            (TCP, 80, Flow { answered_at: 1, ..flow(true, FIN, 0) }, Some(31)),
            (TCP, 80, Flow { answered_at: 1, ..flow(true, 0, 0) }, None),
            (ICMP, 0, flow(true, 0, 0), Some(31)),
            (UDP, 443, Flow { peer: NODE, ..flow(false, 0, 0) }, None),
            (UDP, 53, Flow { peer: NODE, ..flow(true, 0, 0) }, Some(3)),
        ] {
            let first_second = (0..1000).find(|second| {
                flow.is_reclaimable(protocol.into(), u16::to_be(port), START + second * SECOND)
            });
            assert_eq!(first_second, expected, "{protocol} to {port}: {flow:?}");
        }
    }

    #[test]
    fn only_a_server_that_closed_first_holds_the_port_and_only_for_a_minute() {
        let is_held = |flow: Flow<V4>, seconds| flow.may_be_in_time_wait(START + seconds * SECOND);
        let server_first = flow(true, FIN | RESET, FIN | CLOSED_FIRST);
        assert!(is_held(server_first, 60) && !is_held(server_first, 63));
        assert!(!is_held(flow(true, FIN | CLOSED_FIRST, FIN), 3));
        assert!(!is_held(flow(true, FIN, FIN | CLOSED_FIRST | RESET), 3));
    }

    #[test]
    fn a_flow_that_may_still_get_an_answer_gives_up_its_port_last() {
        let is_held = |port: u16| flow(false, 0, 0).may_be_held(UDP.into(), port.to_be(), START);
        assert!(is_held(443) && !is_held(53));
    }

    #[test]
    fn a_window_has_its_size_and_no_window_has_the_last_ports() {
        for peer in [1, u64::MAX, 6999 << 40] {
            let mut is_used = [false; 65_536];
            (0..20_000)
                .for_each(|n| is_used[usize::from(u16::from_be(port_in_window(peer, n)))] = true);
            assert_eq!(
                is_used[12_000..19_000].iter().filter(|used| **used).count(),
                WINDOW as usize
            );
            assert_eq!(is_used.iter().filter(|used| **used).count(), WINDOW as usize);
        }
    }
}
