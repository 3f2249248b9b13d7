//! Creates, adopts and removes the WireGuard devices, one for each network.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rtnetlink::Handle;
use wgnode_api::ObjectId;
use wgnode_core::desired::{Network, device_name};

use super::topology::Topology;
use super::wireguard::{Device, Implementation};
use super::{links, port};

pub struct Devices {
    handle: Handle,
    open: BTreeMap<ObjectId, Device>,
}

impl Devices {
    pub fn new(handle: Handle) -> Self {
        Self { handle, open: BTreeMap::new() }
    }

    pub fn get(&self, id: &ObjectId) -> Option<&Device> {
        self.open.get(id)
    }

    pub fn get_mut(&mut self, id: &ObjectId) -> Option<&mut Device> {
        self.open.get_mut(id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ObjectId, &Device)> {
        self.open.iter()
    }

    /// As [`Device::invalidate`], for each device.
    pub fn invalidate(&mut self) {
        self.open.values_mut().for_each(Device::invalidate);
    }

    /// The network's device, and whether this call created it.
    pub async fn ensure(
        &mut self,
        network: &Network,
        topology: &Topology,
    ) -> Result<(&mut Device, bool)> {
        let mut link = topology.link_named(&device_name(&network.id));
        if self.get(&network.id).is_some_and(|device| !device.suits(network, link)) {
            let deleted = self.release(&network.id).await?;
            link = link.filter(|link| Some(link.index) != deleted);
        }
        if link.is_none() {
            port::try_port(network.listen_port())?;
        }
        let device = match self.open.remove(&network.id) {
            Some(device) => device,
            None => Device::open(&self.handle, network, link).await?,
        };
        Ok((self.open.entry(network.id.clone()).or_insert(device), link.is_none()))
    }

    /// Deletes every device of ours except those of `wanted`, including an earlier process's.
    /// Returns how many it deleted.
    pub async fn keep_only(
        &mut self,
        wanted: &BTreeSet<&ObjectId>,
        topology: &Topology,
    ) -> Result<usize> {
        for id in self.open.keys().filter(|id| !wanted.contains(id)).cloned().collect::<Vec<_>>() {
            self.release(&id).await?;
        }
        let names: BTreeSet<String> = wanted.iter().map(|id| device_name(id)).collect();
        let unwanted: Vec<_> = topology
            .links
            .iter()
            .filter(|link| link.is_ours() && !names.contains(&link.name))
            .collect();
        for link in &unwanted {
            links::delete(&self.handle, link.index).await?;
        }
        Ok(unwanted.len())
    }

    pub async fn remove(&mut self, id: &ObjectId) -> Result<()> {
        let Some(index) = self.get(id).map(|device| device.index) else { return Ok(()) };
        self.release(id).await?;
        links::delete(&self.handle, index).await
    }

    /// Stops the userspace devices, which cannot outlive the process.
    pub async fn close(self) {
        for device in self.open.into_values() {
            device.close().await;
        }
    }

    /// Closes a device. A kernel device stays on the node. A userspace device is deleted, and its
    /// index returned.
    async fn release(&mut self, id: &ObjectId) -> Result<Option<u32>> {
        let Some(device) = self.open.remove(id) else { return Ok(None) };
        let deleted =
            (device.implementation() == Implementation::Userspace).then_some(device.index);
        device.close().await;
        // A TUN device lasts until its last descriptor is closed, and a gotatun task may hold one
        // for a while. So delete the link explicitly.
        if let Some(index) = deleted {
            links::delete(&self.handle, index).await?;
        }
        Ok(deleted)
    }
}
