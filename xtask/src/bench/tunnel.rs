//! iperf3 through real tunnels, where encryption is most of the work.

use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use wgnode_lab::client::Client;
use wgnode_lab::manifest::peer;
use wgnode_lab::plain::PlainTunnel;
use wgnode_lab::process::{self, Daemon};
use wgnode_lab::site::{self, SERVER, Site};
use wgnode_lab::tools::{self, IPERF, WIREGUARD_GO};

use super::procfs;
use super::report::{Report, Spread};
use super::rules::{self, LIMITS, POLICY};

const ROUNDS: usize = 5;
const SPEEDS: [u32; 4] = [1, 10, 50, 200];
const DIRECTIONS: [(&str, bool); 2] = [("upload", false), ("download", true)];
/// With blocks over 16 KiB, iperf3 would count too coarsely for the lowest speed limit.
const SMALL_BLOCKS: &str = "--length 16K";

pub fn run(report: &mut Report) -> Result<()> {
    beside_wireguard_go(report)?;
    beside_the_pod(report)
}

fn manifest(network: &str, limits: &str) -> String {
    site::network(network) + &peer("alice", &format!("{limits}, egressNetworkPolicies: [{POLICY}]"))
}

/// A site with wgnode and one without. Both have kube-proxy's rules, and offloads on every link.
fn sites(network: &str) -> Result<(Site, Site)> {
    let (ours, theirs) = (Site::start(&manifest(network, LIMITS))?, Site::new("")?);
    for site in [&ours, &theirs] {
        rules::kube_proxy(&site.gateway)?;
        site.gateway.run("ethtool -K lan tx on")?;
        site.server.run("ethtool -K eth0 rx on")?;
    }
    Ok((ours, theirs))
}

/// The userspace device beside a wireguard-go that has offloads, which is also the client of both.
fn beside_wireguard_go(report: &mut Report) -> Result<()> {
    tools::ensure([&IPERF, &WIREGUARD_GO])?;
    let rival = format!("wireguard-go {}", WIREGUARD_GO.version()?);
    eprintln!("==> iperf3 through the userspace device and through {rival}");
    let program = WIREGUARD_GO.program("wireguard-go")?;
    let (ours, theirs) = sites("useWgUserspaceImplementation: true")?;
    rules::iptables_masquerade(&theirs.gateway, "lan")?;
    let config = ours.wgnode.config("alice")?;
    let alice = Client::connect_with(&ours.host("alice")?, &config, Some(&program))?;
    let plain = PlainTunnel::connect_with(&theirs, &theirs.gateway, Some(&program))?;
    let own_pid = ours.wgnode.daemon()?.pid();
    let rival_pid = plain.server.pid().context("the rival is not wireguard-go")?;

    let (mut speeds, mut costs) = (Vec::new(), Vec::new());
    for (direction, is_download) in DIRECTIONS {
        let (mut own, mut other) = (Rounds::default(), Rounds::default());
        for _ in 0..ROUNDS {
            own.measure(&ours, &alice, own_pid, is_download)?;
            other.measure(&theirs, &plain.client, rival_pid, is_download)?;
        }
        for (key, name, rounds) in
            [("userspace", "the userspace device", &own), ("wireguard_go", &*rival, &other)]
        {
            report.add(
                format!("{key}_{direction}_mbps"),
                format!("One TCP stream's {direction} through {name}, in Mb/s"),
                Spread::of(rounds.megabits.clone()),
            );
            report.add(
                format!("{key}_{direction}_cpu_ns_per_byte"),
                format!(
                    "The gateway process's CPU time for a byte of that {direction}, with {name}"
                ),
                Spread::of(rounds.nanoseconds_per_byte.clone()),
            );
        }
        speeds.push(Spread::of_ratios(&own.megabits, &other.megabits));
        costs.push(Spread::of_ratios(&other.nanoseconds_per_byte, &own.nanoseconds_per_byte));
    }
    report.add(
        "userspace_vs_wireguard_go",
        format!(
            "The userspace device's throughput over that of {rival} with plain masquerade, in the \
             worse direction. That wireguard-go is the client of both, on the same cores"
        ),
        lowest(speeds)?,
    );
    report.add(
        "userspace_cpu_vs_wireguard_go",
        format!("The CPU time for a byte of {rival} over wgnode's, in the worse direction"),
        lowest(costs)?,
    );
    report.add(
        "userspace_rss_mib",
        "wgnode's resident memory after those streams, with one peer",
        procfs::resident_mib(&std::fs::read_to_string(format!("/proc/{own_pid}/status"))?)?,
    );
    Ok(())
}

