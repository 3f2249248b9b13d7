//! Queries, creates, updates and deletes conntrack entries over netlink.

use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute as Attribute, ConntrackMessage, ProtoInfo, ProtoInfoTCP, Status, TCPFlags,
};
use netlink_packet_netfilter::{NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use wgnode_abi::flow::{TCP_ESTABLISHED_SECONDS, Tuple};
use wgnode_abi::{Address, protocol};

use super::entry::{self, ESTABLISHED, original, tuple};
use super::timeouts::Timeouts;
use crate::node::nfnetlink::Netfilter;

// From linux/netfilter/nf_conntrack_tcp.h.
const BE_LIBERAL: u8 = 0x08;
const DATA_UNACKNOWLEDGED: u8 = 0x10;
const MAXACK_SET: u8 = 0x20;
/// Outlasts the time between two snapshots, each of which renews the entry.
const REPLICATED_UDP_SECONDS: u32 = 180;

#[derive(Default)]
pub struct Conntrack(Netfilter);

impl Conntrack {
    /// Whether the flow's packets may bypass conntrack. Its entry must have `seconds` left.
    pub fn may_bypass<A: Address>(&mut self, flow: &Tuple<A>, seconds: u32) -> io::Result<bool> {
        let (request, mut found) = (ConntrackMessage::Get(vec![original(flow)]), Vec::new());
        match self.0.request(family(flow.source.ip()), request, 0, |entry| found = decode(entry)) {
            Ok(()) => Ok(entry::may_bypass(&found, flow, seconds)),
            // Without connection tracking netfilter is stateless, so its verdict on one packet
            // holds for all.
            Err(_) if is_unused() => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// What `client` has sent to, if its packets reach `server` by this node.
    pub fn addressed(
        &mut self,
        protocol: u8,
        client: SocketAddr,
        server: SocketAddr,
    ) -> Option<SocketAddr> {
        let request =
            ConntrackMessage::Get(vec![Attribute::CtaTupleReply(tuple(protocol, server, client))]);
        let mut found = Vec::new();
        self.0.request(family(client.ip()), request, 0, |entry| found = decode(entry)).ok()?;
        entry::addressed_by(&found, client.ip())
    }

    /// Enters or renews a connection that another gateway carries, so that this node's firewall takes
    /// its next packet, from either side, for part of it. `service` is what the client has addressed.
    pub fn establish(
        &mut self,
        protocol: u8,
        client: SocketAddr,
        server: SocketAddr,
        service: Option<SocketAddr>,
    ) -> io::Result<()> {
        // One entry would make this node seem to track connections, and so end its direct path.
        if is_unused() {
            return Ok(());
        }
        let (to, is_tcp) = (service.unwrap_or(server), protocol == protocol::TCP);
        let seconds = if is_tcp { TCP_ESTABLISHED_SECONDS } else { REPLICATED_UDP_SECONDS };
        let mut renewal = vec![
            Attribute::CtaTupleOrig(tuple(protocol, client, to)),
            Attribute::CtaTimeout(seconds),
        ];
        // An entry from this node's own time as the gateway has sequence numbers that are out of date.
        if is_tcp {
            renewal.push(without_sequence_checks(Some(ESTABLISHED))?);
        }
        let mut new = renewal.clone();
        new.push(Attribute::CtaTupleReply(tuple(protocol, to, client)));
        new.push(Attribute::CtaStatus(Status::Confirmed | Status::SeenReply | Status::Assured));
        new.extend(service.map(|_| entry::destination_nat(server)));
        let mut send = |attributes, flags| {
            self.0.request(
                family(client.ip()),
                ConntrackMessage::New(attributes),
                NLM_F_ACK | flags,
                |_| (),
            )
        };
        match send(new, NLM_F_CREATE | NLM_F_EXCL) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => send(renewal, 0),
            result => result,
        }
    }

    /// Deletes the entry that has `tuple` in either direction, if there is one.
    pub fn delete<A: Address>(&mut self, tuple: &Tuple<A>) {
        let request = ConntrackMessage::Delete(vec![original(tuple)]);
        self.0.request(family(tuple.source.ip()), request, NLM_F_ACK, |_| ()).ok();
    }

    /// Deletes every entry in which a released address is the source of either direction.
    pub fn delete_from(&mut self, is_released: impl Fn(IpAddr) -> bool) -> io::Result<()> {
        let mut to_delete = Vec::new();
        let all = ConntrackMessage::Get(Vec::new());
        let listed = self.0.request(NetfilterProtoFamily::Unspec, all, NLM_F_DUMP, |message| {
            to_delete.extend(entry::tuple_sent_by(&decode(message), &is_released));
        });
        for (source, parts) in to_delete {
            let request = ConntrackMessage::Delete(vec![Attribute::CtaTupleOrig(parts)]);
            // The entry may have expired since the dump.
            self.0.request(family(source), request, NLM_F_ACK, |_| ()).ok();
        }
        if is_unused() { Ok(()) } else { listed }
    }

    /// Prepares an entry for missing most of its flow's packets. It gets a longer timeout, and for TCP
    /// conntrack must not:
    ///
    /// - check sequence numbers, or the next packet that it sees is INVALID;
    /// - take the last data that it saw for unacknowledged, or the entry expires after five idle
    ///   minutes;
    /// - check a reset against the last acknowledgement that it saw, or the entry outlives the
    ///   connection.
    pub fn refresh<A: Address>(&mut self, flow: &Tuple<A>, timeouts: Timeouts) -> io::Result<()> {
        let mut change = vec![original(flow)];
        if flow.is(protocol::TCP) {
            change.push(without_sequence_checks(None)?);
            change.push(Attribute::CtaTimeout(TCP_ESTABLISHED_SECONDS));
        } else {
            change.push(Attribute::CtaTimeout(timeouts.for_offloaded_udp()));
        }
        self.0.request(family(flow.source.ip()), ConntrackMessage::New(change), NLM_F_ACK, |_| ())
    }
}

/// The attribute for a TCP connection of which conntrack has missed packets.
fn without_sequence_checks(state: Option<u8>) -> io::Result<Attribute> {
    let flags = [BE_LIBERAL, BE_LIBERAL | DATA_UNACKNOWLEDGED | MAXACK_SET];
    let flags = TCPFlags::parse(&flags).map_err(io::Error::other)?;
    let mut tcp = vec![ProtoInfoTCP::OriginalFlags(flags.clone()), ProtoInfoTCP::ReplyFlags(flags)];
    tcp.extend(state.map(ProtoInfoTCP::State));
    Ok(Attribute::CtaProtoInfo(vec![ProtoInfo::TCP(tcp)]))
}

fn family(address: IpAddr) -> NetfilterProtoFamily {
    if address.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 }
}

fn decode(message: &[u8]) -> Vec<Attribute> {
    match NetlinkMessage::<NetfilterMessage>::deserialize(message).map(|message| message.payload) {
        Ok(NetlinkPayload::InnerMessage(message)) => match message.inner {
            NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry)) => entry,
            _ => Vec::new(),
        },
        _ => Vec::new(),
    }
}

/// Whether conntrack is not loaded, or tracks nothing in this network namespace.
fn is_unused() -> bool {
    match std::fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count") {
        Ok(count) => count.trim() == "0",
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    }
}
