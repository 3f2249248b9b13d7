//! 10,000 peers on a real API server. The controller runs natively. The agent that needs the
//! kernel's WireGuard runs in the emulated kernel, and so does its baseline. Emulated times are
//! reported only as ratios.

mod guest;

use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use wgnode_lab::cluster::objects::{INSTALL, Objects, PEER};
use wgnode_lab::cluster::{Api, Audit, ControlPlane};
use wgnode_lab::process::Daemon;
use wgnode_lab::{image, paths, wait};

use self::guest::{Guest, TIMEOUT};
use super::procfs::{OFFLOAD_THREAD, resident_mib, thread_time};
use super::report::{Report, Spread};
use super::rules::{LIMITS, POLICY};

const IDLE: Duration = Duration::from_secs(12);

pub fn run(report: &mut Report) -> Result<()> {
    let archive = tempfile::NamedTempFile::new()?;
    image::write(&paths::wgnode()?, "wgnode:dev", archive.path())?;
    report.add(
        "image_mb",
        "The image, uncompressed, in MB",
        archive.path().metadata()?.len() as f64 / 1e6,
    );

    let plane = ControlPlane::start()?;
    plane.install()?;
    let api = Api::open(&plane, plane.kubeconfig())?;
    let objects = Objects { api: &api, namespace: "default" };
    let mut command = plane.wgnode("controller")?;
    command.env("KUBECONFIG", plane.kubeconfig_for(INSTALL, "wgnode-controller")?);
    let controller = Daemon::spawn("controller", command)?;
    let guest = Guest::start(&plane)?;
    objects.add_network("vpn", json!({"address": "198.51.100.1", "peerCIDR": "10.8.0.0/16"}))?;

    grow(&plane, objects, 0..100)?;
    let at_100 = guest.time_changes(objects)?;
    for (range, host) in [(100..1000, 3), (1000..10_000, 4)] {
        let (peers, new) = (range.end, f64::from(range.end - range.start));
        let (audit, started) = (Audit::from_now(&plane), Instant::now());
        grow(&plane, objects, range)?;
        let seconds = started.elapsed().as_secs_f64();
        let writes = audit
            .requests()?
            .iter()
            .filter(|request| request.is_write() && request.resource != "leases")
            .count();
        report.add(
            format!("writes_per_peer_{peers}"),
            "Writes to the API server for each new peer, until all are ready",
            writes as f64 / new,
        );
        report.add(
            format!("peers_ready_per_second_{peers}"),
            "Peers made and ready a second, with the API server on the same cores",
            new / seconds,
        );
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
    let (resident, peak) = guest.memory()?;
    report.add(
        "agent_rss_mib_10000",
        "The agent's memory at 10,000 peers with the kernel's WireGuard, after a scrape",
        resident,
    );
    report.add(
        "agent_peak_rss_mib_10000",
        "The agent's peak memory, which it reaches during the scrape",
        peak,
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
    Ok(())
}

/// Adds these peers, and waits until all are ready.
fn grow(plane: &ControlPlane, objects: Objects<'_>, numbers: std::ops::Range<u32>) -> Result<()> {
    eprintln!("==> Growing to {} peers", numbers.end);
    let spec: Value =
        serde_saphyr::from_str(&format!("{{{LIMITS}, egressNetworkPolicies: [{POLICY}]}}"))?;
    let next = AtomicU32::new(numbers.start);
    let add = || {
        let mut mine = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|number| numbers.contains(number));
        mine.try_for_each(|number| objects.add_peer(&format!("p{number}"), spec.clone()).map(drop))
    };
    std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(add))
            .into_iter()
            .try_for_each(|thread| thread.join().ok().context("a writer panicked")?)
    })?;
    wait::until("every peer", TIMEOUT, || {
        // Poll slowly, because a list of all peers loads the API server.
        std::thread::sleep(Duration::from_millis(500));
        (numbers.end - 8..numbers.end)
            .try_for_each(|number| objects.until_ready(PEER, &format!("p{number}")).map(drop))?;
        let table = plane.kubectl(&["get", "wireguardpeers", "--no-headers"])?;
        let ready =
            table.lines().filter(|line| line.split_whitespace().nth(1) == Some("ready")).count();
        std::thread::sleep(Duration::from_millis(2) * (numbers.end - ready as u32));
        ensure!(ready == numbers.end as usize, "only {ready} peers are ready");
        Ok(Some(()))
    })
}

/// Runs a second agent on this machine's own kernel, to measure absolute times: its start and its
/// idle CPU.
fn native_agent(
    plane: &ControlPlane,
    last_octet: u8,
    peers: u32,
    report: &mut Report,
) -> Result<()> {
    let name = format!("native-{peers}");
    let (host, folder) = (plane.attach_host(&name, last_octet)?, tempfile::tempdir()?);
    plane.register(&name, last_octet, true)?;
    let kubeconfig = plane.kubeconfig_for(INSTALL, "wgnode-agent")?;
    let wgnode = |arguments: &[&str]| {
        let mut command = host.command(paths::wgnode()?);
        command.env_clear().env("KUBECONFIG", &kubeconfig).current_dir(&folder);
        command.args(["--state-dir=state", "--bpf-dir=bpf"]).args(arguments);
        anyhow::Ok(command)
    };
    let started = Instant::now();
    let agent = Daemon::spawn("agent", wgnode(&["agent", "--node-name", &name])?)?;
    agent.wait_for("ready", TIMEOUT)?;
    report.add(
        format!("cold_start_seconds_{peers}"),
        "From an agent's start on an empty node until it serves every peer",
        started.elapsed().as_secs_f64(),
    );

    // The agent's other threads belong to the userspace WireGuard device, and are not counted.
    let own = ["wgnode", OFFLOAD_THREAD, "sweep"];
    let before = thread_time(agent.pid(), &own)?;
    std::thread::sleep(IDLE);
    let share = (thread_time(agent.pid(), &own)? - before).div_duration_f64(IDLE);
    report.add(
        format!("idle_cpu_percent_{peers}"),
        "The share of a core that an idle agent takes to look for drift",
        100.0 * share,
    );
    agent.kill()?;
    wgnode_lab::process::run(&mut wgnode(&["down"])?)?;
    plane.kubectl(&["delete", "-n", INSTALL, "lease", &format!("gateway-{name}")]).map(drop)
}
