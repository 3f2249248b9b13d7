//! The failover's requests to the API server.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::Value;
use tokio::time::timeout;
use wgnode_api::ObjectId;

use crate::kube::client::{Requests, status_code};

/// A slower answer may be one that waited while this node was cut off.
const DEADLINE: Duration = Duration::from_secs(1);

pub struct Answer {
    pub lease: Lease,
    pub has_swapped: bool,
}

/// Reads the Lease, after trying `swap` if that is given. Losing the race for it is no error.
pub async fn send(requests: &Requests, id: &ObjectId, swap: Option<Value>) -> Result<Answer> {
    let exchange = async {
        if let Some(swap) = swap {
            match requests.merge(id, swap).await {
                Err(error) if status_code(&error) == Some(409) => {}
                result => return result.map(|lease| Answer { lease, has_swapped: true }),
            }
        }
        let lease = requests.get(id).await?.with_context(|| format!("there is no Lease {id}"))?;
        Ok(Answer { lease, has_swapped: false })
    };
    timeout(DEADLINE, exchange).await.context("the API server did not answer")?
}
