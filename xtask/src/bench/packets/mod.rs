//! What one packet costs a gateway, without encryption.

mod devices;
mod frames;
mod gateway;
mod load;
mod measure;
mod profile;

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use self::gateway::{Gateway, Path};
use self::load::{Load, Traffic};
use self::measure::{Sample, measure, on_cpus};
use super::procfs::{OFFLOAD_THREAD, thread_time};
use super::report::{PathCost, Report, Spread};

const PEERS: u32 = 10_000;
const DEFAULT_TRAFFIC: Traffic =
    Traffic { is_ipv6: false, size: 64, flows: 64, is_to_service: false, first_port: 9000 };

/// Each gateway's key in JSON, its name in the table, its packet path and its number of peers.
const GATEWAYS: [(&str, &str, Path, u32); 8] = [
    ("forwarding", "Plain forwarding, no netfilter", Path::Forwarding, PEERS),
    ("iptables", "iptables MASQUERADE", Path::Iptables, PEERS),
    ("nftables", "nftables masquerade", Path::Nftables, PEERS),
    ("pod_1000", "wireguard-operator pod, 1,000 peers", Path::Pod, 1000),
    ("direct", "wgnode, direct path", Path::Direct, PEERS),
    ("direct_1", "wgnode, direct path, one peer", Path::Direct, 1),
    ("direct_100_rules", "wgnode, direct path, 100 rules a peer", Path::DirectWithRules, 1000),
    ("kernel_path", "wgnode, kernel path", Path::Kernel, PEERS),
];

/// Other kinds of traffic: the key, a description, the traffic and the number of writer threads.
/// They are sent in this order, because the last fills the flow tables.
const VARIANTS: [(&str, &str, Traffic, usize); 5] = [
    ("ipv6", "for IPv6", Traffic { is_ipv6: true, ..DEFAULT_TRAFFIC }, 1),
    ("1400_bytes", "for 1,400-byte packets", Traffic { size: 1400, ..DEFAULT_TRAFFIC }, 1),
    (
        "cluster_ip",
        "for flows to a ClusterIP",
        Traffic { is_to_service: true, first_port: 9001, ..DEFAULT_TRAFFIC },
        1,
    ),
    ("two_cores", "on two cores at once", DEFAULT_TRAFFIC, 2),
    (
        "100000_flows",
        "for 100,000 equally busy flows",
        Traffic { flows: 100_000, first_port: 10_000, ..DEFAULT_TRAFFIC },
        1,
    ),
];

/// The samples of each gateway. The first entry is the benchmark's own overhead.
struct Results(Vec<Vec<Sample>>);

impl Results {
    fn of(
        forwarding: &Gateway,
        gateways: &[&Gateway],
        traffic: Traffic,
        rounds: u32,
        writers: usize,
    ) -> Result<Self> {
        // The plain forwarding gateway has no DNAT rule for the Service.
        let harness = Load::open(forwarding, Traffic { is_to_service: false, ..traffic })
            .map(Load::corrupted);
        let loads = [harness]
            .into_iter()
            .chain(gateways.iter().map(|gateway| Load::open(gateway, traffic)));
        measure(&loads.collect::<Result<Vec<_>>>()?, rounds, writers).map(Self)
    }

    fn costs(&self, gateway: usize) -> impl Iterator<Item = [f64; 2]> {
        self.0[gateway + 1].iter().zip(&self.0[0]).map(|(sample, harness)| sample.net_of(harness))
    }

    fn sums<const N: usize>(&self) -> [Vec<f64>; N] {
        std::array::from_fn(|gateway| self.costs(gateway).map(|[out, back]| out + back).collect())
    }
}

fn faster<'a>(one: &'a [f64], other: &'a [f64]) -> &'a [f64] {
    let median = |costs: &[f64]| Spread::of(costs.iter().copied()).median();
    if median(one) <= median(other) { one } else { other }
}

