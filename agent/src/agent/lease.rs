//! The gateway's Lease: it says that the agent lives, and what it has programmed.

use std::time::Duration;

use anyhow::Result;
use futures::future::select_all;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use wgnode_api::ObjectId;

use super::Options;
use crate::kube::client::{Requests, status_code};
use crate::kube::lease_health::{RENEW_EVERY, RETRY_AFTER, VALID};
use crate::kube::names::{self, GATEWAY_ROLE, ROLE_LABEL};
use crate::kube::report::{ANNOTATION, GatewayReport};

/// Time for the next agent's image to be pulled, during which the kernel serves the tunnels alone.
const RESTART_SECONDS: i32 = 120;
/// The least time between two writes, however fast peers change.
const PACE: Duration = Duration::from_millis(100);
const ATTEMPTS: u32 = 5;
const NEXT_ATTEMPT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Heartbeat {
    requests: Requests,
    id: ObjectId,
    node: String,
}

impl Heartbeat {
    pub fn new(requests: Requests, options: &Options) -> Self {
        let id = ObjectId::new(&options.namespace, names::lease(&options.node));
        Self { requests, id, node: options.node.clone() }
    }

    pub async fn run(self, mut reports: watch::Receiver<Option<GatewayReport>>) {
        let mut is_failing = false;
        loop {
            let (started, report) = (Instant::now(), reports.borrow_and_update().clone());
            if let Some(report) = report {
                let renewed = self.renew_despite_dead_connections(&report).await;
                if let (Err(error), false) = (&renewed, is_failing) {
                    tracing::warn!("{error:#}; the tunnels go on");
                }
                is_failing = renewed.is_err();
            }
            let next = started + if is_failing { RETRY_AFTER } else { RENEW_EVERY };
            sleep(PACE).await;
            if let Ok(Err(_)) = timeout_at(next, reports.changed()).await {
                return;
            }
        }
    }

    /// A connection to an API server that has lost power just falls silent, and the pool may hold
    /// several. So one that is slow is not waited for alone: another is tried beside it.
    async fn renew_despite_dead_connections(&self, report: &GatewayReport) -> Result<()> {
        let attempts = (0..ATTEMPTS).map(|number| {
            Box::pin(async move {
                sleep(number * NEXT_ATTEMPT).await;
                self.renew(report).await
            })
        });
        select_all(attempts).await.0
    }

    async fn renew(&self, report: &GatewayReport) -> Result<()> {
        let lease = json!({
            "metadata": {
                "namespace": self.id.namespace,
                "name": self.id.name,
                "labels": {ROLE_LABEL: GATEWAY_ROLE},
                "annotations": {ANNOTATION: serde_json::to_string(report)?},
            },
            "spec": {
                "holderIdentity": self.node,
                "leaseDurationSeconds": VALID.as_secs(),
                "renewTime": MicroTime(Timestamp::now()),
            },
        });
        match self.requests.merge::<Lease>(&self.id, lease.clone()).await {
            Err(error) if status_code(&error) == Some(404) => {
                self.requests.create::<Lease>(&serde_json::from_value(lease)?).await.map(drop)
            }
            result => result.map(drop),
        }
    }

    /// What the last agent on this node said.
    pub async fn last_report(&self) -> GatewayReport {
        let lease = self.requests.get::<Lease>(&self.id).await.ok().flatten();
        lease.as_ref().map(GatewayReport::of).unwrap_or_default()
    }

    /// Before a restart, so that it is not taken for a failure.
    pub async fn pause(&self) {
        let spec = json!({"leaseDurationSeconds": RESTART_SECONDS, "renewTime": MicroTime(Timestamp::now())});
        self.requests.merge::<Lease>(&self.id, json!({"spec": spec})).await.ok();
    }

    pub async fn resign(&self) {
        self.requests.delete::<Lease>(&self.id).await.ok();
    }
}
