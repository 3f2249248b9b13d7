//! What one packet costs a gateway, without encryption.

mod devices;
mod frames;
mod load;
mod profile;
mod race;
mod rig;

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use self::load::{Load, Traffic};
use self::race::{Sample, on_cpus, race};
use self::rig::{Path, Rig};
use super::report::{PathCost, Report, Spread};
use super::scale::thread_time;

const PEERS: u32 = 10_000;
const USUAL: Traffic =
    Traffic { is_ipv6: false, size: 64, flows: 64, is_to_service: false, first_port: 9000 };

/// Each gateway's key in JSON, its name, and what it is.
const RIGS: [(&str, &str, Path, u32); 8] = [
    ("forwarding", "Plain forwarding, no netfilter", Path::Forwarding, PEERS),
    ("iptables", "iptables MASQUERADE", Path::Iptables, PEERS),
    ("nftables", "nftables masquerade", Path::Nftables, PEERS),
    ("pod_1000", "wireguard-operator pod, 1,000 peers", Path::Pod, 1000),
    ("direct", "wgnode, direct path", Path::Direct, PEERS),
    ("direct_1", "wgnode, direct path, one peer", Path::Direct, 1),
    ("direct_100_rules", "wgnode, direct path, 100 rules a peer", Path::DirectWithRules, 1000),
    ("kernel_path", "wgnode, kernel path", Path::Kernel, PEERS),
];

/// Other traffic, with how many writers, in the order in which it is sent. The last fills the tables.
const VARIANTS: [(&str, &str, Traffic, usize); 5] = [
    ("ipv6", "for IPv6", Traffic { is_ipv6: true, ..USUAL }, 1),
    ("1400_bytes", "for 1,400-byte packets", Traffic { size: 1400, ..USUAL }, 1),
    (
        "cluster_ip",
        "for flows to a ClusterIP",
        Traffic { is_to_service: true, first_port: 9001, ..USUAL },
        1,
    ),
    ("two_cores", "on two cores at once", USUAL, 2),
    (
        "100000_flows",
        "for 100,000 equally busy flows",
        Traffic { flows: 100_000, first_port: 10_000, ..USUAL },
        1,
    ),
];

/// The samples of some gateways, after those of the harness.
struct Results(Vec<Vec<Sample>>);

impl Results {
    fn of(
        forwarding: &Rig,
        rigs: &[&Rig],
        traffic: Traffic,
        rounds: u32,
        writers: usize,
    ) -> Result<Self> {
        // Plain forwarding knows no Service.
        let harness =
            Load::open(forwarding, Traffic { is_to_service: false, ..traffic }).map(Load::spoiled);
        let loads = [harness].into_iter().chain(rigs.iter().map(|rig| Load::open(rig, traffic)));
        race(&loads.collect::<Result<Vec<_>>>()?, rounds, writers).map(Self)
    }

    fn costs(&self, rig: usize) -> impl Iterator<Item = [f64; 2]> {
        self.0[rig + 1].iter().zip(&self.0[0]).map(|(sample, harness)| sample.net_of(harness))
    }

    fn sums<const N: usize>(&self) -> [Vec<f64>; N] {
        std::array::from_fn(|rig| self.costs(rig).map(|[out, back]| out + back).collect())
    }
}

fn faster<'a>(one: &'a [f64], other: &'a [f64]) -> &'a [f64] {
    let median = |costs: &[f64]| Spread::of(costs.iter().copied()).median();
    if median(one) <= median(other) { one } else { other }
}

pub fn run(rounds: u32, report: &mut Report) -> Result<()> {
    eprintln!("==> Building {} gateways", RIGS.len());
    let mut rigs = RIGS
        .iter()
        .map(|(_, _, path, peers)| Rig::build(*path, *peers))
        .collect::<Result<Vec<_>>>()?;
    headline(&rigs, rounds, report)?;
    let kernel = rigs.pop().context("no gateway")?;
    for (program, nanoseconds) in profile::profile(Load::open(&kernel, USUAL)?)? {
        report.add(
            format!("kernel_path_{program}_ns"),
            "That program's time for a packet on the kernel's path",
            nanoseconds,
        );
    }
    drop(kernel);

    rigs.truncate(5);
    let [forwarding, iptables, nftables, _, direct] = &rigs[..] else {
        anyhow::bail!("a gateway is missing")
    };
    let rivals = [iptables, nftables, direct];
    new_flows(forwarding, rivals, report)?;
    for (key, words, traffic, writers) in VARIANTS {
        eprintln!("==> Packets {words}");
        let [iptables, nftables, direct] =
            Results::of(forwarding, &rivals, traffic, rounds, writers)?.sums();
        let meaning = format!("The faster masquerade's cost over ours, {words}");
        report.add(
            format!("vs_masquerade_{key}"),
            meaning,
            Spread::of_ratios(faster(&iptables, &nftables), &direct),
        );
    }
    Ok(())
}

