//! The WireGuard devices that this process serves, by network: makes, adopts and removes them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rtnetlink::Handle;
use wgnode_api::ObjectId;
use wgnode_core::desired::{Network, device_name};

use super::links;
use super::topology::Topology;
use super::wireguard::{Device, Implementation};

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

    /// Makes the next plan read each device again.
    pub fn forget(&mut self) {
        self.open.values_mut().for_each(Device::forget);
    }

    /// The network's device, and whether it was made just now.
    pub async fn ensure(
        &mut self,
        network: &Network,
        topology: &Topology,
    ) -> Result<(&mut Device, bool)> {
        let mut link = topology.link_named(&device_name(&network.id));
        if self.get(&network.id).is_some_and(|device| !device.suits(network, link)) {
            let ended = self.release(&network.id).await?;
            link = link.filter(|link| Some(link.index) != ended);
        }
        if link.is_none() {
            links::try_port(network.listen_port())?;
        }
        let device = match self.open.remove(&network.id) {
            Some(device) => device,
            None => Device::open(&self.handle, network, link).await?,
        };
        Ok((self.open.entry(network.id.clone()).or_insert(device), link.is_none()))
    }

    /// Removes every device of ours but those of `wanted`, also ones that an earlier process made.
    /// Returns how many that was.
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

    /// Ends the userspace devices, which cannot outlive the process.
    pub async fn close(self) {
        for device in self.open.into_values() {
            device.close().await;
        }
    }

    /// Lets go of a device. The kernel's stays; of a userspace one, returns the index that it had.
    async fn release(&mut self, id: &ObjectId) -> Result<Option<u32>> {
        let Some(device) = self.open.remove(id) else { return Ok(None) };
        let ended = (device.implementation() == Implementation::Userspace).then_some(device.index);
        device.close().await;
        // A TUN device goes with its last descriptor, which a task of gotatun's may hold for a while.
        if let Some(index) = ended {
            links::delete(&self.handle, index).await?;
        }
        Ok(ended)
    }
}