/// One gateway's results in one direction.
#[derive(Default)]
struct Rounds {
    megabits: Vec<f64>,
    nanoseconds_per_byte: Vec<f64>,
}

impl Rounds {
    /// The CPU time is that of all threads of the process `gateway`. It includes the forwarding
    /// that the kernel does within their system calls.
    fn measure(
        &mut self,
        site: &Site,
        client: &Client,
        gateway: u32,
        is_download: bool,
    ) -> Result<()> {
        let clock = clock_getcpuclockid(Pid::from_raw(gateway.try_into()?))?;
        let before = clock.now()?;
        let received = iperf(site, client, is_download, "--time 2")?;
        let spent = Duration::from(clock.now()? - before);
        self.megabits.push(received.megabits);
        self.nanoseconds_per_byte.push(spent.as_nanos() as f64 / received.bytes);
        Ok(())
    }
}

fn lowest(ratios: Vec<Spread>) -> Result<Spread> {
    ratios.into_iter().min_by(|a, b| a.median().total_cmp(&b.median())).context("no ratio")
}

fn beside_the_pod(report: &mut Report) -> Result<()> {
    eprintln!("==> iperf3 through wgnode and through the pod");
    let (ours, theirs) = sites("")?;
    let pod = rules::pod_on(&theirs.gateway, "lan", 1)?;
    theirs
        .gateway
        .run("iptables -t nat -A PREROUTING -i wan -p udp --dport 51820 -j DNAT --to 10.244.0.2")?;
    let (alice, plain) = (ours.connect("alice")?, PlainTunnel::connect(&theirs, &pod)?);

    for (direction, is_download) in DIRECTIONS {
        let (mut own, mut other) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            own.push(megabits(&ours, &alice, is_download, 2)?);
            other.push(megabits(&theirs, &plain.client, is_download, 2)?);
        }
        report.add(
            format!("tunnel_{direction}_mbps"),
            format!("One TCP stream's {direction} through wgnode, in Mb/s"),
            Spread::of(own.clone()),
        );
        report.add(
            format!("tunnel_{direction}_vs_pod"),
            "wgnode's throughput over the pod's, with one peer",
            Spread::of_ratios(&own, &other),
        );
    }

    eprintln!("==> Speed limits");
    for speed in SPEEDS {
        ours.wgnode
            .reload("vpn.yaml", &manifest("", &LIMITS.replace("100000", &speed.to_string())))?;
        for (direction, is_download) in DIRECTIONS {
            let share = megabits(&ours, &alice, is_download, 6)? / f64::from(speed);
            report.add(
                format!("limit_{direction}_{speed}_mbps_percent"),
                format!("What one TCP stream gets of a {speed} Mb/s {direction} limit"),
                100.0 * share,
            );
        }
    }
    Ok(())
}

fn megabits(site: &Site, client: &Client, is_download: bool, seconds: u32) -> Result<f64> {
    Ok(iperf(site, client, is_download, &format!("--time {seconds} {SMALL_BLOCKS}"))?.megabits)
}

struct Received {
    bytes: f64,
    /// In a second.
    megabits: f64,
}

/// Runs iperf3 through the tunnel, and returns the receiver's figures.
fn iperf(site: &Site, client: &Client, is_download: bool, options: &str) -> Result<Received> {
    let iperf = |arguments: &str| {
        let mut command = IPERF.command("iperf3")?;
        command.args(arguments.split_whitespace());
        anyhow::Ok(command)
    };
    let server =
        site.server.enter(|| Daemon::spawn("iperf3", iperf("--server --one-off --forceflush")?))?;
    server.wait_for("listening", Duration::from_secs(10))?;
    let reverse = if is_download { "--reverse" } else { "" };
    let arguments = format!("--client {} --json {options} {reverse}", SERVER[0]);
    let result = client.host().enter(|| process::json(&mut iperf(&arguments)?))?;
    let figure = |name: &str| {
        let figure = result["end"]["sum_received"][name].as_f64();
        figure.with_context(|| format!("iperf3: {}", result["error"]))
    };
    Ok(Received { bytes: figure("bytes")?, megabits: figure("bits_per_second")? / 1e6 })
}
