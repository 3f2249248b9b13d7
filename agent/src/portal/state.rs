//! What all of the portal's requests share.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use parking_lot::RwLock;
use quick_cache::sync::Cache;
use serde_json::Value;
use wgnode_api::ObjectId;

use super::cache::PortalCache;
use super::config::Config;
use super::cookies::{Cookies, Session};
use super::gateways::{Contacts, Gateways, Sessions, contacts};
use super::limits::Limits;
use super::oidc::Provider;
use crate::kube::client::Requests;
use crate::kube::people::{Editor, is_blocked};

pub struct Portal {
    pub config: Config,
    /// The namespace that wgnode is installed in.
    pub install: String,
    pub requests: Requests,
    pub cache: RwLock<PortalCache>,
    pub cookies: Cookies,
    pub provider: Provider,
    pub gateways: Gateways,
    pub limits: Limits,
    /// What gateways have lately said of one version of a device, since an answer may read their history.
    pub details: Cache<(ObjectId, u64), (Instant, Value)>,
}

impl Portal {
    pub fn editor(&self, person: &str) -> Editor {
        Editor::new(&self.requests, "portal", person)
    }

    pub fn contacts(&self, network: &ObjectId) -> Contacts {
        contacts(&self.cache.read(), Some(network))
    }

    pub async fn sessions(&self) -> Arc<Sessions> {
        let all = contacts(&self.cache.read(), None);
        self.gateways.sessions(all).await
    }

    /// Asks the API server, so that no write gets past a block which the cache does not show yet.
    pub async fn is_blocked(&self, session: &Session) -> Result<bool> {
        for namespace in self.config.namespaces() {
            if is_blocked(&self.requests, namespace, &session.email, Some(&session.account)).await?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
