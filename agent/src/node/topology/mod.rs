//! The node's links, addresses, routes and routing rules, read over rtnetlink.

mod model;
mod parse;
mod read;
mod requests;
mod rule;

pub use self::model::{
    ALIAS_PREFIX, Address, FLOATING_PROTOCOL, Link, Route, TRANSIT_DEVICE, Topology, TransitDevice,
};
pub use self::parse::is_floating;
pub use self::read::{device_names, has_tcx, main_address};
pub use self::requests::{NextHop, connect, errno, next_hop};
pub use self::rule::{DEFAULT_TABLE, LOCAL_TABLE, MAIN_TABLE, Rule};
