//! Leader election on a Lease. Every write is conditional, so two candidates cannot both win.

use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use wgnode_api::ObjectId;

use crate::kube::client::{Requests, status_code, version};

const VALID: Duration = Duration::from_secs(10);
/// A leader that cannot renew stops this long after it last did, and so before another may start.
const GIVE_UP: Duration = Duration::from_secs(8);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_secs(1);

pub struct Election {
    requests: Requests,
    id: ObjectId,
    identity: String,
    /// The Lease's version, and since when it has been that. Other machines' clocks are not trusted.
    observed: (u64, Instant),
    renewed_at: Instant,
}

impl Election {
    pub fn new(requests: Requests, namespace: &str) -> Result<Self> {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let nonce = getrandom::u32().map_err(|error| anyhow!("getting random bytes: {error}"))?;
        let (id, now) = (ObjectId::new(namespace, "wgnode-controller"), Instant::now());
        Ok(Self {
            requests,
            id,
            identity: format!("{}-{nonce:08x}", host.trim()),
            observed: (0, now),
            renewed_at: now,
        })
    }

    pub async fn win(&mut self) {
        let mut last_error = String::new();
        loop {
            match self.try_to_lead().await {
                Ok(true) => return,
                Err(error) if last_error != error.to_string() => {
                    tracing::warn!("{error:#}");
                    last_error = error.to_string();
                }
                _ => {}
            }
            sleep(LOOK_EVERY).await;
        }
    }

    /// Returns when this candidate must stop acting as the leader.
    pub async fn hold(&mut self) {
        loop {
            let deadline = self.renewed_at + GIVE_UP;
            let renewal = async {
                sleep(RENEW_EVERY).await;
                self.try_to_lead().await
            };
            if let Ok(Ok(false)) | Err(_) = timeout_at(deadline, renewal).await {
                return;
            }
        }
    }

    /// Lets the next candidate start at once.
    pub async fn resign(&self) {
        let release = async {
            let lease = self.requests.get::<Lease>(&self.id).await.ok()??;
            let change = (holder(&lease) == Some(&self.identity))
                .then(|| json!({"spec": {"holderIdentity": null}}))?;
            self.requests.patch(&lease, change).await.ok()
        };
        timeout(RENEW_EVERY, release).await.ok();
    }

    async fn try_to_lead(&mut self) -> Result<bool> {
        let started = Instant::now();
        let now = MicroTime(Timestamp::now());
        let mut spec = json!({"holderIdentity": self.identity, "leaseDurationSeconds": VALID.as_secs(), "renewTime": now});
        let written = match self.requests.get::<Lease>(&self.id).await? {
            None => {
                let metadata = json!({"namespace": self.id.namespace, "name": self.id.name});
                self.requests
                    .create(&serde_json::from_value(json!({"metadata": metadata, "spec": spec}))?)
                    .await
            }
            Some(lease) => {
                if version(&lease) != self.observed.0 {
                    self.observed = (version(&lease), Instant::now());
                }
                match holder(&lease) {
                    Some(holder) if *holder == self.identity => {}
                    Some(_) if self.observed.1.elapsed() < VALID => return Ok(false),
                    _ => spec["acquireTime"] = json!(now),
                }
                self.requests.patch(&lease, json!({"spec": spec})).await
            }
        };
        match written {
            Ok(_) => self.renewed_at = started,
            Err(error) if status_code(&error) == Some(409) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}

fn holder(lease: &Lease) -> Option<&String> {
    lease.spec.as_ref()?.holder_identity.as_ref().filter(|holder| !holder.is_empty())
}
