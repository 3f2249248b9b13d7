//! Reads and writes the controllers' Lease, by the rules of `election`. kube has no leader election.

use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use wgnode_api::ObjectId;

use super::election::Candidate;
use super::options::Options;
use crate::kube::client::{Requests, status_code};
use crate::kube::clock::Now;
use crate::kube::install::{ANNOTATION, CONTROLLER_LEASE, InstallSettings};

const RENEW_EVERY: Duration = Duration::from_secs(2);
const RETRY_EVERY: Duration = Duration::from_secs(1);

pub struct Leader {
    requests: Requests,
    lease: ObjectId,
    candidate: Candidate,
    settings: InstallSettings,
}

impl Leader {
    pub fn new(requests: Requests, options: &Options) -> Result<Self> {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let nonce = getrandom::u32().map_err(|error| anyhow!("getting random bytes: {error}"))?;
        let candidate = Candidate::new(format!("{}-{nonce:08x}", host.trim()), Instant::now());
        let Options { namespace, image, bounds, .. } = options.clone();
        let lease = ObjectId::new(&namespace, CONTROLLER_LEASE);
        let settings = InstallSettings { namespace, bounds, allows_tunnels: image.is_some() };
        Ok(Self { requests, lease, candidate, settings })
    }

    /// Returns when this process leads.
    pub async fn acquire(&mut self) {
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
            sleep(RETRY_EVERY).await;
        }
    }

    /// Renews the Lease, and returns when this process must stop leading.
    pub async fn hold(&mut self) {
        loop {
            let deadline = self.candidate.deadline();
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
    pub async fn release(&self) {
        let release = async {
            let lease = self.requests.get::<Lease>(&self.lease).await.ok()??;
            let spec = self.candidate.release(&lease)?;
            self.requests.patch(&lease, json!({"spec": spec})).await.ok()
        };
        timeout(RENEW_EVERY, release).await.ok();
    }

    async fn try_to_lead(&mut self) -> Result<bool> {
        let started = Instant::now();
        let lease = self.requests.get::<Lease>(&self.lease).await?;
        let Some(spec) = self.candidate.claim(lease.as_ref(), Now::read()) else {
            return Ok(false);
        };
        let ObjectId { namespace, name } = &self.lease;
        let annotations = json!({ANNOTATION: json!(self.settings).to_string()});
        let metadata = json!({"namespace": namespace, "name": name, "annotations": annotations});
        let claim = json!({"metadata": metadata, "spec": spec});
        let written = match lease {
            Some(lease) => self.requests.patch(&lease, claim).await,
            None => self.requests.create(&serde_json::from_value(claim)?).await,
        };
        match written {
            Ok(_) => self.candidate.renewed(started),
            Err(error) if status_code(&error) == Some(409) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}
