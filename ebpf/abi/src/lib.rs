//! What the eBPF programs and the agent share.
//!
//! These layouts outlive the agent in pinned maps. aya does not check a pinned map's layout, so any
//! change to a key or a value needs a new name for its map. No type here has implicit
//! padding: the kernel hashes and copies every byte.

#![no_std]

mod address;
mod counter;
mod device;
pub mod failover;
pub mod flow;
pub mod flow_log;
pub mod hosts;
pub mod lease;
pub mod offload;
pub mod peer;
pub mod policy;
pub mod protocol;
mod settings;
mod time;
pub mod transit;

pub use address::{Address, V4, V6};
pub use counter::{Counter, DropKey, Drops};
pub use device::{Alias, SourceKey, Uplink};
#[expect(deprecated)]
pub use peer::Peer;
pub use peer::PeerEntry;
pub use settings::NodeSettings;
pub use time::{MILLISECOND, SECOND};

/// The capacities of the maps.
pub mod maps {
    pub const PEERS: u32 = 65_536;
    pub const SITES: u32 = 65_536;
    pub const UPLINKS: u32 = 4096;
    pub const RANGES: u32 = 65_536;
    pub const SOURCES: u32 = 1 << 20;
    /// The default of `--max-flows`.
    pub const FLOWS: u32 = 131_072;
    #[deprecated(note = "the offload table grows with its use")]
    pub const LEASES: u32 = 32_768;
    pub const DROPS: u32 = 131_072;
    pub const POLICY: u32 = 1 << 20;
    pub const HOSTS: u32 = 131_072;
}

#[cfg(feature = "aya")]
#[expect(deprecated, reason = "the deprecated layouts are still valid map values")]
mod pod {
    use super::*;

    macro_rules! plain_data {
        ($($name:ty),*) => {$(
            // SAFETY: `repr(C)` integers with no padding, so every bit pattern is a value.
            unsafe impl aya::Pod for $name {}
        )*};
    }
    macro_rules! plain_data_of_any_family {
        ($($name:ty),*) => {$(
            // SAFETY: `repr(C)` integers with no padding in either family, as the test of sizes
            // checks.
            unsafe impl<A: Address> aya::Pod for $name {}
        )*};
    }
    plain_data!(
        V4,
        V6,
        policy::PolicyKey,
        peer::PeerLimits,
        peer::Terms,
        peer::Meter,
        peer::OtherPrefixes,
        offload::Control,
        failover::Settings,
        failover::Endpoint,
        failover::Recipient,
        failover::SentHandshake,
        flow_log::LogKey,
        flow_log::LoggedFlow,
        hosts::HostKey,
        hosts::HostEntry,
        transit::Destination,
        NodeSettings,
        DropKey,
        Drops
    );
    plain_data_of_any_family!(
        PeerEntry<A>,
        Peer<A>,
        Alias<A>,
        Uplink<A>,
        SourceKey<A>,
        peer::RangeKey<A>,
        flow::Tuple<A>,
        flow::Flow<A>,
        flow::Owner<A>,
        offload::Offload<A>,
        offload::Event<A>,
        lease::Lease<A>,
        lease::Approval<A>
    );
}

#[cfg(test)]
mod tests {
    use super::flow::*;
    use super::offload::*;
    use super::peer::*;
    use super::*;

    /// Each size is the sum of the fields. If one changes, rename the map that holds the type.
    #[test]
    fn pinned_layouts_keep_their_sizes_and_have_no_padding() {
        assert_eq!([size_of::<PeerEntry<V4>>(), size_of::<PeerEntry<V6>>()], [48, 72]);
        assert_eq!([size_of::<Uplink<V4>>(), size_of::<Uplink<V6>>()], [12, 24]);
        assert_eq!([size_of::<SourceKey<V4>>(), size_of::<SourceKey<V6>>()], [12, 24]);
        assert_eq!([size_of::<RangeKey<V4>>(), size_of::<RangeKey<V6>>()], [8, 20]);
        assert_eq!([size_of::<Tuple<V4>>(), size_of::<Tuple<V6>>()], [16, 40]);
        assert_eq!([size_of::<Owner<V4>>(), size_of::<Owner<V6>>()], [16, 28]);
        assert_eq!([size_of::<Flow<V4>>(), size_of::<Flow<V6>>()], [40, 64]);
        assert_eq!([size_of::<Offload<V4>>(), size_of::<Offload<V6>>()], [64, 112]);
        assert_eq!([size_of::<Event<V4>>(), size_of::<Event<V6>>()], [28, 52]);
        assert_eq!(size_of::<Control>(), 24);
        assert_eq!(
            [size_of::<failover::Recipient>(), size_of::<failover::SentHandshake>()],
            [24, 188]
        );
        assert_eq!([size_of::<PeerLimits>(), size_of::<Meter>()], [56, 32]);
        assert_eq!([size_of::<DropKey>(), size_of::<Drops>()], [16, 56]);
        assert_eq!(size_of::<policy::PolicyKey>(), 28);
        assert_eq!([size_of::<hosts::HostKey>(), size_of::<hosts::HostEntry>()], [28, 280]);
    }
}
