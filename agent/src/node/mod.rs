//! Programs this node: WireGuard devices, their addresses and routes, and the eBPF datapath.
//!
//! The kernel holds the state. Whatever is there is adopted, only differences are written, and all
//! of it stays when the process exits.

pub mod bpffs;
mod closed;
pub mod datapath;
mod devices;
pub mod dial;
pub mod dns;
mod down;
mod drift;
mod facts;
pub mod firewall;
pub mod floating;
pub mod forwarding;
mod gateway;
mod links;
mod local_prefixes;
mod lock;
mod model;
mod mtu;
mod netlink;
mod nfnetlink;
mod options;
mod port;
mod privileges;
mod return_routes;
mod routing_events;
mod sources;
#[cfg(test)]
pub mod testing;
pub mod topology;
pub mod transit;
pub mod uplinks;
pub mod wireguard;

#[cfg(test)]
pub use wgnode_core::assemble::Admitted;
pub use wgnode_core::assemble::{Desired, Role};

pub use self::down::down;
pub use self::drift::DriftWatch;
pub use self::facts::node_facts;
pub use self::gateway::{Gateway, NodeSnapshot, PeerChanges, SnapshotHandle};
#[cfg(test)]
pub use self::model::NetworkReport;
pub use self::model::{BoundNetwork, LAST_GOOD_FILE, Report, ServedDevice, SiteReport};
pub use self::mtu::{OVERHEAD, uplink_mtu};
pub use self::options::{
    BoundsOptions, ClusterOptions, ClusterRouteOptions, ClusterRouteRanges, FloatingOptions,
    Options,
};
pub use self::privileges::require_privileges;
pub use self::topology::{device_names, main_address};
pub use self::wireguard::Implementation;
