//! The install settings that the programs read.

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeSettings {
    /// The nanoseconds of a peer's allowance that one packet to the gateway's DNS server takes.
    pub dns_interval: u32,
    /// The UDP port between nodes, in network order. 0 without cluster routes.
    pub transit_port: u16,
    pub padding: u16,
}
