//! Creates the benchmark's peers, and waits until they are ready.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use wgnode_lab::cluster::objects::{Objects, PEER, is_ready, text};

use crate::bench::rules::{LIMITS, POLICY};

/// How long to wait for any step with 10,000 peers.
pub const TIMEOUT: Duration = Duration::from_secs(1200);
const POLL: Duration = Duration::from_millis(100);

pub fn name(number: u32) -> String {
    format!("p{number:05}")
}

pub fn add_network(objects: Objects<'_>) -> Result<()> {
    let spec = json!({"address": "198.51.100.1", "peerCIDR": "10.8.0.0/16"});
    objects.add_network("vpn", spec).map(drop)
}

pub fn create(objects: Objects<'_>, numbers: Range<u32>) -> Result<()> {
    let spec: Value =
        serde_saphyr::from_str(&format!("{{{LIMITS}, egressNetworkPolicies: [{POLICY}]}}"))?;
    let next = AtomicU32::new(numbers.start);
    let add = || {
        let mut mine = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|number| numbers.contains(number));
        mine.try_for_each(|number| objects.add_peer(&name(number), spec.clone()).map(drop))
    };
    std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(add))
            .into_iter()
            .try_for_each(|thread| thread.join().ok().context("a writer panicked")?)
    })
}

/// Waits until the first `count` peers are ready, and returns when they were. A list of all peers
/// loads the API server, so only one peer is polled between two lists.
pub fn until_ready(objects: Objects<'_>, count: u32) -> Result<Instant> {
    let (mut polled, deadline) = (name(count - 1), Instant::now() + TIMEOUT);
    loop {
        while !is_ready(&objects.get(PEER, &polled)?) {
            ensure!(Instant::now() < deadline, "the peer {polled} is not ready");
            std::thread::sleep(POLL);
        }
        let listed_at = Instant::now();
        let peers = objects.list(PEER)?;
        ensure!(peers.len() == count as usize, "some peers are missing");
        match peers.iter().rfind(|peer| !is_ready(peer)) {
            Some(peer) => polled = text(&peer["metadata"]["name"]).to_owned(),
            None => return Ok(listed_at),
        }
    }
}