pub fn run(rounds: u32, report: &mut Report) -> Result<()> {
    eprintln!("==> Building {} gateways", GATEWAYS.len());
    let mut gateways = GATEWAYS
        .iter()
        .map(|(_, _, path, peers)| Gateway::build(*path, *peers))
        .collect::<Result<Vec<_>>>()?;
    main_figures(&gateways, rounds, report)?;
    let kernel = gateways.pop().context("no gateway was built")?;
    for (program, nanoseconds) in profile::profile(Load::open(&kernel, DEFAULT_TRAFFIC)?)? {
        report.add(
            format!("kernel_path_{program}_ns"),
            "The program's time for a packet on the kernel's path",
            nanoseconds,
        );
    }
    drop(kernel);

    gateways.truncate(5);
    let [forwarding, iptables, nftables, _, direct] = &gateways[..] else {
        anyhow::bail!("a gateway is missing")
    };
    let compared = [iptables, nftables, direct];
    new_flows(forwarding, compared, report)?;
    for (key, words, traffic, writers) in VARIANTS {
        eprintln!("==> Packets {words}");
        let [iptables, nftables, direct] =
            Results::of(forwarding, &compared, traffic, rounds, writers)?.sums();
        let meaning = format!("The faster masquerade's cost over ours, {words}");
        report.add(
            format!("vs_masquerade_{key}"),
            meaning,
            Spread::of_ratios(faster(&iptables, &nftables), &direct),
        );
    }
    Ok(())
}

fn main_figures(gateways: &[Gateway], rounds: u32, report: &mut Report) -> Result<()> {
    eprintln!("==> {rounds} rounds of 64-byte packets");
    let agent = gateways
        .iter()
        .find_map(|gateway| gateway.wgnode.as_ref())
        .context("no gateway runs wgnode")?
        .daemon()?
        .pid();
    let (started, offload_time) = (Instant::now(), thread_time(agent, &[OFFLOAD_THREAD])?);
    let results = Results::of(
        &gateways[0],
        &gateways.iter().collect::<Vec<_>>(),
        DEFAULT_TRAFFIC,
        rounds,
        1,
    )?;
    let offload_share =
        (thread_time(agent, &[OFFLOAD_THREAD])? - offload_time).div_duration_f64(started.elapsed());

    let sums = results.sums();
    for (gateway, (key, name, ..)) in GATEWAYS.into_iter().enumerate() {
        let [from_peer, reply] = [0, 1].map(|direction| {
            Spread::of(results.costs(gateway).map(|costs| costs[direction])).median()
        });
        let delivered =
            results.0[gateway + 1].iter().flat_map(|sample| sample.delivered).fold(1.0, f64::min);
        report.paths.push(PathCost {
            key,
            name,
            from_peer,
            reply,
            both: Spread::of(sums[gateway].clone()),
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
            "Our cost without an offload over iptables MASQUERADE's",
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
        "The share of a core that the offloads of 64 busy flows take",
        100.0 * offload_share,
    );
    Ok(())
}

/// Measures the rate of new flows: every packet opens one.
fn new_flows(forwarding: &Gateway, gateways: [&Gateway; 3], report: &mut Report) -> Result<()> {
    const ROUNDS: u32 = 9;
    const FLOWS: u32 = 2000;
    eprintln!("==> New flows");
    let mut rates: [Vec<f64>; 3] = Default::default();
    for round in 0..ROUNDS {
        let traffic =
            Traffic { flows: FLOWS, first_port: 20_000 + 2 * round as u16, ..DEFAULT_TRAFFIC };
        let requests =
            (0..FLOWS).map(|flow| traffic.request(flow, PEERS)).collect::<Result<Vec<_>>>()?;
        let mut corrupted = requests.clone();
        corrupted.iter_mut().for_each(|packet| frames::corrupt(packet));
        let send = |gateway: &Gateway, packets: &[Vec<u8>]| {
            anyhow::Ok(on_cpus(1, &|_| load::write_all(&gateway.tunnel.2, packets.iter()))?[0])
        };
        for (gateway, rates) in gateways.into_iter().zip(&mut rates) {
            let before = devices::discarded(&gateway.node, gateway::UPLINK)?;
            let spent = send(gateway, &requests)?.saturating_sub(send(forwarding, &corrupted)?);
            ensure!(
                devices::discarded(&gateway.node, gateway::UPLINK)? - before >= FLOWS.into(),
                "{:?} dropped new flows",
                gateway.path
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
        "Our rate of new flows over the faster masquerade's",
        Spread::of_ratios(ours, &best),
    );
    Ok(())
}
