//! The gateways that every scenario compares.

use anyhow::Result;

use super::gateway::{Gateway, Path};

pub const PEERS: u32 = 10_000;

pub struct Rig {
    pub forwarding: Gateway,
    pub iptables: Gateway,
    pub nftables: Gateway,
    pub wgnode: Gateway,
}

impl Rig {
    pub fn build() -> Result<Self> {
        let build = |path| Gateway::build(path, PEERS);
        Ok(Self {
            forwarding: build(Path::Forwarding)?,
            iptables: build(Path::Iptables)?,
            nftables: build(Path::Nftables)?,
            wgnode: build(Path::Wgnode)?,
        })
    }

    /// The two masquerades, and wgnode.
    pub fn compared(&self) -> [&Gateway; 3] {
        [&self.iptables, &self.nftables, &self.wgnode]
    }
}
