//! 10,000 peers on a real API server. The controller runs natively. The agent that needs the
//! kernel's WireGuard runs in the emulated kernel, and so does its baseline. Emulated times are
//! reported only as ratios.

mod bare_client;
mod floor;
mod guest;
mod native;
mod peers;
mod policy;
mod writes;

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use wgnode_lab::cluster::objects::{NETWORK, Objects, is_ready};
use wgnode_lab::cluster::{Api, Audit, ControlPlane};
use wgnode_lab::process::Daemon;
use wgnode_lab::{image, paths};

use self::guest::Guest;
use self::native::Node;
use self::peers::TIMEOUT;
use super::procfs::{OFFLOAD_THREAD, resident_mib, thread_time};
use super::report::{Report, Spread};

const IDLE: Duration = Duration::from_secs(12);

pub fn run(report: &mut Report) -> Result<()> {
    let archive = tempfile::NamedTempFile::new()?;
    image::write(&paths::wgnode()?, "wgnode:dev", archive.path())?;
    report.add(
        "image_mb",
        "The image, uncompressed, in MB",
        archive.path().metadata()?.len() as f64 / 1e6,
    );

    floor::run(report)?;

    let plane = ControlPlane::start()?;
    plane.install()?;
    let api = Api::open(&plane, plane.kubeconfig())?;
    let objects = Objects { api: &api, namespace: "default" };
    let controller = Daemon::spawn("controller", native::controller(&plane)?)?;
    peers::add_network(objects)?;
    peers::create(objects, 0..100)?;
    let policy_at_100 = policy::time_changes(&plane, objects, 5, 100, report)?;

    let guest = Guest::start(&plane)?;
    objects.until(NETWORK, "vpn", |network| {
        is_ready(network) && network["status"]["gateway"] == "guest"
    })?;
    let at_100 = guest.time_changes(objects)?;
    for (range, host) in [(100..1000, 3), (1000..10_000, 4)] {
        let peers = range.end;
        grow(&plane, objects, range, report)?;
        let status = fs::read_to_string(format!("/proc/{}/status", controller.pid()))?;
        report.add(
            format!("controller_rss_mib_{peers}"),
            "The controller's memory",
            resident_mib(&status)?,
        );
        native_agent(&plane, host, peers, report)?;
    }

    eprintln!("==> Changing one peer, and reloading all");
    let at_10000 = guest.time_changes(objects)?;
    let (resident, grown_peak) = guest.memory()?;
    report.add(
        "agent_rss_mib_10000",
        "The agent's memory at 10,000 peers with the kernel's WireGuard, after a scrape and `status`",
        resident,
    );
    eprintln!("==> Starting the agent again, and making it list the peers twice");
    guest.restart_on_empty_node()?;
    guest.relist(&plane, objects)?;
    let (_, restarted_peak) = guest.memory()?;
    report.add(
        "agent_peak_rss_mib_10000",
        "The agent's peak memory over a start, a relist, a scrape and `status`, or while peers were added",
        restarted_peak.max(grown_peak),
    );
    let reload = guest.time_reloads(10_000)?;
    let meaning =
        "wg syncconf and iptables-restore over our time for one peer's change, at 10,000 peers";
    report.add(
        "change_vs_reload_10000",
        meaning,
        Spread::of(at_10000.iter().map(|ours| reload.median() / ours)),
    );
    report.add(
        "change_10000_vs_100",
        "The time for one peer's change at 10,000 peers over that at 100",
        Spread::of_ratios(&at_10000, &at_100),
    );
    drop(guest);
    let policy_at_10000 = policy::time_changes(&plane, objects, 6, 10_000, report)?;
    let meaning =
        "The time until every peer obeys an edit of a policy, at 10,000 peers over that at 100";
    report.add(
        "policy_change_10000_vs_100",
        meaning,
        Spread::of_ratios(&policy_at_10000, &policy_at_100),
    );
    Ok(())
}

/// Adds these peers, waits until all are ready, and reports what that took.
fn grow(
    plane: &ControlPlane,
    objects: Objects<'_>,
    numbers: Range<u32>,
    report: &mut Report,
) -> Result<()> {
    let (peers, new) = (numbers.end, f64::from(numbers.end - numbers.start));
    eprintln!("==> Growing to {peers} peers");
    let (audit, started) = (Audit::from_now(plane), Instant::now());
    peers::create(objects, numbers)?;
    let ready_at = peers::until_ready(objects, peers)?;
    let (elapsed, requests) = (started.elapsed(), audit.requests()?);
    let writes = writes::by_resource(&requests, elapsed);
    eprintln!("    writes: {writes:?}");
    report.add(
        format!("writes_per_peer_{peers}"),
        "Writes to the API server for each new peer: all but Lease renewals at their idle rate",
        writes.values().sum::<usize>() as f64 / new,
    );
    report.add(
        format!("peers_ready_per_second_{peers}"),
        "Peers made and ready a second, with the API server on the same cores",
        new / (ready_at - started).as_secs_f64(),
    );
    Ok(())
}

/// Runs a second agent on this machine's own kernel, to measure absolute times: its start and its
/// idle CPU.
fn native_agent(
    plane: &ControlPlane,
    last_octet: u8,
    peers: u32,
    report: &mut Report,
) -> Result<()> {
    let node = Node::register(plane, last_octet)?;
    let started = Instant::now();
    let agent = node.start_agent()?;
    agent.wait_for("ready", TIMEOUT)?;
    report.add(
        format!("cold_start_seconds_{peers}"),
        "From an agent's start on an empty node until it serves every peer",
        started.elapsed().as_secs_f64(),
    );

    // The agent's other threads belong to the userspace WireGuard device, and are not counted.
    let own = ["wgnode", OFFLOAD_THREAD, "sweep", "watch", "flow-log", "history"];
    let before = thread_time(agent.pid(), &own)?;
    std::thread::sleep(IDLE);
    let share = (thread_time(agent.pid(), &own)? - before).div_duration_f64(IDLE);
    report.add(
        format!("idle_cpu_percent_{peers}"),
        "The share of a core that an idle agent takes to look for drift",
        100.0 * share,
    );
    node.remove(plane, agent)
}
