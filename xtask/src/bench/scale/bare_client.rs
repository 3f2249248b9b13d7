//! The controller's baseline: curl makes three writes for each peer, and decides nothing.

use std::fmt::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use wgnode_lab::cluster::ControlPlane;
use wgnode_lab::cluster::objects::{Objects, PEER, collection, text};
use wgnode_lab::process;

/// A peer that the controller has made ready, and its Secret. The bare client writes copies of them.
pub struct Example {
    pub peer: Value,
    pub secret: Value,
}

/// Gives each peer in the namespace its Secret, the fields of its spec and its status, and returns
/// how long that took. Like the controller, curl keeps `at_once` TLS connections to the API server.
pub fn time(
    plane: &ControlPlane,
    kubeconfig: &Path,
    objects: Objects<'_>,
    example: &Example,
    at_once: u32,
) -> Result<Duration> {
    let access: Value = serde_json::from_slice(&std::fs::read(kubeconfig)?)?;
    let (cluster, user) = (&access["clusters"][0]["cluster"], &access["users"][0]["user"]);
    let peers = objects.list(PEER)?;
    let writes: Vec<_> = peers.iter().map(|peer| writes_for(objects, peer, example)).collect();

    // All Secrets go first, then all specs, so that two writes to one peer never conflict.
    let mut transfers = Vec::new();
    for (method, path, body) in (0..3).flat_map(|step| writes.iter().map(move |all| &all[step])) {
        let format = if *method == "PATCH" { "merge-patch+json" } else { "json" };
        let mut transfer = "http1.1\nfail\n".to_owned();
        for (option, value) in [
            ("url", format!("{}{path}", text(&cluster["server"])).as_str()),
            ("request", method),
            ("cacert", text(&cluster["certificate-authority"])),
            ("header", &format!("Authorization: Bearer {}", text(&user["token"]))),
            ("header", &format!("Content-Type: application/{format}")),
            ("data", &body.to_string()),
            ("noproxy", "*"),
            ("output", "/dev/null"),
            ("write-out", "%{response_code}\n"),
        ] {
            writeln!(transfer, "{option} = {}", json!(value))?;
        }
        transfers.push(transfer);
    }
    let config = tempfile::NamedTempFile::new()?;
    std::fs::write(&config, transfers.join("next\n"))?;

    let mut curl = plane.netns().command("curl");
    curl.args(["--no-progress-meter", "--parallel", "--parallel-immediate", "--parallel-max"]);
    curl.arg(at_once.to_string()).arg("--config").arg(config.path());
    let started = Instant::now();
    let codes = process::run(&mut curl)?;
    let elapsed = started.elapsed();
    let succeeded = codes.lines().filter(|code| code.starts_with('2')).count();
    ensure!(succeeded == transfers.len(), "only {succeeded} of the bare client's writes succeeded");
    Ok(elapsed)
}

/// The method, the path and the body of each write.
fn writes_for(
    objects: Objects<'_>,
    peer: &Value,
    example: &Example,
) -> [(&'static str, String, Value); 3] {
    let (name, uid) = (text(&peer["metadata"]["name"]), &peer["metadata"]["uid"]);
    let owner = json!({"apiVersion": peer["apiVersion"], "kind": PEER, "name": name, "uid": uid});
    let labels = &example.secret["metadata"]["labels"];
    let secret = json!({
        "metadata": {"name": format!("{name}-peer"), "labels": labels, "ownerReferences": [owner]},
        "data": example.secret["data"],
    });
    let spec = ["address", "publicKey", "privateKeyRef"]
        .map(|field| (field.to_owned(), example.peer["spec"][field].clone()));
    let path = objects.path(PEER, name);
    [
        ("POST", collection("Secret", objects.namespace), secret),
        ("PATCH", path.clone(), json!({"spec": serde_json::Map::from_iter(spec)})),
        ("PATCH", format!("{path}/status"), json!({"status": example.peer["status"]})),
    ]
}
