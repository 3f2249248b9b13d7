//! The gateway's Lease. Its renewals show that the agent is alive, and an annotation on it reports
//! what the agent has programmed.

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

use super::options::Options;
use super::pace::Pace;
use crate::kube::client::{Requests, status_code};
use crate::kube::lease_health::{RENEW_EVERY, RETRY_AFTER, VALID};
use crate::kube::names::{self, GATEWAY_ROLE, ROLE_LABEL};
use crate::kube::report::{ANNOTATION, GatewayReport};
use crate::telemetry;

/// The Lease's duration across a restart: long enough to pull the next agent's image.
pub const RESTART: Duration = Duration::from_secs(120);
/// A renewal that has no answer yet is sent again, this many times in all and this far apart.
const ATTEMPTS: u32 = 5;
const NEXT_ATTEMPT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct GatewayLease {
    requests: Requests,
    id: ObjectId,
    node: String,
}

impl GatewayLease {
    pub fn new(requests: Requests, options: &Options) -> Self {
        let id = ObjectId::new(&options.namespace, names::lease(&options.node));
        Self { requests, id, node: options.node.clone() }
    }

    /// Renews the Lease on a timer and whenever `reports` signals a change, from the first report on.
    /// An agent that makes no progress lets it expire, since it would apply no revocation.
    pub async fn run(self, mut reports: watch::Receiver<Option<GatewayReport>>) {
        let (mut is_failing, mut was_stalled) = (false, false);
        let mut pace = Pace::new(Instant::now());
        loop {
            let (started, report) = (Instant::now(), reports.borrow_and_update().clone());
            let stall = telemetry::stall();
            if let (Some(cause), false) = (&stall, was_stalled) {
                tracing::error!(
                    "{cause}; the Lease is not renewed, so that another gateway takes over"
                );
            }
            was_stalled = stall.is_some();
            if let Some(report) = report.filter(|_| !was_stalled) {
                let renewed = self.renew_despite_dead_connections(&report).await;
                if let (Err(error), false) = (&renewed, is_failing) {
                    tracing::warn!(
                        "{error:#}; the Lease is not renewed, but the tunnels keep running"
                    );
                }
                is_failing = renewed.is_err();
            }
            let next = started + if is_failing { RETRY_AFTER } else { RENEW_EVERY };
            sleep(pace.pause_after_write(Instant::now())).await;
            if let Ok(Err(_)) = timeout_at(next, reports.changed()).await {
                return;
            }
        }
    }

    /// A connection to an API server that has lost power hangs without an error, and the client's
    /// pool may hold several such connections. So a slow request is sent again on another
    /// connection, and the first answer counts.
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

    /// The report of the previous agent on this node, or an empty one.
    pub async fn last_report(&self) -> GatewayReport {
        let lease = self.requests.get::<Lease>(&self.id).await.ok().flatten();
        lease.as_ref().map(GatewayReport::of).unwrap_or_default()
    }

    /// Lengthens the Lease before a restart, so that nobody fails over. Returns whether it has.
    pub async fn extend(&self) -> bool {
        let spec = json!({"leaseDurationSeconds": RESTART.as_secs(), "renewTime": MicroTime(Timestamp::now())});
        self.requests.merge::<Lease>(&self.id, json!({"spec": spec})).await.is_ok()
    }

    pub async fn delete(&self) {
        self.requests.delete::<Lease>(&self.id).await.ok();
    }
}
