//! What service accounts have asked of the API server, from its audit log.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use super::ControlPlane;

pub(super) const FLAGS: &str =
    "--audit-policy-file audit.json --audit-log-path audit.log --audit-log-maxsize 4096";

pub(super) fn write_policy(folder: &Path) -> Result<()> {
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived", "ResponseStarted"],
        "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
    });
    Ok(std::fs::write(folder.join("audit.json"), policy.to_string())?)
}

/// One request that has been answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The service account's name.
    pub account: String,
    /// As RBAC names it.
    pub verb: String,
    /// As RBAC names it: `wireguards/status`, for one.
    pub resource: String,
    /// Empty for a request that names no namespace.
    pub namespace: String,
    /// Empty for a request that names no object.
    pub name: String,
    /// The HTTP status of the answer.
    pub code: u64,
}

impl Request {
    /// Whether it asked for a change, whatever came of it.
    pub fn is_write(&self) -> bool {
        !matches!(self.verb.as_str(), "get" | "list" | "watch")
    }
}

/// The audit log from one moment on.
#[derive(Debug)]
pub struct Audit {
    log: PathBuf,
    start: u64,
}

impl Audit {
    /// Leaves out all that was answered before now.
    pub fn from_now(plane: &ControlPlane) -> Self {
        let log = plane.folder().join("audit.log");
        Self { start: log.metadata().map_or(0, |file| file.len()), log }
    }

    /// In the order of their answers.
    pub fn requests(&self) -> Result<Vec<Request>> {
        let (mut file, mut text) = (File::open(&self.log)?, String::new());
        file.seek(SeekFrom::Start(self.start))?;
        file.read_to_string(&mut text)?;
        // The last line may be half written.
        Ok(text.lines().filter_map(|line| serde_json::from_str(line).ok()).map(request).collect())
    }
}

fn request(event: Value) -> Request {
    let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let resource = format!("{}/{}", text("/objectRef/resource"), text("/objectRef/subresource"));
    Request {
        account: text("/user/username").rsplit(':').next().unwrap_or_default().to_owned(),
        verb: text("/verb").to_owned(),
        resource: resource.trim_end_matches('/').to_owned(),
        namespace: text("/objectRef/namespace").to_owned(),
        name: text("/objectRef/name").to_owned(),
        code: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
    }
}
