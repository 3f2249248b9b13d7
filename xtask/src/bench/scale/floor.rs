//! The time to make 1,000 peers ready, beside the least that their writes cost the API server.
//!
//! On both sides the peers exist before the clock starts. wgnode's time includes the controller's
//! start, its reads, an agent's work and every watch. The bare client has the API server to itself.

use std::time::{Duration, Instant};

use anyhow::Result;
use wgnode_lab::cluster::objects::{INSTALL, NETWORK, Objects, PEER};
use wgnode_lab::cluster::{Api, ControlPlane};
use wgnode_lab::process::Daemon;

use super::bare_client::{self, Example};
use super::native::{self, Node};
use super::peers;
use crate::bench::report::Report;

const PEERS: u32 = 1000;
/// The bare client's numbers of requests in flight. Its fastest run counts.
const CONCURRENCIES: [u32; 3] = [4, 16, 64];

pub fn run(report: &mut Report) -> Result<()> {
    eprintln!("==> Making {PEERS} peers ready, with the controller and with a bare client");
    let plane = ControlPlane::start()?;
    plane.install()?;
    let api = Api::open(&plane, plane.kubeconfig())?;
    let objects = Objects { api: &api, namespace: "default" };
    let ours = time_controller(&plane, objects)?;

    let name = peers::name(0);
    let secret = objects.get("Secret", &format!("{name}-peer"))?;
    let example = Example { peer: objects.get(PEER, &name)?, secret };
    let kubeconfig = plane.kubeconfig_for(INSTALL, "wgnode-controller")?;
    let mut floor = Duration::MAX;
    for at_once in CONCURRENCIES {
        let objects = Objects { api: &api, namespace: &format!("bare-{at_once}") };
        plane.kubectl(&["create", "namespace", objects.namespace])?;
        peers::create(objects, 0..PEERS)?;
        let time = bare_client::time(&plane, &kubeconfig, objects, &example, at_once)?;
        eprintln!("    the bare client, with {at_once} requests at once: {time:.2?}");
        floor = floor.min(time);
    }
    report.add(
        "api_floor_seconds_1000",
        "A bare client's time for three writes to each of 1,000 peers, at its best concurrency",
        floor.as_secs_f64(),
    );
    report.add(
        "controller_vs_api_floor",
        "The time to make 1,000 peers ready, over the bare client's",
        ours.div_duration_f64(floor),
    );
    Ok(())
}

fn time_controller(plane: &ControlPlane, objects: Objects<'_>) -> Result<Duration> {
    let node = Node::register(plane, 3)?;
    let agent = node.start_agent()?;
    let controller = Daemon::spawn("controller", native::controller(plane)?)?;
    peers::add_network(objects)?;
    objects.until_ready(NETWORK, "vpn")?;
    controller.terminate()?;
    peers::create(objects, 0..PEERS)?;

    let command = native::controller(plane)?;
    let started = Instant::now();
    let controller = Daemon::spawn("controller", command)?;
    let elapsed = peers::until_ready(objects, PEERS)? - started;
    controller.terminate()?;
    node.remove(plane, agent)?;
    Ok(elapsed)
}
