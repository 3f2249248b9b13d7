//! The netlink client for netfilter, which serves both conntrack and nftables.

use std::io;

use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use netlink_sys::protocols::NETLINK_NETFILTER;

use super::netlink::Netlink;

pub struct Netfilter(Netlink);

impl Default for Netfilter {
    fn default() -> Self {
        Self(Netlink::new(NETLINK_NETFILTER))
    }
}

impl Netfilter {
    /// As [`Netlink::request`].
    pub fn request(
        &mut self,
        family: NetfilterProtoFamily,
        request: impl Into<NetfilterMessageInner>,
        flags: u16,
        each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        self.0.request(
            NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request).into(),
            flags,
            each,
        )
    }
}
