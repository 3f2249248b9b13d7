//! The cluster's two gateway nodes, on its LAN.

mod guest;
mod host;

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use wgnode_lab::cluster::ControlPlane;

use self::guest::GuestGateways;
use self::host::HostGateway;

/// Each node's name, and the last octet of its address.
pub const NODES: [(&str, u8); 2] = [("one", 11), ("two", 12)];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum GatewayKernel {
    /// An emulated Linux 6.12, with the kernel's WireGuard
    #[value(name = "6.12")]
    Guest,
    /// This machine's kernel: much quicker, but with no faults that need the kernel's WireGuard
    Host,
}

pub enum Gateways {
    Guest(GuestGateways),
    Host(BTreeMap<&'static str, HostGateway>),
}

impl Gateways {
    /// Starts both agents. `route` is the `ip route` to the server.
    pub fn start(kernel: GatewayKernel, plane: &ControlPlane, route: &str) -> Result<Self> {
        let on_host =
            |node: (&'static str, u8)| Ok((node.0, HostGateway::start(plane, node, route)?));
        Ok(match kernel {
            GatewayKernel::Guest => Self::Guest(GuestGateways::start(plane, &NODES, route)?),
            GatewayKernel::Host => {
                Self::Host(NODES.into_iter().map(on_host).collect::<Result<_>>()?)
            }
        })
    }

    pub fn guest(&self) -> Result<&GuestGateways> {
        match self {
            Self::Guest(guest) => Ok(guest),
            Self::Host(_) => bail!("this needs the kernel's WireGuard"),
        }
    }

    /// Runs a script on the node, in the folder that holds its agent's `bpf`, `state` and `pid`.
    pub fn run_on(&self, node: &str, script: &str) -> Result<String> {
        match self {
            Self::Guest(guest) => guest.run_on(node, script),
            Self::Host(hosts) => hosts[node].run(script),
        }
    }

    pub fn run_on_all(&self, script: &str) -> Result<()> {
        NODES.iter().try_for_each(|(node, _)| self.run_on(node, script).map(drop))
    }

    pub fn ensure_running(&self, node: &str) -> Result<()> {
        match self {
            Self::Guest(guest) => guest.run_on(node, "kill -0 $(cat pid)").map(drop),
            Self::Host(hosts) => hosts[node].agent.ensure_running(),
        }
    }

    pub fn logs(&self) -> String {
        let log = |(node, _)| match self {
            Self::Guest(guest) => guest.log(node),
            Self::Host(hosts) => hosts[node].agent.report() + "\n",
        };
        NODES.map(log).concat()
    }
}
