//! Adds, renews and removes floating addresses.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressProtocol, CacheInfo};
use rtnetlink::{AddressAddRequest, Handle};
use tokio::time::Instant;
use wgnode_core::pool::Family;

use super::announce::announce;
use super::placement::Placed;
use crate::node::topology::{FLOATING_PROTOCOL, Topology, errno};

/// How long the kernel keeps an address that is not renewed. `None` is for ever.
pub type Lifetime = Option<Duration>;

/// The floating addresses that this node has, each with the time of its last renewal.
pub struct HeldAddresses {
    handle: Handle,
    renewed_at: BTreeMap<Placed, Instant>,
}

impl HeldAddresses {
    /// Starts from the addresses that an earlier process has left.
    pub fn adopt(handle: Handle, topology: &Topology) -> Self {
        let now = Instant::now();
        Self { handle, renewed_at: topology.floating.iter().map(|one| (one.into(), now)).collect() }
    }

    pub fn all(&self) -> Vec<Placed> {
        self.renewed_at.keys().copied().collect()
    }

    pub fn renewed_at(&self, placed: &Placed) -> Option<Instant> {
        self.renewed_at.get(placed).copied()
    }

    /// Adds the address, or renews it. It is deprecated from the start and has no subnet, so that the
    /// kernel never picks it as the source of the node's own packets.
    pub async fn hold(&mut self, placed: Placed, lifetime: Lifetime) -> Result<()> {
        let (mut request, mut times) = (self.request(placed).replace(), CacheInfo::default());
        times.ifa_valid = lifetime.map_or(u32::MAX, |lifetime| lifetime.as_secs() as u32);
        request.message_mut().attributes.extend([
            AddressAttribute::CacheInfo(times),
            AddressAttribute::Flags(AddressFlags::Nodad | AddressFlags::Noprefixroute),
            AddressAttribute::Protocol(AddressProtocol::Other(FLOATING_PROTOCOL)),
        ]);
        let now = Instant::now();
        request
            .execute()
            .await
            .with_context(|| format!("adding the address {}", placed.address))?;
        self.renewed_at.insert(placed, now);
        Ok(())
    }

    pub async fn release(&mut self, placed: Placed) -> Result<()> {
        let removal = self.handle.address().del(self.request(placed).message_mut().clone());
        match removal.execute().await {
            Err(error) if !matches!(errno(&error), Some(libc::EADDRNOTAVAIL | libc::ENODEV)) => {
                Err(error).with_context(|| format!("removing the address {}", placed.address))
            }
            _ => {
                self.renewed_at.remove(&placed);
                Ok(())
            }
        }
    }

    fn request(&self, Placed { address, link }: Placed) -> AddressAddRequest {
        let mut request = self.handle.address().add(link, address, Family::of(address).bits());
        request
            .message_mut()
            .attributes
            .retain(|one| !matches!(one, AddressAttribute::Broadcast(_)));
        request
    }
}

/// For a machine that has no standby: gives it these floating addresses for good, and no others.
pub async fn hold_only(handle: &Handle, topology: &Topology, wanted: &[Placed]) -> Result<()> {
    let mut held = HeldAddresses::adopt(handle.clone(), topology);
    let present = held.all();
    for placed in present.iter().filter(|placed| !wanted.contains(placed)) {
        held.release(*placed).await?;
    }
    for placed in wanted.iter().filter(|placed| !present.contains(placed)) {
        held.hold(*placed, None).await?;
        if let Err(error) = announce(*placed) {
            tracing::warn!("{error:#}; neighbours may send it to its last holder for a while");
        }
    }
    Ok(())
}
