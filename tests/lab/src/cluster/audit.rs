//! What service accounts have asked of the API server, from its audit log.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

use super::control_plane::ControlPlane;

/// One request that has been answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// The service account's name.
    pub account: String,
    /// The verb, as in an RBAC rule.
    pub verb: String,
    /// The resource, as in an RBAC rule: for example `wireguards/status`.
    pub resource: String,
    /// Empty for a request that names no namespace.
    pub namespace: String,
    /// Empty for a request that names no object.
    pub name: String,
    /// The HTTP status of the answer.
    pub code: u64,
}

impl Request {
    /// Whether the request was a write, successful or not.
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
    /// Starts at the present end of the log, so earlier requests are left out.
    pub fn from_now(plane: &ControlPlane) -> Self {
        let log = plane.folder().join("audit.log");
        Self { start: log.metadata().map_or(0, |file| file.len()), log }
    }

    /// The requests since the start, in the order in which they were answered.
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
