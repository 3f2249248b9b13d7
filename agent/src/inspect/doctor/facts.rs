//! What `doctor` reads from the system, as plain data.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use aya::util::KernelVersion;
use jiff::Timestamp;
use wgnode_api::ObjectId;
use wgnode_core::pool::Family;

use crate::inspect::model::{Drops, Flow, GatewayStatus, Trace};
use crate::node::dns::DnsHealth;
use crate::node::firewall::Blocker;

/// A drop, a flow or a repair that is older than this is no longer taken for a symptom.
pub const RECENT_SECONDS: u64 = 300;

/// Kernel settings and counters that matter whether or not wgnode runs. `None` means unreadable.
pub struct MachineFacts {
    pub kernel_release: String,
    pub kernel_version: Option<KernelVersion>,
    /// The `rp_filter` sysctl of each uplink, and of `all`.
    pub rp_filter: BTreeMap<String, u8>,
    /// The kernel's `IPReversePathFilter` counter.
    pub reverse_path_drops: u64,
    /// The first and the last port of `ip_local_port_range`.
    pub ephemeral_ports: Option<(u16, u16)>,
    /// `nf_conntrack_count` and `nf_conntrack_max`.
    pub conntrack: Option<(u64, u64)>,
    /// If the AWS VPC CNI has its SNAT chains here, the addresses that their rules compare with.
    pub aws_snat_exemptions: Option<Vec<Vec<u8>>>,
}

/// What decides whether a network with the default settings could be served on this machine.
pub struct PreinstallFacts {
    /// WireGuard is loaded, built in, or installed as a module.
    pub has_kernel_wireguard: bool,
    pub has_tun: bool,
    /// `None` if the command runs without the capabilities to read them.
    pub privileged: Option<PrivilegedFacts>,
    /// Whether IPv4 forwarding is on, or why the sysctl cannot be read.
    pub forwarding: Result<bool, String>,
    pub is_default_port_in_use: bool,
}

pub struct PrivilegedFacts {
    /// The result of loading a trivial tc program.
    pub bpf: Result<(), String>,
    pub forwarding_blockers: Vec<Blocker>,
    /// The input chains that would drop packets to the default listen port.
    pub port_blockers: Vec<Blocker>,
}

/// What the checks of a running gateway need beyond its `NodeView`.
pub struct GatewayFacts {
    /// In a check of one peer, it lists only that peer and its network.
    pub status: GatewayStatus,
    pub drops: Vec<Drops>,
    /// The families for which node-wide forwarding is on.
    pub forwarding: BTreeSet<Family>,
    /// The indexes of the links whose own IPv4 `forwarding` sysctl is 0.
    pub links_not_forwarding: BTreeSet<u32>,
    /// By listen port, the input chains that would drop its packets.
    pub port_blockers: BTreeMap<u16, Vec<Blocker>>,
    pub dns: BTreeMap<ObjectId, DnsHealth>,
    pub now: Instant,
}

pub struct PeerFacts {
    pub flows: Vec<Flow>,
    /// For each of the peer's DNS servers, the trace of a query to it.
    pub dns_traces: Vec<Trace>,
    /// Those of the Services that its rules name which have no ready endpoint.
    pub dead_services: Vec<ObjectId>,
    pub now: Timestamp,
}

#[cfg(test)]
mod healthy {
    use super::*;
    use crate::inspect::fixtures;
    use crate::inspect::view::NodeView;

    impl MachineFacts {
        pub fn healthy() -> Self {
            Self {
                kernel_release: "6.1.0".to_owned(),
                kernel_version: Some(KernelVersion::new(6, 1, 0)),
                rp_filter: BTreeMap::new(),
                reverse_path_drops: 0,
                ephemeral_ports: Some((32768, 60999)),
                conntrack: Some((10, 1000)),
                aws_snat_exemptions: None,
            }
        }
    }

    impl GatewayFacts {
        pub fn healthy(view: &NodeView) -> Self {
            Self {
                status: fixtures::status(view),
                drops: Vec::new(),
                forwarding: Family::ALL.into(),
                links_not_forwarding: BTreeSet::new(),
                port_blockers: BTreeMap::new(),
                dns: BTreeMap::new(),
                now: Instant::now(),
            }
        }
    }

    impl PeerFacts {
        pub fn healthy() -> Self {
            Self {
                flows: Vec::new(),
                dns_traces: Vec::new(),
                dead_services: Vec::new(),
                now: fixtures::now(),
            }
        }
    }
}
