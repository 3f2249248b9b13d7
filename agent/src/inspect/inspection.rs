//! The starting point of every answer: a snapshot of the gateway, and handles to read the kernel.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use wgnode_api::ObjectId;

use super::view::NodeView;
use crate::failover::status::FailoverStatus;
use crate::history::History;
use crate::kube::client::Requests;
use crate::node::datapath::{FlowLog, Maps, OpenedAddresses};
use crate::node::dns::Resolver;
use crate::node::topology::{self, Topology};
use crate::node::wireguard::DeviceHandle;
use crate::node::{NodeSnapshot, Options, SnapshotHandle};

pub(super) struct Inspection {
    pub view: NodeView,
    pub options: Options,
    pub maps: Arc<Maps>,
    pub opened: Arc<OpenedAddresses>,
    pub resolvers: BTreeMap<ObjectId, Arc<Resolver>>,
    pub history: History,
    pub flow_log: Arc<FlowLog>,
    pub devices: BTreeMap<ObjectId, DeviceHandle>,
    pub netlink: rtnetlink::Handle,
    /// `None` without a cluster.
    pub requests: Option<Requests>,
    pub failover: Option<FailoverStatus>,
}

impl Inspection {
    pub async fn begin(
        node: String,
        snapshots: &SnapshotHandle,
        requests: Option<Requests>,
    ) -> Result<Self> {
        let NodeSnapshot {
            options,
            desired,
            bound,
            report,
            devices,
            maps,
            sites,
            resolvers,
            opened,
            history,
            flow_log,
            hooks,
            blockers,
        } = snapshots.take().await?;
        let netlink = topology::connect()?;
        let view = NodeView {
            node,
            desired,
            bound,
            report,
            sites,
            hooks,
            blockers,
            topology: Topology::read()?,
            max_flows: options.max_flows,
            flows_per_peer: options.flows_per_peer,
        };
        Ok(Self {
            view,
            options,
            maps,
            opened,
            resolvers,
            history,
            flow_log,
            devices,
            netlink,
            requests,
            failover: None,
        })
    }
}
