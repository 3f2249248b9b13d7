/// What became of a packet. The number is its place in a pinned map, so new ones go last.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Translated and sent on the direct path.
    Direct,
    /// Translated on the kernel's path.
    Translated,

    /// Dropped: its source is no peer of the device that it came through.
    UnknownPeer,
    /// Dropped: its headers are cut short or make no sense.
    Malformed,
    /// Dropped: for the gateway's tunnel address, or a link-local or metadata address.
    ClosedAddress,
    /// Dropped: the peer's policy rejects it.
    Policy,
    /// Dropped: from a peer of one network to a peer of another.
    OtherNetwork,
    /// Dropped: the NAT knows only TCP, UDP and ICMP echo.
    UnsupportedProtocol,
    /// Dropped: an answer or an ICMP error that belongs to no flow.
    NoFlow,
    /// Dropped: a reply for a peer that has been removed.
    PeerGone,
    /// Dropped: the device has no address of this family to translate to.
    NoSourceAddress,
    /// Dropped: every port towards that destination is in use.
    NoFreePort,
    /// Dropped: the flow table is full.
    TableFull,
    /// Dropped: the kernel could not change the packet.
    RewriteFailed,
}

impl Counter {
    /// The size of the map, with room for counters to come.
    pub const SLOTS: u32 = 64;
}
