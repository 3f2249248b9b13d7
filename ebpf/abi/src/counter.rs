//! The packet counters, and the record of each peer's dropped packets.

use crate::address::V6;
use crate::flow::Tuple;

macro_rules! counters {
    ($($variant:ident $name:literal: $meaning:literal,)*) => {
        /// What happened to a packet. The discriminant is an index into a pinned map, so add new
        /// variants at the end.
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Counter {
            $(#[doc = $meaning] $variant,)*
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The counter's name in metrics and in JSON.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub const fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }
        }
    };
}

counters! {
    Direct "direct": "sent on the direct path",
    Kernel "kernel": "sent through the node's routing and netfilter",
    Opened "opened": "opened a flow",
    UnknownPeer "unknown_peer": "its source is no peer of the device that it came through",
    Malformed "malformed": "its headers are cut short or make no sense",
    ClosedAddress "closed_address": "it is for a gateway's tunnel address, a port between nodes, or a broadcast, link-local or metadata address",
    ClosedRange "closed_range": "the install settings close its destination",
    Policy "policy": "the peer's egress policy rejects it",
    OtherNetwork "other_network": "it is from a peer of another network",
    Isolated "isolated": "it is from another peer, and the network has peerIsolation",
    UploadLimit "upload_limit": "the peer is over its uploadSpeed",
    DownloadLimit "download_limit": "the peer is over its downloadSpeed",
    UnsupportedProtocol "unsupported_protocol": "the NAT knows only TCP, UDP and ICMP echo",
    NoFlow "no_flow": "it is an answer or an ICMP error that belongs to no flow",
    PeerGone "peer_gone": "it is for a peer that is not there, or no longer",
    NoSourceAddress "no_source_address": "the node has no address of its family to translate it to",
    NoFreePort "no_free_port": "every NAT port towards its destination is in use",
    OverQuota "over_quota": "the peer has as many flows as it may have",
    TableFull "table_full": "the flow table is full",
    RewriteFailed "rewrite_failed": "the kernel could not change it",
    PolicyInbound "policy_inbound": "it is for a peer whose egress policy would reject the answer",
    DnsLimit "dns_limit": "the peer asks the gateway's DNS server too often, or in fragments",
}

impl Counter {
    /// The size of the counters map. It has spare slots, so a new counter needs no new layout.
    pub const SLOTS: u32 = 64;

    pub const fn is_drop(self) -> bool {
        !matches!(self, Self::Direct | Self::Kernel | Self::Opened)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DropKey {
    /// The peer's id, or 0 if the packet belongs to no known peer.
    pub peer: u64,
    /// A [`Counter`].
    pub reason: u64,
}

/// How many packets were dropped for one [`DropKey`], and the time and tuple of the last.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Drops {
    pub count: u64,
    pub last_at: u64,
    pub last: Tuple<V6>,
}
