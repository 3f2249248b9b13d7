//! The figures of flows that stay open.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::gateway::{Gateway, Path};
use super::load::{Between, Load, Traffic};
use super::results::{self, Results};
use super::rig::{PEERS, Rig};
use super::{profile, tables};
use crate::bench::procfs::{OFFLOAD_THREAD, thread_time};
use crate::bench::report::Report;

const DEFAULT: Traffic = Traffic::DEFAULT;
const MANY: Traffic =
    Traffic { flows: 100_000, between: Between::PeersAndAllDestinations, port: 9002, ..DEFAULT };

/// Other kinds of traffic: the key, a description and the traffic.
const VARIANTS: [(&str, &str, Traffic); 4] = [
    ("ipv6", "for IPv6", Traffic { is_ipv6: true, ..DEFAULT }),
    ("1400_bytes", "for 1,400-byte packets", Traffic { size: 1400, ..DEFAULT }),
    (
        "cluster_ip",
        "for flows to a ClusterIP",
        Traffic { between: Between::PeersAndService, port: 9001, ..DEFAULT },
    ),
    ("two_cores", "on two cores at once", Traffic { writers: 2, ..DEFAULT }),
];

/// The gateways of [`main_figures`]: the key in JSON, and the name in the table.
const PATHS: [(&str, &str); 8] = [
    ("forwarding", "Plain forwarding, no netfilter"),
    ("iptables", "iptables MASQUERADE"),
    ("nftables", "nftables masquerade"),
    ("pod_1000", "wireguard-operator pod, 1,000 peers"),
    ("direct", "wgnode, direct path"),
    ("direct_1", "wgnode, direct path, one peer"),
    ("direct_100_rules", "wgnode, direct path, 100 rules a peer"),
    ("kernel_path", "wgnode, kernel path"),
];

pub fn main_figures(rig: &Rig, rounds: usize, report: &mut Report) -> Result<()> {
    eprintln!("==> {rounds} rounds of 64-byte packets");
    let (pod, one_peer) = (Gateway::build(Path::Pod, 1000)?, Gateway::build(Path::Wgnode, 1)?);
    let with_rules = &Gateway::build(Path::WgnodeWithRules, 1000)?;
    // A stopped agent approves no offload, so this gateway has the default settings and holds none.
    let stopped = Gateway::build(Path::Wgnode, PEERS)?;
    let daemon = stopped.wgnode.as_ref().context("the gateway does not run wgnode")?.daemon()?;
    daemon.signal(Signal::SIGSTOP)?;
    let Rig { forwarding, iptables, nftables, wgnode } = rig;
    let gateways = [forwarding, iptables, nftables, &pod, wgnode, &one_peer, with_rules, &stopped];
    let agent = wgnode.agent()?.context("the gateway does not run wgnode")?;
    let (started, offload_time) = (Instant::now(), thread_time(agent, &[OFFLOAD_THREAD])?);
    let measured = tables::direct_percent(&stopped, || {
        Results::of_traffic(forwarding, &gateways, DEFAULT, rounds)
    });
    let offload_share =
        (thread_time(agent, &[OFFLOAD_THREAD])? - offload_time).div_duration_f64(started.elapsed());
    let programs = profile::profile(&stopped);
    daemon.signal(Signal::SIGCONT)?;
    let (results, direct_percent) = measured?;
    ensure!(direct_percent == 0.0, "the gateway for the kernel's path offloaded flows");

    let paths = PATHS.into_iter().enumerate();
    report.paths.extend(paths.map(|(gateway, (key, name))| results.path(gateway, key, name)));
    let [forwarding, iptables, nftables, pod, direct, one_peer, _, kernel] = &results.costs();
    let masquerade = iptables.faster(nftables);
    for (key, meaning, over, under) in [
        (
            "direct_vs_masquerade",
            "The faster masquerade's cost over the direct path's",
            masquerade,
            direct,
        ),
        (
            "direct_vs_forwarding",
            "Plain forwarding's cost over the direct path's",
            forwarding,
            direct,
        ),
        ("direct_vs_pod_1000", "The pod's cost at 1,000 peers over the direct path's", pod, direct),
        (
            "kernel_path_cost_vs_masquerade",
            "Our cost at the default settings with no offload held, over the faster masquerade's",
            kernel,
            masquerade,
        ),
        ("packet_cost_10000_vs_1", "Our cost at 10,000 peers over that at one", direct, one_peer),
    ] {
        over.report_over(under, key, meaning, report);
    }
    let meaning = "The share of a core that the offloads of 64 busy flows take";
    report.add("lease_cpu_percent", meaning, 100.0 * offload_share);
    for (program, nanoseconds) in programs? {
        let meaning = "The program's time for a packet on the kernel's path";
        report.add(format!("kernel_path_{program}_ns"), meaning, nanoseconds);
    }
    Ok(())
}

pub fn variants(rig: &Rig, rounds: usize, report: &mut Report) -> Result<()> {
    VARIANTS.into_iter().try_for_each(|(key, words, traffic)| {
        eprintln!("==> Packets {words}");
        let results = Results::of_traffic(&rig.forwarding, &rig.compared(), traffic, rounds)?;
        report_variant(&results, key, words, report);
        Ok(())
    })
}

fn report_variant(results: &Results, key: &str, words: &str, report: &mut Report) {
    let [iptables, nftables, ours] = results.costs();
    let meaning = format!("The faster masquerade's cost over ours, {words}");
    iptables.faster(&nftables).report_over(
        &ours,
        &format!("vs_masquerade_{key}"),
        &meaning,
        report,
    );
}

/// Measures 100,000 flows, and a pod's packets on the gateway that carries them. It takes enough rounds
/// to outlast an offload, so that renewals are counted.
pub fn many_flows(rig: &Rig, rounds: usize, report: &mut Report) -> Result<()> {
    eprintln!("==> 100,000 equally busy flows, and a pod beside them");
    let bare = Gateway::build(Path::KubeProxy, PEERS)?;
    let nodes = [&rig.forwarding, &bare, &rig.wgnode];
    let pods = nodes.into_iter().map(Gateway::add_pod).collect::<Result<Vec<_>>>()?;
    let traffic = Traffic { between: Between::PodAndAllDestinations, port: 9003, ..DEFAULT };

    let mut loads = vec![results::harness(&rig.forwarding, MANY)?];
    for gateway in rig.compared() {
        loads.push(Load::open(gateway, MANY)?);
    }
    let measure = || Results::of_loads(loads, 4 * rounds);
    let (results, direct_percent) = tables::direct_percent(&rig.wgnode, measure)?;
    report_variant(&results, "100000_flows", "for 100,000 equally busy flows", report);
    let [iptables, nftables, ours] = results.costs();
    ours.report_beside(iptables.faster(&nftables), "100000_flows", report);
    let meaning = "The share of those packets that went direct, the warm-up included";
    report.add("100000_flows_direct_percent", meaning, direct_percent);

    let mut loads = Vec::new();
    for (node, pod) in nodes.into_iter().zip(&pods) {
        loads.push(Load::open_from(node, pod, traffic, node.path == Path::Forwarding)?);
    }
    loads.push(Load::open(&rig.wgnode, Traffic { flows: 6400, ..MANY })?);
    let mut results = Results::of_loads(loads, rounds)?;
    // The agent works for the peers' flows, which are charged for it.
    results.0.iter_mut().flatten().for_each(|sample| sample.background = 0.0);
    let [without, beside] = results.costs();
    let meaning = "The cost of a routed pod's packets on a busy gateway, over that without wgnode";
    beside.report_over(&without, "bystander_cost", meaning, report);
    Ok(())
}
