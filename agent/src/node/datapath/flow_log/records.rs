//! Decides when a counted flow is written, and what its record says.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use wgnode_abi::flow::{TCP_ESTABLISHED_SECONDS, is_dns};
use wgnode_abi::flow_log::{ACCEPTED, LogKey, LoggedFlow, REJECTED};
use wgnode_abi::{Address, MILLISECOND, SECOND, V6, protocol};

use crate::history::{Event, FlowPeers, Record};
use crate::text::protocol_name;

/// A long flow is written this often, so that a node that dies takes little of it along.
const PROGRESS_EVERY: u64 = 600 * SECOND;
/// A new peer may send before the history has been told of it.
const UNKNOWN_PEER_GRACE: u64 = 10 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    End,
    Progress,
}

/// The two clocks at one moment.
#[derive(Clone, Copy)]
pub struct Clock {
    pub monotonic: u64,
    pub wall: Timestamp,
}

/// `is_served` is `None` for a peer that is not known. `scanned_at` is the time of the last call.
pub fn due(
    key: &LogKey,
    flow: &LoggedFlow,
    is_served: Option<bool>,
    scanned_at: u64,
    now: u64,
) -> Option<Due> {
    let (tuple, is_answered) = (key.tuple.without_device(), flow.sent != 0 && flow.received != 0);
    let idle_seconds = match tuple.protocol as u8 {
        _ if key.class == REJECTED => 5,
        _ if key.class != ACCEPTED => 0,
        _ if flow.is_closed() || is_answered && is_dns(tuple.protocol, tuple.destination_port) => 2,
        protocol::TCP if is_answered && flow.ended == [0; 2] => TCP_ESTABLISHED_SECONDS,
        protocol::TCP | protocol::UDP if is_answered => 120,
        _ => 30,
    };
    let has_lost_peer = is_served.map_or(flow.started_at + UNKNOWN_PEER_GRACE < now, |is| !is);
    let period = |time: u64| time.saturating_sub(flow.started_at) / PROGRESS_EVERY;
    if has_lost_peer || flow.last_at + u64::from(idle_seconds) * SECOND <= now {
        return Some(Due::End);
    }
    (period(now) > period(scanned_at) && period(flow.last_at) + 1 >= period(now))
        .then_some(Due::Progress)
}

pub fn record(
    key: &LogKey,
    flow: &LoggedFlow,
    is_open: bool,
    peers: &FlowPeers,
    clock: Clock,
) -> Record {
    let end = |address: V6, port| SocketAddr::new(address.ip().to_canonical(), u16::from_be(port));
    let time = |at: u64| {
        let ago = Duration::from_millis(clock.monotonic.saturating_sub(at) / MILLISECOND);
        clock.wall.checked_sub(ago).unwrap_or_default()
    };
    let tuple = key.tuple.without_device();
    let (own, other) =
        (end(tuple.source, tuple.source_port), end(tuple.destination, tuple.destination_port));
    let (is_rejected, is_inbound) = (key.class == REJECTED, flow.is_inbound != 0);
    let translated = (flow.address != V6::default()).then(|| end(flow.address, flow.port));
    let event = if is_rejected { Event::Rejected } else { Event::Flow };
    Record {
        address: Some(own.ip()),
        since: Some(crate::history::in_milliseconds(time(flow.started_at))),
        protocol: Some(protocol_name(tuple.protocol)),
        source: Some(if is_inbound { other } else { own }),
        destination: Some(if is_inbound { own } else { other }),
        service: peers.service_at(other.ip()).cloned(),
        translated: translated.filter(|translated| *translated != own),
        bytes_from_peer: Some(flow.sent),
        bytes_to_peer: Some(flow.received),
        open: is_open && !is_rejected,
        ..peers.record(flow.peer, event, time(flow.last_at))
    }
}

#[cfg(test)]
mod tests {
    use wgnode_abi::flow::{FIN, RESET};

    use super::*;
    use crate::node::testing::{tcp, udp};

    /// How many idle seconds end a flow of a served peer.
    fn ends_after(key: LogKey, received: u64, ended: [u8; 2]) -> u64 {
        let flow = LoggedFlow { sent: 1, received, ended, ..LoggedFlow::default() };
        let is_over =
            |seconds: &u64| due(&key, &flow, Some(true), 0, seconds * SECOND) == Some(Due::End);
        (0..10_000).find(is_over).unwrap()
    }

    #[test]
    fn a_flow_is_written_soon_after_it_closes_and_an_idle_connection_is_kept() {
        let web = tcp("10.8.0.2:40000", "192.0.2.2:443").in_tunnel(5);
        let [dns, media] = ["192.0.2.2:53", "192.0.2.2:3478"]
            .map(|to| LogKey::new(&udp("10.8.0.2:40000", to).in_tunnel(5), ACCEPTED));
        let open = LogKey::new(&web, ACCEPTED);
        assert_eq!([ends_after(open, 1, [FIN, FIN]), ends_after(open, 1, [0, RESET])], [2, 2]);
        assert_eq!([ends_after(open, 1, [0, 0]), ends_after(open, 1, [FIN, 0])], [7440, 120]);
        assert_eq!([ends_after(dns, 1, [0; 2]), ends_after(dns, 0, [0; 2])], [2, 30]);
        assert_eq!(ends_after(media, 1, [0; 2]), 120);
        assert_eq!(
            [REJECTED, 77].map(|class| ends_after(LogKey::new(&web, class), 0, [0; 2])),
            [5, 0]
        );
    }

    #[test]
    fn a_busy_flow_is_written_every_ten_minutes_and_at_once_when_its_peer_goes() {
        let key = LogKey::new(&tcp("10.8.0.2:40000", "192.0.2.2:22"), ACCEPTED);
        let at = |last: u64, is_served, seconds: u64| {
            let flow =
                LoggedFlow { sent: 1, received: 1, last_at: last * SECOND, ..Default::default() };
            due(&key, &flow, is_served, (seconds - 2) * SECOND, seconds * SECOND)
        };
        assert_eq!(
            [598, 601, 603].map(|now| at(590, Some(true), now)),
            [None, Some(Due::Progress), None]
        );
        assert_eq!([590, 1190].map(|last| at(last, Some(true), 1201)), [None, Some(Due::Progress)]);
        assert_eq!([at(4, Some(false), 4), at(4, None, 4)], [Some(Due::End), None]);
        assert_eq!(at(11, None, 11), Some(Due::End));
    }
}
