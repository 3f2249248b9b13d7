//! Compares the datapath with iptables, and the direct path with the kernel's. These tests send too
//! much traffic for an emulated kernel.

mod many_flows;
mod oracle;
mod paths;