fn headline(rigs: &[Rig], rounds: u32, report: &mut Report) -> Result<()> {
    eprintln!("==> {rounds} rounds of 64-byte packets");
    let agent = rigs
        .iter()
        .find_map(|rig| rig.wgnode.as_ref())
        .context("no gateway runs wgnode")?
        .daemon()?
        .pid();
    let (started, lease_time) = (Instant::now(), thread_time(agent, &["offload"])?);
    let results = Results::of(&rigs[0], &rigs.iter().collect::<Vec<_>>(), USUAL, rounds, 1)?;
    let lease_share =
        (thread_time(agent, &["offload"])? - lease_time).div_duration_f64(started.elapsed());

    let sums = results.sums();
    for (rig, (key, name, ..)) in RIGS.into_iter().enumerate() {
        let [from_peer, reply] =
            [0, 1].map(|way| Spread::of(results.costs(rig).map(|costs| costs[way])).median());
        let delivered =
            results.0[rig + 1].iter().flat_map(|sample| sample.delivered).fold(1.0, f64::min);
        report.paths.push(PathCost {
            key,
            name,
            from_peer,
            reply,
            both: Spread::of(sums[rig].clone()),
            delivered,
        });
    }
    let [forwarding, iptables, nftables, pod, direct, one_peer, many_rules, kernel] = &sums;
    for (key, meaning, over, under) in [
        (
            "direct_vs_masquerade",
            "The faster masquerade's cost over the direct path's",
            faster(iptables, nftables),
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
            "Our cost without a lease over iptables MASQUERADE's",
            kernel,
            iptables,
        ),
        ("packet_cost_10000_vs_1", "Our cost at 10,000 peers over that at one", direct, one_peer),
        (
            "packet_cost_100_rules_vs_3",
            "Our cost with 100 rules for each of 1,000 peers over that with three",
            many_rules,
            direct,
        ),
    ] {
        report.add(key, meaning, Spread::of_ratios(over, under));
    }
    report.add(
        "lease_cpu_percent",
        "The share of a core that the leases of 64 busy flows take",
        100.0 * lease_share,
    );
    Ok(())
}

/// Every packet opens a flow.
fn new_flows(forwarding: &Rig, rigs: [&Rig; 3], report: &mut Report) -> Result<()> {
    const ROUNDS: u32 = 9;
    const FLOWS: u32 = 2000;
    eprintln!("==> New flows");
    let mut rates: [Vec<f64>; 3] = Default::default();
    for round in 0..ROUNDS {
        let traffic = Traffic { flows: FLOWS, first_port: 20_000 + 2 * round as u16, ..USUAL };
        let requests =
            (0..FLOWS).map(|flow| traffic.request(flow, PEERS)).collect::<Result<Vec<_>>>()?;
        let mut spoiled = requests.clone();
        spoiled.iter_mut().for_each(|packet| frames::spoil(packet));
        let send = |rig: &Rig, packets: &[Vec<u8>]| {
            anyhow::Ok(on_cpus(1, &|_| load::write_all(&rig.tunnel.2, packets.iter()))?[0])
        };
        for (rig, rates) in rigs.into_iter().zip(&mut rates) {
            let before = devices::sunk(&rig.node, rig::UPLINK)?;
            let spent = send(rig, &requests)?.saturating_sub(send(forwarding, &spoiled)?);
            ensure!(
                devices::sunk(&rig.node, rig::UPLINK)? - before >= FLOWS.into(),
                "{:?} dropped new flows",
                rig.path
            );
            rates.push(f64::from(FLOWS) / spent.as_secs_f64());
        }
    }
    let [iptables, nftables, ours] = &rates;
    let best: Vec<f64> =
        iptables.iter().zip(nftables).map(|(one, other)| one.max(*other)).collect();
    report.add("new_flows_per_second", "New flows a second on one core", Spread::of(ours.clone()));
    report.add(
        "new_flows_vs_masquerade",
        "That rate over the faster masquerade's",
        Spread::of_ratios(ours, &best),
    );
    Ok(())
}
