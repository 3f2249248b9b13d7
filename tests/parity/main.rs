//! Compares the datapath with iptables, and the direct path with the kernel's. These tests send too
//! much traffic for an emulated kernel.

mod changes;
mod layout;
mod many_flows;
mod nodes;
mod oracle;
mod paths;
mod request;
