//! How long it takes until the last of many peers is back.

use std::thread::sleep;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use wgnode_lab::client::{Client, key_pair};
use wgnode_lab::cluster::objects::{NETWORK, PATIENCE, PEER, text};
use wgnode_lab::cluster::pair::Pair;
use wgnode_lab::wait;

use crate::bench::report::Report;

const PEERS: usize = 1000;
/// The clients of one office share an address.
const IN_AN_OFFICE: usize = 50;
const ADDRESS: &str = "172.30.0.102";

pub fn measure(pair: &Pair<'_>, report: &mut Report) -> Result<()> {
    eprintln!("==> Connecting {PEERS} stock clients");
    let (objects, others) = (pair.objects, pair.objects.list(PEER)?.len());
    objects
        .add_network("crowd", json!({"floatingAddress": ADDRESS, "peerCIDR": "10.16.0.0/16"}))?;
    let record = objects.until_ready(NETWORK, "crowd")?["status"]["accepted"].take();
    let mut configs = Vec::new();
    for number in 0..PEERS {
        let ((private, public), address) =
            (key_pair()?, format!("10.16.{}.{}", number / 200, 2 + number % 200));
        objects.add_peer(
            &format!("p{number}"),
            json!({"wireguardRef": "crowd", "publicKey": public, "address": address}),
        )?;
        configs.push(format!(
            "[Interface]\nPrivateKey = {private}\n[Peer]\nPublicKey = {}\nEndpoint = {ADDRESS}:{}\nPersistentKeepalive = 25\n",
            text(&record["publicKey"]),
            record["listenPort"]
        ));
    }
    objects.until_all_ready(others + PEERS)?;
    let mut clients = Vec::new();
    for configs in configs.chunks(IN_AN_OFFICE) {
        let office = pair.office()?;
        for config in configs {
            clients.push(Client::connect_with(&office, config, Some("wireguard-go".as_ref()))?);
        }
    }
    last_handshake_since(&clients, SystemTime::UNIX_EPOCH)?;
    let [holder, _] = pair.until_ready_to_fail("crowd")?;
    sleep(Duration::from_secs(3));

    let unplugged_at = SystemTime::now();
    pair.plug(holder, false)?;
    // Asking the clients would take CPU time from their handshakes.
    sleep(Duration::from_secs(4));
    let last = last_handshake_since(&clients, unplugged_at)?;
    report.add(
        "failover_1000_peers_seconds",
        "The time until the last of 1,000 idle peers has a session",
        last.as_secs_f64(),
    );
    pair.plug(holder, true)
}

/// Waits until every client has completed a handshake after `start`, and returns when the last did.
fn last_handshake_since(clients: &[Client], start: SystemTime) -> Result<Duration> {
    wait::until("every client's handshake", 2 * PATIENCE, || {
        let times = clients.iter().map(Client::last_handshake_at).collect::<Result<Vec<_>>>()?;
        let missing = times.iter().filter(|time| **time <= start).count();
        ensure!(missing == 0, "{missing} have none");
        Ok(Some(times.iter().max().context("there is no client")?.duration_since(start)?))
    })
}
