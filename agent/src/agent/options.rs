//! The agent's settings.

use crate::inspect::portal_endpoint;
use crate::{failover, node};

pub struct Options {
    /// The name of this node's Node object.
    pub node: String,
    /// The namespace that wgnode is installed in.
    pub namespace: String,
    /// The DaemonSet that runs this agent, if one does.
    pub daemon_set: Option<String>,
    /// This agent's pod, if it runs in one.
    pub pod: Option<String>,
    pub failover: failover::Options,
    pub portal: portal_endpoint::Options,
    pub gateway: node::Options,
}
