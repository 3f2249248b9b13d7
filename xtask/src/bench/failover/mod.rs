//! The `failover` part: what clients notice when their gateway is unplugged.

mod busy;
mod connections;
mod crowd;
mod gaps;
mod keepalived;
mod replication;

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;
use wgnode_lab::cluster::objects::Objects;
use wgnode_lab::cluster::pair::{FLOATING, MASQUERADE, Pair};
use wgnode_lab::cluster::{Api, ControlPlane, POD_RANGE, lan_address};

use super::report::Report;

const CLIENTS: usize = 3;
const ENTRANCE: u8 = 3;

pub fn run(busy_minutes: u32, report: &mut Report) -> Result<()> {
    eprintln!("==> Starting a cluster with two gateways");
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let plane = ControlPlane::start()?;
    plane.install()?;
    let api = Api::open(&plane, plane.kubeconfig())?;
    let pair = Pair::start(&plane, Objects { api: &api, namespace: "default" })?;
    plane.register("entrance", ENTRANCE, false)?;
    let _proxy = plane.proxy_with(
        &plane.attach_host("entrance", ENTRANCE)?,
        "entrance",
        &["--cluster-cidr", POD_RANGE],
    )?;

    let spec = json!({"serviceType": "NodePort", "externalAddress": lan_address(ENTRANCE), "peerCIDR": "10.9.0.0/24"});
    pair.objects.add_network("service", spec)?;
    let connect = |network: &str| -> Result<Vec<_>> {
        (0..CLIENTS).map(|number| pair.connect(network, &format!("{network}-{number}"))).collect()
    };
    let service = connect("service")?;
    gaps::measure_alone(&pair, &service, report)?;
    pair.objects.add_network(
        "floating",
        json!({"floatingAddress": FLOATING, "masquerade": {"address": MASQUERADE}}),
    )?;
    let floating = connect("floating")?;

    replication::measure(&pair, [&floating[0], &service[0]], report)?;
    gaps::measure(&plane, &pair, [&floating, &service], report)?;
    connections::measure(&pair, &floating[0], report)?;
    if busy_minutes > 0 {
        busy::measure(&pair, &floating[0], busy_minutes, report)?;
    }
    crowd::measure(&pair, report)
}
